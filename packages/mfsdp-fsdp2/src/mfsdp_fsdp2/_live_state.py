"""Everything that moves with a model's weights: gradients, optimizer state and buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from . import _compat as compat
from ._schedulers import schedulers_of
from ._state.parameter import is_sharded
from ._tensor import ShardedDTensor, Sharding, any_sharding_of, make_dtensor, sharding_of


class TensorMeta(NamedTuple):
    """Stands for a tensor in a manifest."""

    shape: torch.Size
    dtype: torch.dtype
    on_host: bool
    kind: str  # "rows": cut like its parameter; "replicated": on its mesh; "plain": a rank's own


class Role(NamedTuple):
    is_member: bool  # of the old mesh
    leads: bool  # supplies what is not sharded to the ranks that join
    joins: bool
    anyone_joins: bool


@dataclass
class Manifest:
    """One rank's state, with metadata in place of tensors. A rank that joins knows none of it."""

    trainable: dict[str, bool]
    gradients: dict[str, TensorMeta]
    unmanaged: dict[str, TensorMeta]  # ignored parameters
    buffers: list[tuple[TensorMeta, dict[str, bool]]]  # whether it persists, under each name
    training: dict[str, bool]
    states: list[dict[str, dict[Any, Any]]]  # for each optimizer, by parameter
    options: list[list[dict[str, Any]]]  # for each optimizer, by parameter group
    schedulers: list[dict[str, Any]]  # for each optimizer, their states by class


def describe(model: nn.Module, optimizers: Sequence[Optimizer]) -> Manifest:
    parameters = dict(model.named_parameters())
    known = set(map(id, parameters.values()))
    states, options = [], []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if any(id(each) not in known for each in group["params"]):
                raise ValueError(
                    f"The {type(optimizer).__name__} holds a parameter that is not in the model. "
                    "Pass a module that contains all of them."
                )
        states.append(
            {
                name: {
                    key: _meta_of(name, value, each) for key, value in optimizer.state[each].items()
                }
                for name, each in parameters.items()
                if each in optimizer.state
            }
        )
        options.append(
            [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        )
    buffers: dict[int, tuple[TensorMeta, dict[str, bool]]] = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        _, names = buffers.setdefault(id(buffer), (_meta_of(name, buffer, buffer), {}))
        names[name] = compat.is_persistent(*_owner(model, name))
    return Manifest(
        {name: each.requires_grad for name, each in parameters.items()},
        {name: _meta_of(name, p.grad, p) for name, p in parameters.items() if p.grad is not None},
        {name: _meta_of(name, p, p) for name, p in parameters.items() if not is_sharded(p)},
        list(buffers.values()),
        {name: module.training for name, module in model.named_modules()},
        states,
        options,
        [{name: s.state_dict() for name, s in schedulers_of(each).items()} for each in optimizers],
    )


class StateToTransfer:
    """Pairs each tensor with its successor, and remembers where to put that."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        targets: dict[str, DTensor],
        device: torch.device,
    ) -> None:
        self.source: dict[str, Any] = {}
        self.destination: dict[str, Any] = {}
        self._model, self._optimizers = model, optimizers
        self._parameters = dict(model.named_parameters())
        self._targets, self._device = targets, device
        self._updates: list[Callable[[], object]] = []
        self._gradients = [(each, each.grad) for each in self._parameters.values()]
        self._states = [{p: dict(own) for p, own in each.state.items()} for each in optimizers]

    def allocate(self, manifest: Manifest, role: Role) -> None:
        self._role, is_member = role, role.is_member
        for name, target in self._targets.items():
            self.source[name] = self._parameters[name] if is_member else None
            self.destination[name] = target
        for name, meta in manifest.unmanaged.items():
            if (new := self._pair(name, name, meta, self._parameters[name])) is not None:
                self._later(setattr, self._parameters[name], "data", new)
        for name, parameter in self._parameters.items():
            if not is_member:
                self._later(parameter.requires_grad_, manifest.trainable[name])
                self._later(setattr, parameter, "grad", None)
            if name in manifest.gradients:
                new = self._pair(f"{name}.grad", name, manifest.gradients[name], parameter.grad)
                if new is not None:
                    self._later(setattr, parameter, "grad", new)
        self._load_modules(manifest)
        for index in range(len(self._optimizers)):
            self._load_optimizer(index, manifest)

    def commit(self) -> None:
        for update in self._updates:
            update()

    def roll_back(self) -> None:
        """Call once the parameters have their old layout again.

        The rest of `commit` is for ranks outside the old mesh, and harmless while they stay there.
        """
        for each, gradient in self._gradients:
            each.grad = gradient
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            for parameter in optimizer.state.keys() - state.keys():
                del optimizer.state[parameter]
            for parameter, entries in state.items():
                optimizer.state[parameter].clear()
                optimizer.state[parameter].update(entries)

    def _load_modules(self, manifest: Manifest) -> None:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        for meta, names in manifest.buffers:
            first = next(iter(names))
            new = self._pair(first, first, meta, buffers.get(first))
            for name, persists in names.items() if new is not None else ():
                module, key = _owner(self._model, name)
                self._later(module.register_buffer, key, new, persists)
        for name, module in self._model.named_modules() if self._role.joins else ():
            self._later(setattr, module, "training", manifest.training[name])

    def _load_optimizer(self, index: int, manifest: Manifest) -> None:
        optimizer = self._optimizers[index]
        if not self._role.is_member:  # it missed whatever steps and schedulers did
            self._later(optimizer.state.clear)
            for group, options in zip(optimizer.param_groups, manifest.options[index], strict=True):
                self._later(group.update, options)
            for name, scheduler in schedulers_of(optimizer).items():
                if name in manifest.schedulers[index]:
                    self._later(scheduler.load_state_dict, manifest.schedulers[index][name])
        for name, entries in manifest.states[index].items():
            parameter = self._parameters[name]
            present = optimizer.state.get(parameter, {})
            changes = {} if self._role.is_member else dict(entries)
            for key, meta in entries.items():
                if isinstance(meta, TensorMeta):
                    label = f"{key} of {name} in optimizer {index}"
                    new = self._pair(label, name, meta, present.get(key))
                    changes.pop(key, None)
                    changes.update({} if new is None else {key: new})
            if self._role.is_member or self._role.joins:
                self._later(lambda p=parameter, c=changes: optimizer.state[p].update(c))

    def _pair(self, label: str, name: str, meta: TensorMeta, old: Any) -> torch.Tensor | None:
        """The tensor that will replace `old`; None if it stays."""
        if self._role.is_member and not isinstance(old, torch.Tensor):
            raise ValueError(f"This rank has no {label}, but others do.")
        device = torch.device("cpu") if meta.on_host else self._device
        if meta.kind == "plain":
            if not self._role.anyone_joins:
                return None
            new = (
                torch.empty(meta.shape, dtype=meta.dtype, device=device)
                if self._role.joins
                else None
            )
            self.source[label], self.destination[label] = old if self._role.leads else None, new
            return new
        target = self._targets[name]
        like = any_sharding_of(target)
        assert like is not None
        sharding = Sharding(like.mesh, meta.shape, like.cuts if meta.kind == "rows" else ())
        local = torch.empty(sharding.local_shape, dtype=meta.dtype, device=device)
        new = make_dtensor(local, sharding, stock=type(target) is DTensor)
        self.source[label], self.destination[label] = old if self._role.is_member else None, new
        return new

    def _later(self, action: Callable[..., object], *arguments: Any) -> None:
        self._updates.append(functools.partial(action, *arguments))


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _meta_of(name: str, value: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor):
        if any(isinstance(each, DTensor) for each in compat.leaves(value)):
            raise ValueError(f"The optimizer keeps sharded state for {name!r} inside a container.")
        return value
    kind = "plain"
    if isinstance(value, ShardedDTensor):
        kind = "rows" if value._sharding.cuts else "replicated"
        own = any_sharding_of(parameter) if is_sharded(parameter) else None
        if own is None or value._sharding.cuts not in ((), own.cuts):
            raise ValueError(f"State of {name!r} is sharded, but not in the rows of a parameter.")
    elif isinstance(value, DTensor) and is_sharded(parameter):
        if compat.is_wrapper(compat.wait_for_tensor(compat.local_tensor(value))):
            raise ValueError(f"State of {name!r} is a tensor subclass, which reshard cannot move.")
        is_whole = value.shape != parameter.shape and sharding_of(value) is None
        kind = "replicated" if is_whole else "rows"
        own = any_sharding_of(parameter)
        if kind == "rows" and not (own and own.has_rows_of(value.shape)):
            raise ValueError(f"State of {name!r} is sharded, but not in the rows of a parameter.")
    return TensorMeta(value.shape, value.dtype, value.is_cpu, kind)
