"""What loading and saving share: the tensors of a model, and failing on all ranks at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from mfsdp_comm.control import Control, GroupChannel
from safetensors import SafetensorError
from torch import nn

from .. import _compat as compat
from .._runtime.runtime import Runtime, locate
from .._state.unit import Unit

Together = Callable[[], contextlib.AbstractContextManager[None]]


def runtimes_of(units: list[Unit]) -> list[Runtime]:
    """A claim lasts only while its caller's frame runs, so callers take their own."""
    return list(dict.fromkeys(locate(unit)[0] for unit in units))


@contextlib.contextmanager
def agreeing(units: list[Unit], occasion: str) -> Iterator[Together]:
    """Yields a way to make blocks that fail on all ranks if they fail on any."""
    # Not over the model's backends: after Ctrl-C or a fault has broken them, saving matters most.
    channels = [GroupChannel(axis.group) for axis in units[0].mesh.axes]
    try:
        yield functools.partial(_together, Control(*channels), occasion)
    except BaseException as error:
        for channel in channels:  # peers may be waiting for this rank
            channel.abort(f"{type(error).__name__} in {occasion}: {error}")
        raise


@contextlib.contextmanager
def _together(control: Control, occasion: str) -> Iterator[None]:
    error: Exception | None = None
    try:
        yield
    except (ValueError, OSError) as caught:
        error = caught
    except SafetensorError as caught:
        error = ValueError(f"{occasion} failed: {caught}")
    control.raise_together(error, occasion)


def aliases(model: nn.Module) -> list[tuple[list[str], torch.Tensor]]:
    """Each tensor of the state dictionary once, with all its names."""
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"{name!r} is not a tensor, and safetensors holds nothing else. "
                "Use torch.distributed.checkpoint for this model."
            )
        local = compat.local_or_self(value)
        if not compat.holds_one_array(local):
            raise ValueError(
                f"{name!r} is a {type(local).__name__}, whose values are not one array as in "
                "safetensors. Save and load each rank's state_dict() with torch.save instead."
            )
        found.setdefault(id(value), ([], value))[0].append(name)
    return list(found.values())
