"""Swaps a group's sharded parameters for the unsharded ones in its modules, and back."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from .. import _compat as compat
from .parameter import ManagedParameter

_requires_grad = operator.attrgetter("requires_grad")


class Binding:
    """This runs four times per unit and step, so it keeps flat lists and compares them whole."""

    def __init__(
        self, parameters: Sequence[ManagedParameter], unsharded: Sequence[torch.Tensor]
    ) -> None:
        self._parameters, self._unsharded = parameters, unsharded
        self._sharded = [each.sharded for each in parameters]
        self._locations = [
            (table, key, parameter, tensor)
            for parameter, tensor in zip(parameters, unsharded, strict=True)
            for table, key in parameter.locations
        ]
        self._trainable = list(map(_requires_grad, unsharded))
        self._hooks = compat.gradient_hooks(unsharded)

    def bind_unsharded(self, trainable: list[bool]) -> None:
        if trainable != self._trainable:
            for tensor, flag in zip(self._unsharded, trainable, strict=True):
                tensor.requires_grad = flag
            self._trainable = trainable
        hooks = compat.gradient_hooks(self._sharded)
        if any(map(operator.is_not, hooks, self._hooks)):
            for tensor, new, old in zip(self._unsharded, hooks, self._hooks, strict=True):
                if new is not old:
                    compat.share_gradient_hooks(tensor, new)
            self._hooks = hooks
        for table, key, _, tensor in self._locations:
            table[key] = tensor

    def bind_sharded(self) -> None:
        """The sharded parameters are frozen if the user froze the unsharded ones."""
        trainable = list(map(_requires_grad, self._unsharded))
        if trainable != self._trainable:
            for each, new, old in zip(self._parameters, trainable, self._trainable, strict=True):
                if new != old:
                    each.sharded.requires_grad = new
            self._trainable = trainable
        for table, key, parameter, tensor in self._locations:
            if table.get(key) is tensor:
                table[key] = parameter.sharded
