"""The parameters that modules compute with: views of whichever slot holds their weights."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import _compat as compat
from .parameter import STANDS_FOR, ManagedParameter, unsharded_attributes

_Aliases = weakref.WeakValueDictionary[int, torch.Tensor]  # views that users hold, by id


class _Released:
    """Mixed into tensors while their storage is empty, whose own error may not name the cause."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in _METADATA:
            raise RuntimeError(compat.RELEASED)
        with compat.without_torch_function():
            return function(*args, **(kwargs or {}))


_METADATA = frozenset(
    {"__get__", "__hash__", "size", "dim", "numel", "stride", "element_size", "untyped_storage"}
)


class ReleasedAlias(_Released, torch.Tensor):
    pass


class UnshardedParameter(nn.Parameter):
    """Stands in for a sharded parameter, and shows that one's gradient and attributes."""

    _sharded: torch.Tensor
    _aliases: _Aliases  # the group's
    _index: int
    _untracked: dict[int, torch.Tensor]  # the group's `.data` tensors, by index

    def _guard(self, view: Any) -> Any:
        """Remember a view, so that reading it after the release raises."""
        if torch.compiler.is_compiling() or compat.is_tracing():
            return view
        if type(view) is torch.Tensor and compat.shares_storage(view, self):
            self._aliases[id(view)] = view
        return view

    def _data(self) -> torch.Tensor:
        """Like the real `.data` it hides edits from autograd, but we can count them."""
        if torch.compiler.is_compiling() or compat.is_tracing():
            return torch.Tensor.detach(self)
        if self._index not in self._untracked:
            self._untracked[self._index] = compat.raw_data.__get__(self)
        alias: torch.Tensor = self._guard(self._untracked[self._index].detach())
        return alias

    def _overwrite(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"A gathered parameter of shape {tuple(self.shape)} cannot take data of shape "
                f"{tuple(value.shape)}. Resize it before fully_shard."
            )
        self.data.copy_(value)

    # A custom backward may add into `weight.grad` and return it, so it gets autograd's own.

    def _sharded_gradient(self) -> torch.Tensor | None:
        if compat.is_tracing():
            return None
        gradient: torch.Tensor | None
        gradient = compat.raw_grad.__get__(self) if compat.in_backward() else self._sharded.grad
        return gradient

    def _set_sharded_gradient(self, gradient: torch.Tensor | None) -> None:
        if compat.in_backward():
            compat.raw_grad.__set__(self, gradient)
        else:
            self._sharded.grad = gradient

    data = property(_data, _overwrite)
    # zero_grad() and clipping then work between forward and backward too.
    grad = property(_sharded_gradient, _set_sharded_gradient)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return unsharded_attributes(vars(self)["_sharded"])[name]
            except KeyError:
                raise AttributeError(f"'Parameter' object has no attribute {name!r}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _guarding(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._guard(method(self, *args, **kwargs))


for _name in ("detach", "__getitem__", "t", "view", "reshape", "flatten", "transpose", "narrow"):
    setattr(UnshardedParameter, _name, _guarding(getattr(torch.Tensor, _name)))


class ReleasedParameter(_Released, UnshardedParameter):
    def __repr__(self) -> str:  # type: ignore[override]
        return "Parameter (gathered weight, released)"


class UnshardedParameters:
    """The tensors that a group's modules compute with. They read straight from a slot.

    Autograd saves views of the weights. If those viewed the slot itself, a backward that came
    without a gather would silently read another layer's weights. So they view a storage object of
    their own, which we point at the slot. On release it is emptied, and any read raises.
    """

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        memory: torch.Tensor,
        split: Callable[[torch.Tensor], list[torch.Tensor]],
        on_gradient: Callable[[torch.Tensor], None],
    ) -> None:
        self._storage = compat.borrowing_storage(memory.device)
        compat.repoint_storage(self._storage, memory)
        self._flat = memory.new_empty(0).set_(self._storage)
        self._sharded = [each.sharded for each in parameters]
        self._formats = [each.memory_format for each in parameters]
        self.pieces = split(self._flat)
        self.tensors = tuple(map(self._stand_in, parameters, self.pieces))
        self._plain = [each for each in self.tensors if isinstance(each, UnshardedParameter)]
        self._untracked: dict[int, torch.Tensor] = {}
        self._aliases: _Aliases = weakref.WeakValueDictionary()
        self._recorded_streams: set[torch.Stream] = set()
        for index, tensor in enumerate(self.tensors):
            vars(tensor).update(_index=index, _untracked=self._untracked, _aliases=self._aliases)
            # The allocator does not own this memory, so the slot's next holder has to wait.
            vars(tensor).update(record_stream=self._recorded_streams.add)
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.requires_grad_(True).register_post_accumulate_grad_hook(on_gradient)
            vars(tensor)[STANDS_FOR] = self._sharded[index]
        self._versions = compat.versions(self.tensors)

    def stand_for(self, parameters: Sequence[ManagedParameter], dtype: torch.dtype) -> bool:
        """Whether these still stand in for `parameters`, computing in `dtype`."""
        formats = [each.memory_format for each in parameters]
        return (self.pieces[0].dtype, self._formats) == (dtype, formats) and all(
            each.sharded is sharded for each, sharded in zip(parameters, self._sharded, strict=True)
        )

    def attach(self, memory: torch.Tensor) -> None:
        compat.repoint_storage(self._storage, memory)
        compat.set_versions(self.tensors, self._versions)
        self._become(UnshardedParameter, torch.Tensor)

    def release(self) -> None:
        self._become(ReleasedParameter, ReleasedAlias)
        compat.repoint_storage(self._storage, None)

    def take_recorded_streams(self) -> list[torch.Stream]:
        """The streams that the user has passed to `record_stream` since the last call."""
        streams = list(self._recorded_streams)
        self._recorded_streams.clear()
        return streams

    def take_edits(self) -> list[int]:
        """The indices of the parameters modified in place since the last call."""
        before, self._versions = self._versions, compat.versions(self.tensors)
        if before == self._versions and not self._untracked:
            return []
        edited = {index for index, data in self._untracked.items() if compat.take_version(data)}
        if before != self._versions:
            edited.update(i for i, version in enumerate(self._versions) if version != before[i])
        for index in edited:
            tensor, piece = self.tensors[index], self.pieces[index]
            # set_() has moved it, as cuDNN does with the weights of an RNN.
            if isinstance(tensor, UnshardedParameter) and not self.is_viewed_by(tensor):
                compat.raw_data.__set__(tensor, piece.copy_(tensor))
        return sorted(edited)

    def take_gradients(self) -> list[torch.Tensor | None]:
        """What autograd has accumulated on each parameter since the last call."""
        found = list(map(compat.raw_grad.__get__, self.tensors))
        if any(map(operator.is_not, found, itertools.repeat(None))):
            for tensor in self.tensors:
                compat.raw_grad.__set__(tensor, None)
        return found

    def is_viewed_by(self, tensor: torch.Tensor) -> bool:
        return compat.shares_storage(tensor, self._flat)

    def _become(self, parameter_class: type, alias_class: type) -> None:
        for tensor in self._plain:
            tensor.__class__ = parameter_class
        if self._aliases:
            for alias in self._aliases.values():
                alias.__class__ = alias_class

    @staticmethod
    def _stand_in(parameter: ManagedParameter, piece: torch.Tensor) -> torch.Tensor:
        is_plain = type(piece) is torch.Tensor  # otherwise a hook made it
        piece = piece.data if is_plain else piece  # a version counter of its own
        if (parameter.model_parallel and not parameter.annotated) or not is_plain:
            foreign = nn.Parameter(parameter.unsharded(piece), requires_grad=False)
            vars(foreign).update(unsharded_attributes(parameter.sharded))
            return foreign
        tensor = UnshardedParameter(piece, requires_grad=False)
        vars(tensor).update(_sharded=parameter.sharded)
        return tensor
