"""Options that the commands share."""

import re

import click
import torch

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*) ?(?:([KMG])(?:iB)?|B)?", str(text), re.IGNORECASE)
    if match is None:
        raise click.BadParameter(f"{text!r} is not a size in bytes, such as 512, 4K or 16M.")
    return int(match[1]) * _UNITS.get((match[2] or "").upper(), 1)


def format_size(nbytes: int) -> str:
    for prefix, unit in _UNITS.items():
        if nbytes % unit == 0:
            return f"{nbytes // unit} {prefix}iB"
    return f"{nbytes} B"


def default_device_type() -> str:
    # PyTorch calls AMD's GPUs "cuda" too.
    return "cuda" if torch.cuda.is_available() else "cpu"


backend_option = click.option(
    "--backend", metavar="NAME", help="By default the one that training would choose."
)
device_option = click.option(
    "--device",
    "device_type",
    type=click.Choice(["cpu", "cuda"]),
    default=default_device_type,
    show_default="cuda if there is a GPU",
    help="Where the tensors live.",
)
ranks_option = click.option(
    "--ranks",
    type=click.IntRange(min=1),
    show_default="one per GPU, or 2",
    help="Processes to start, when not under torchrun.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
