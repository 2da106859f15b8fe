"""Tensors that leave the meta device are marked, so that a forward can tell if they were set."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .. import _compat as compat
from .._device.mesh import DataParallel
from .model_index import ModelIndex

UNSET = "_mfsdp_unset"
_PATTERN = 0x7B  # for dtypes without NaN


class Marking:
    """Wraps the function given to `Module._apply`, which nested modules then pass on as it is."""

    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._convert = convert

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        converted = self._convert(tensor)
        if tensor.is_meta and not converted.is_meta:
            values = _values(converted)
            if values.is_floating_point():
                values.fill_(torch.nan)
            else:
                _bytes(values).fill_(_PATTERN)
            vars(converted)[UNSET] = True  # kept by buffers only; parameters are all checked
        return converted


def check_materialized(index: ModelIndex) -> None:
    for unit in index.units:
        home = unit.settings.home(unit.mesh.device)
        for parameter in unit.parameters():
            tensor = parameter.sharded
            # One that a tie has replaced in all its modules needs no values.
            needs_values = parameter.was_meta and bool(parameter.locations)
            _check("Parameter", parameter.name, tensor, needs_values)
            if tensor.device.type != home.type:
                raise RuntimeError(
                    f"Parameter {parameter.name!r} is on {tensor.device}, but its shards belong on "
                    f"{home}. Call model.to({home.type!r}), or to_empty() with that device."
                )
    for buffer in index.buffers:
        _check("Buffer", buffer.name, buffer.tensor, UNSET in vars(buffer.tensor))
    for unit in index.units:
        for parameter in unit.parameters():
            parameter.mark_initialized()


def share_new_buffers(index: ModelIndex, mesh: DataParallel) -> None:
    """Persistent buffers that were on the meta device take the first rank's values. Collective."""
    new = {each.name: each for each in index.buffers if UNSET in vars(each.tensor)}
    mine = sorted(name for name, buffer in new.items() if buffer.is_persistent)
    answers = mesh.control.gather(mine, "set-up of the model")
    for name in sorted(set.intersection(*(set(names) for names, _ in answers))):
        mesh.share_buffer(new[name].tensor)
    for buffer in new.values():
        vars(buffer.tensor).pop(UNSET, None)


def _check(kind: str, name: str, tensor: torch.Tensor, was_meta: bool) -> None:
    if tensor.is_meta:
        raise RuntimeError(
            f"{kind} {name!r} is still on the meta device. Call model.to_empty(device=...), then "
            "initialize or load it."
        )
    if was_meta and _is_unset(_values(tensor)):
        raise RuntimeError(
            f"{kind} {name!r} has not been given values since to_empty(). Initialize or load it. "
            "Checkpoints leave out non-persistent buffers, so compute those again."
        )


def _is_unset(values: torch.Tensor) -> bool:
    if values.is_floating_point():
        return bool(values.isnan().any())
    # A few bytes could hold the pattern by chance.
    return values.nbytes >= 4 and bool((_bytes(values) == _PATTERN).all())


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """Of a subclass, only a tensor that it wraps whole: NaN may mean something in its others."""
    local = compat.local_or_self(tensor)
    wrapped = (each for each in compat.inner_tensors(local) if each.shape == local.shape)
    return next(wrapped, torch.empty(0, device="cpu"))


def _bytes(values: torch.Tensor) -> torch.Tensor:
    """A view, whatever the strides. Reshaping a transposed tensor would copy it."""
    return values.unsqueeze(-1).view(torch.uint8)
