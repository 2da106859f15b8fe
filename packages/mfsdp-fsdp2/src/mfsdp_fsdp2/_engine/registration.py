"""Swaps a group's sharded parameters for the gathered ones in its modules, and back."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from .. import _compat as compat
from .parameter import ManagedParameter

_requires_grad = operator.attrgetter("requires_grad")


class Registration:
    """This runs four times per unit and step, so it keeps flat lists and compares them whole."""

    def __init__(
        self, parameters: Sequence[ManagedParameter], gathered: Sequence[torch.Tensor]
    ) -> None:
        self._parameters, self._gathered = parameters, gathered
        self._sharded = [each.sharded for each in parameters]
        self._sites = [
            (table, key, parameter, tensor)
            for parameter, tensor in zip(parameters, gathered, strict=True)
            for table, key in parameter.sites
        ]
        self._trainable = list(map(_requires_grad, gathered))
        self._hooks = compat.gradient_hooks(gathered)

    def show(self, trainable: list[bool]) -> None:
        if trainable != self._trainable:
            for tensor, flag in zip(self._gathered, trainable, strict=True):
                tensor.requires_grad = flag
            self._trainable = trainable
        hooks = compat.gradient_hooks(self._sharded)
        if any(map(operator.is_not, hooks, self._hooks)):
            for tensor, new, old in zip(self._gathered, hooks, self._hooks, strict=True):
                if new is not old:
                    compat.share_gradient_hooks(tensor, new)
            self._hooks = hooks
        for table, key, _, tensor in self._sites:
            table[key] = tensor

    def hide(self) -> None:
        """The sharded parameters are frozen if the user froze the gathered ones."""
        trainable = list(map(_requires_grad, self._gathered))
        if trainable != self._trainable:
            for each, new, old in zip(self._parameters, trainable, self._trainable, strict=True):
                if new != old:
                    each.sharded.requires_grad = new
            self._trainable = trainable
        for table, key, parameter, tensor in self._sites:
            if table.get(key) is tensor:
                table[key] = parameter.sharded
