"""Options that the commands share."""

import re

import click
import torch
import torch.distributed as dist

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


def device_types() -> list[str]:
    """The CPU, "cuda" even if absent, and an accelerator that has collectives of its own."""
    # PyTorch calls AMD's GPUs "cuda" too.
    types = ["cpu", "cuda"]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type not in types:
        transport = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
        types += [accelerator.type] * (transport != "gloo")
    return types


def default_device_type() -> str:
    accelerator = device_types()[-1]
    return accelerator if torch.get_device_module(accelerator).is_available() else "cpu"


backend_option = click.option(
    "--backend", metavar="NAME", help="By default the one that training would choose."
)
device_option = click.option(
    "--device",
    "device_type",
    type=click.Choice(device_types()),
    default=default_device_type,
    show_default="cuda if there is a GPU",
    help="Where the tensors live.",
)
cpu_or_device_option = click.option(
    "--device",
    "device_type",
    type=click.Choice(device_types()),
    default="cpu",
    help="Where the tensors live.",
)
ranks_option = click.option(
    "--ranks",
    type=click.IntRange(min=1),
    show_default="one per GPU, or 2",
    help="Processes to start, when not under torchrun.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
