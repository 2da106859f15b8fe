"""The `mfsdp-fsdp2` command."""

import click
from mfsdp_comm.cli_support import LazyCommand

from ._run import run

_BENCHMARKS = [
    LazyCommand(name, f"mfsdp_fsdp2._bench.{path}", short_help)
    for name, path, short_help in [
        ("bench", "command:bench", "Time training steps under mfsdp, DDP and stock FSDP2."),
        ("bench-growth", "growth:bench_growth", "Measure how costs grow with depth and ranks."),
        ("bench-muon", "muon:bench_muon", "Time mfsdp's Muon step beside torch's."),
    ]
]


@click.group(commands=[*_BENCHMARKS, run], context_settings={"show_default": True})
@click.version_option(package_name="mfsdp-fsdp2")
def main() -> None:
    """Tools for training with mfsdp's fully_shard."""
