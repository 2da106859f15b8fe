"""Gradients whose reduction is deferred until something reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .tensor import ShardedDTensor


class _DeferredStock(compat.DTensorBase):
    """The class of a stock DTensor for as long as it has no values."""

    _produce: Callable[[], None]

    @compat.never_compiled
    def _provide_local(self) -> None:
        self._produce()

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: compat.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in compat.leaves((args, kwargs)):
            if type(each) is cls:
                each._produce()
        return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DTensor(local_tensor=<not computed yet>, placements={self.placements})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._produce()
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._produce()
        return self.__deepcopy__(memo)


def defer(tensor: DTensor, produce: Callable[[], None]) -> None:
    """Have the next use of the values call `produce`, which must call `resume`, or raise."""
    vars(tensor)["_produce"] = produce
    if not isinstance(tensor, ShardedDTensor):
        tensor.__class__ = _DeferredStock
    compat.drop_local_tensor(tensor)


def resume(tensor: DTensor, local: torch.Tensor) -> None:
    """End a deferral, if there is one: the values are now in `local`."""
    if "_produce" in vars(tensor):
        compat.set_local_tensor(tensor, local)
        if not isinstance(tensor, ShardedDTensor):
            tensor.__class__ = DTensor
        del vars(tensor)["_produce"]


compat.allow_foreach(_DeferredStock)
compat.honor_dispatch(_DeferredStock)
