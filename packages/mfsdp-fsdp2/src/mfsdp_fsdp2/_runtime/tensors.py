"""Finds the tensors inside a module's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

_LEAVES = (str, bytes, int, float, type, type(None), nn.Module)
_Convert = Callable[[torch.Tensor], torch.Tensor]


def move_tensors(value: Any, device: torch.device) -> Any:
    """As in FSDP2, a dataclass keeps its tensors where they are, such as offsets on the CPU."""
    return map_tensors(value, lambda tensor: tensor.to(device), in_dataclasses=False)


def map_tensors(value: Any, convert: _Convert, in_dataclasses: bool = True) -> Any:
    """`value` with its tensors converted. Containers in which nothing changed are not copied."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *indices = value
        indices = map_tensors(indices, convert)
        return type(value)(convert(data), sizes, *indices)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, convert, in_dataclasses) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return _replace(value, dict(value), convert, type(value).__setitem__, in_dataclasses)
    if in_dataclasses and dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        return _replace(value, fields, convert, object.__setattr__, in_dataclasses)
    return value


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


def _replace(
    container: Any,
    items: dict[Any, Any],
    convert: _Convert,
    assign: Callable[[Any, Any, Any], None],
    in_dataclasses: bool,
) -> Any:
    result = container
    for key, old in items.items():
        if (new := map_tensors(old, convert, in_dataclasses)) is not old:
            result = copy.copy(container) if result is container else result
            assign(result, key, new)
    return result
