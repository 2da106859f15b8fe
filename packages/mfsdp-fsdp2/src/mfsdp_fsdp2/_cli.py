"""The `mfsdp-fsdp2` command."""

import click

from ._bench.command import bench
from ._bench.growth import bench_growth
from ._bench.muon import bench_muon
from ._run import run


@click.group(
    commands=[bench, bench_growth, bench_muon, run], context_settings={"show_default": True}
)
@click.version_option(package_name="mfsdp-fsdp2")
def main() -> None:
    """Tools for training with mfsdp's fully_shard."""
