"""What the command lines of mfsdp's packages share."""

import pkgutil
from typing import Any

import click

__all__ = ["LazyCommand"]


class LazyCommand(click.Command):
    """Stands for the command at `path` ("module:name"), which is imported only when it is run."""

    def __init__(self, name: str, path: str, short_help: str) -> None:
        super().__init__(name, short_help=short_help)
        self._path = path

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        command: click.Command = pkgutil.resolve_name(self._path)
        return command.make_context(*args, **kwargs)
