"""Options that `bench` and `bench-muon` share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def workloads_option(names: Iterable[str]) -> Callable[[_Command], _Command]:
    return click.option(
        "--workload",
        "workload_names",
        type=click.Choice(list(names)),
        multiple=True,
        help="Run only this workload. May be repeated. llama-8b runs only if named.",
    )


layers_option = click.option(
    "--layers", type=click.IntRange(min=1), help="Change every workload's depth."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, with every step's figures."
)
