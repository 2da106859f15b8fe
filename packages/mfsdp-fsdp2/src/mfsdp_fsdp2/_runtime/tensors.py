"""Finds the tensors inside a module's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .containers import Copy, items_of, set_item

_LEAVES = (str, bytes, int, float, type, type(None), nn.Module)
_Convert = Callable[[torch.Tensor], torch.Tensor]


def move_tensors(value: Any, device: torch.device, copies: list[Copy]) -> Any:
    """As in FSDP2, a dataclass keeps its tensors where they are, such as offsets on the CPU."""
    return map_tensors(value, lambda tensor: tensor.to(device), copies, in_dataclasses=False)


def map_tensors(
    value: Any, convert: _Convert, copies: list[Copy], in_dataclasses: bool = True
) -> Any:
    """`value` with its tensors converted. A container is copied only if something in it changed.

    The copies of mutable containers are added to `copies`.
    """
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *indices = value
        return type(value)(convert(data), sizes, *map_tensors(tuple(indices), convert, copies))
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, convert, copies, in_dataclasses) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        result = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, dict) or (in_dataclasses and dataclasses.is_dataclass(type(value))):
        result = value
        for key, old in items_of(value).items():
            if (new := map_tensors(old, convert, copies, in_dataclasses)) is not old:
                result = copy.copy(value) if result is value else result
                set_item(result, key, new)
    else:
        return value
    if result is not value and not isinstance(value, tuple):
        copies.append(Copy(value, result))
    return result


def all_tensors(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor in `value`, also in objects that `map_tensors` could not rebuild."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    seen = set() if seen is None else seen
    if isinstance(value, _LEAVES) or callable(value) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, (tuple, list, set)):
        items = list(value)
    elif isinstance(value, dict):
        items = list(value.values())
    else:
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        items = [*getattr(value, "__dict__", {}).values(), *slots]
    for item in items:
        yield from all_tensors(item, seen)
