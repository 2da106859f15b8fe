"""A nested state as flat names, and back."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .votes import SnapshotError

_SCALARS = {int, float, bool, str, bytes, type(None)}


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor | compat.ShardedTensor)


def is_under(name: str, key: str) -> bool:
    return f"{name}.".startswith(f"{key}.")


def require_dictionary(state: Any) -> None:
    if not isinstance(state, MutableMapping):
        raise SnapshotError(
            f"The state must be a dictionary, not a {type(state).__name__}. Pass, for example, "
            "{'model': model, 'optimizer': optimizer}."
        )


def _is_stateful(value: Any) -> bool:
    """As `isinstance(value, Stateful)`, which is too slow to ask of every value."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_branch(value: Any) -> bool:
    """Dictionaries always are. A list without tensors is one value, so its length may change."""
    return isinstance(value, Mapping) or (not is_tensor(value) and _holds_tensors(value))


def _holds_tensors(value: Any) -> bool:
    if type(value) in _SCALARS:
        return False
    if is_tensor(value) or _is_stateful(value):
        return True
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_tensors, value))


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass that only wraps its values, as torchao's float8 weights do, stands for them."""
    local = compat.local_tensor(tensor) if type(tensor) is DTensor else tensor
    if is_sharded(local) or not hasattr(local, "__tensor_flatten__"):
        return tensor
    inner = [getattr(local, name) for name in local.__tensor_flatten__()[0]]
    if [(each.shape, each.dtype) for each in inner] != [(local.shape, local.dtype)]:
        return tensor
    values: torch.Tensor = inner[0].detach()
    if not isinstance(tensor, DTensor):
        return values
    mesh, placements = tensor.device_mesh, tensor.placements
    if values.device.type != mesh.device_type:  # `from_local` would give a copy.
        return tensor
    return DTensor.from_local(values, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def _children(name: str, branch: Any) -> list[tuple[Any, str, Any]]:
    pairs = branch.items() if isinstance(branch, Mapping) else enumerate(branch)
    return [(key, f"{name}.{key}" if name else str(key), child) for key, child in pairs]


class FlatState:
    """`leaves` has the tensors and plain values, under their keys joined by dots.

    Without `exports`, what is in the Statefuls is left out.
    """

    def __init__(self, state: Any, *, exports: bool = True) -> None:
        require_dictionary(state)
        self.state, self._exports = state, exports
        self.leaves: dict[str, Any] = {}
        self.statefuls: dict[str, Any] = {}
        self._exported: dict[str, Any] = {}
        self._flatten("", state)

    def replace_export(self, name: str, exported: Any) -> None:
        """Have the Stateful of that name load `exported`, in place of its own dictionary."""
        self._exported[name] = exported
        self.leaves.clear()
        self._flatten("", self.state)

    def exported(self, name: str) -> Any:
        return self._exported[name]

    def load(self, values: Mapping[str, Any]) -> None:
        """Put `values` in their places, and have each Stateful load its dictionary."""
        self._rebuild("", self.state, values, in_place=True)

    def _flatten(self, name: str, value: Any) -> None:
        if name and not is_tensor(value) and _is_stateful(value):
            if name not in self._exported:
                self.statefuls[name] = value
                self._exported[name] = value.state_dict() if self._exports else {}
            elif self.statefuls[name] is not value:
                raise _named_twice(name)
            value = self._exported[name]
        if _is_branch(value):
            for _, child_name, child in _children(name, value):
                self._flatten(child_name, child)
        elif name in self.leaves:
            raise _named_twice(name)
        else:
            self.leaves[name] = _unwrapped(value) if is_tensor(value) else value

    def _rebuild(self, name: str, value: Any, values: Mapping[str, Any], in_place: bool) -> Any:
        if name in self.statefuls and self.statefuls[name] is value:
            # Its dictionary may hold its own containers, which it may clear before it reads.
            value.load_state_dict(self._rebuild(name, self._exported[name], values, False))
            return value
        if not _is_branch(value):
            return values.get(name, value)
        children = _children(name, value)
        new = {key: self._rebuild(at, child, values, in_place) for key, at, child in children}
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(new.values())
        if not isinstance(value, MutableMapping | list):
            return new
        result = value if in_place else copy.copy(value)
        for key, child in new.items():
            result[key] = child
        return result


def _named_twice(name: str) -> SnapshotError:
    return SnapshotError(f"Two entries of the state are both named {name!r}. Rename one.")
