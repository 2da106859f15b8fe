"""The `mfsdp-comm` command."""

import click

from mfsdp_comm._tools.backends import backends
from mfsdp_comm._tools.preflight.command import preflight
from mfsdp_comm.cli_support import LazyCommand

bench = LazyCommand(
    "bench", "mfsdp_comm._tools.bench.command:bench", "Time a backend's collectives."
)


@click.group(commands=[backends, preflight, bench], context_settings={"show_default": True})
@click.version_option(package_name="mfsdp-comm")
def main() -> None:
    """List, check and measure mfsdp's communication backends."""
