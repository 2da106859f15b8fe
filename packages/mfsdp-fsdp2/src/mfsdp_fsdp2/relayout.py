"""A change of a live model's layout, in stages. `mfsdp_reshard.reshard` drives it: use that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from mfsdp_layout import Placement
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ._device.mesh import DataParallel, open_mesh, split_dims
from ._live_state import Manifest, Role, StateToTransfer, describe
from ._runtime.hooks import idle_units
from ._runtime.runtime import locate, run_for, runtime_spanning
from ._setup.groups import meta_group
from ._setup.parameter_info import ParameterInfo
from ._setup.placements import placements_by_name
from ._state.gradient import Gradient, GradientState
from ._state.group import Group
from ._state.parameter import ManagedParameter
from ._state.strategy import SPREAD
from ._state.unit import Unit
from ._tensor import become

__all__ = ["Relayout"]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _in_engine(method: _Method) -> _Method:
    """Without autograd or other threads. A failure resets nothing, so ranks stay alike."""

    @functools.wraps(method)
    def entered(self: Relayout, *arguments: Any) -> Any:
        runtime, _ = locate(self._units[0])
        return runtime.run(None, method, self, *arguments)

    return cast(_Method, entered)


@dataclass
class _Move:
    unit: Unit
    old: Group
    new: Group


class Relayout:
    """Every rank calls the methods in this order, and goes on only if all have succeeded.

    Until `commit`, and after `roll_back`, the model and its optimizers mean exactly what they meant
    before.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        mesh: DeviceMesh | None,
        placement: Placement | Mapping[str, Placement] | None,
    ) -> None:
        """Check the request. Local."""
        self._model, self._optimizers, self._mesh = model, optimizers, mesh
        self._units = idle_units(model, "reshard", whole=True)
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}
        self._placements = placements_by_name(placement, list(self._names.values()))
        groups = [(unit, group) for unit in self._units for group in unit.groups]
        if mesh is not None and not isinstance(mesh, DeviceMesh):
            raise ValueError(f"mesh must be a DeviceMesh, not {mesh!r}.")
        for unit, group in groups if mesh is not None else ():
            assert mesh is not None
            if group.mesh != unit.mesh or group.mesh.holds_parameters:
                raise ValueError(
                    f"{unit.name} was sharded with dp_mesh_dims or a mesh for each parameter, so "
                    "one new mesh cannot replace its own. Only its placement can change."
                )
            if mesh.device_type != unit.mesh.device.type:
                raise ValueError(f"The model is on {unit.mesh.device}, the new mesh is {mesh}.")
        self._plans = [(unit, group, self._parameter_infos(group)) for unit, group in groups]
        self.is_member = any(unit.mesh.axes for unit in self._units)
        self._reduces = any(each.state is not GradientState.REDUCED for each in self._gradients())
        self._is_reduced = False

    def facts(self) -> list[str]:
        """What must be equal on all ranks, in words."""
        # Under tensor parallelism each rank passes its own slice of a larger mesh.
        sliced = any(each.model_parallel for unit in self._units for each in unit.parameters())
        ranks = self._mesh and (self._mesh.shape if sliced else self._mesh.mesh.tolist())
        lines = [f"mesh {ranks}", f"{len(self._optimizers)} optimizers"]
        for _, group, infos in self._plans:
            for each, info in zip(group.parameters, infos, strict=True):
                form = f"{tuple(each.sharded.shape)}, {each.sharded.dtype}, {info.placement}"
                lines.append(f"parameter {self._name(each)!r} {form}")
        for optimizer in self._optimizers:
            held = [self._names.get(id(p)) for g in optimizer.param_groups for p in g["params"]]
            lines.append(f"{type(optimizer).__name__} over {held}")
        return lines

    def mesh_ranks(self) -> list[int]:
        """The ranks that this one will work with."""
        meshes = [self._mesh] if self._mesh else [unit.mesh.mesh for unit in self._units]
        return list(dict.fromkeys(r for mesh in meshes for r in mesh.mesh.flatten().tolist()))

    def reduce_gradients(self) -> None:
        """Free gathered weights, and reduce waiting gradients. Collective over the old mesh."""
        self._reduce()

    def catch_up(self, error: BaseException) -> None:
        """Do what `error` kept this rank from doing of `reduce_gradients`, or release its peers."""
        try:
            if self._reduces and any(each.is_lost for each in self._gradients()):
                raise RuntimeError(
                    "A reduction of waiting gradients was cut short, which lost them and broke the "
                    "model's backend. Weights and optimizer state are intact. Clear the gradients, "
                    "then call reshard with a mesh, old or new, to open another backend. The cause "
                    f"was {type(error).__name__}: {error}"
                ) from error
            self._reduce()
        except BaseException:
            for _, root in map(locate, self._units if self._reduces else ()):
                root.abort(f"{type(error).__name__}: {error}")
            raise

    def finish_step(self) -> Manifest:
        """Describe the state. Calls `reduce_gradients` first, unless that has run."""
        if not self._is_reduced:
            self.reduce_gradients()
        return self._describe()

    def process_groups(self) -> list[dist.ProcessGroup]:
        """Those on which `connect` opens backends."""
        if self._mesh is None or self._mesh.get_coordinate() is None:
            return []
        return self._mesh.get_all_groups()

    @_in_engine
    def connect(self) -> bool:
        """Open backends and plan layouts, on the new mesh. Returns whether this rank joins it."""
        opened = functools.cache(self._open)
        self._meshes = {
            unit: opened(unit.settings.backend, unit.settings.strategy.optimizer == SPREAD)
            if self._mesh
            else unit.mesh
            for unit in self._units
        }
        loads: dict[DataParallel, list[float]] = {}
        self._moves = []
        for unit, group, infos in self._plans:
            mesh = self._meshes[unit] if self._mesh else group.mesh
            unit.settings.check_mesh(mesh.count(mesh.shard_dims))
            moved = [replace(i, mesh=mesh).placed(i.placement, unit.settings) for i in infos]
            new = meta_group(moved, loads.setdefault(mesh, []), unit.settings)
            self._moves.append(_Move(unit, group, new))
        self._joins = not self.is_member and any(mesh.axes for mesh in self._meshes.values())
        return self._joins

    @_in_engine
    def allocate(
        self, manifest: Manifest, leads: bool, anyone_joins: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The source and the destination for `transfer`.

        `manifest` comes from the rank that `leads`, which also supplies what is not sharded to
        the ranks that join.
        """
        targets = {}
        for move in self._moves:
            home = move.unit.settings.home(move.new.mesh.device)
            for old, new in zip(move.old.parameters, move.new.parameters, strict=True):
                local = torch.empty(new.local_shape, dtype=old.sharded.dtype, device=home)
                new.set_sharded(new.wrap(local))
                targets[self._name(old)] = new.sharded
            move.new.main.pack()
        device = self._units[0].mesh.device
        self._state = StateToTransfer(self._model, self._optimizers, targets, device)
        self._state.allocate(manifest, Role(self.is_member, leads, self._joins, anyone_joins))
        self._old_rows = [(old, old.local) for move in self._moves for old in move.old.parameters]
        self._old_units = [(unit, dict(vars(unit))) for unit in self._units]
        return self._state.source, self._state.destination

    @_in_engine
    def commit(self) -> None:
        """Switch the user's objects to the new tensors. Local, and allocates nothing."""
        groups: dict[Unit, list[Group]] = {unit: [] for unit in self._units}
        for move in self._moves:
            for old, new in zip(move.old.parameters, move.new.parameters, strict=True):
                new.take_over(old)
            groups[move.unit].append(move.new)
        for unit in self._units:
            unit.move_to(self._meshes[unit], groups[unit])
        # New roots, since all that ranks had agreed on may now concern other ranks.
        runtime = runtime_spanning(self._units)
        for unit in self._units:
            runtime.renew_root(unit, unit.root.waits)
        self._state.commit()

    @_in_engine
    def roll_back(self) -> None:
        """Undo all or any part of `commit`. Local."""
        for old, local in self._old_rows:
            old.sharded.grad = None
            become(old.sharded, old.wrap(local))
            old.note_conversion()
        for unit, fields in self._old_units:
            vars(unit).update(fields)
        self._state.roll_back()

    def _reduce(self) -> None:
        for unit in self._units:
            run_for(unit, unit.reshard)
        for runtime, root in dict.fromkeys(map(locate, self._units)):
            runtime.run(root, root.complete_gradients)
        self._is_reduced = True

    @_in_engine
    def _describe(self) -> Manifest:
        return describe(self._model, self._optimizers)

    def _gradients(self) -> list[Gradient]:
        return [gradient for unit in self._units for gradient in unit.gradients()]

    def _name(self, parameter: ManagedParameter) -> str:
        if id(parameter.sharded) not in self._names:
            raise ValueError(f"Parameter {parameter.name!r} is no longer part of the model.")
        return self._names[id(parameter.sharded)]

    def _parameter_infos(self, group: Group) -> list[ParameterInfo]:
        infos = []
        for each in group.parameters:
            name = self._name(each)
            if each.extension is not None:
                raise ValueError(
                    f"Parameter {name!r} is a {type(each.local).__name__}, whose parts reshard "
                    "cannot move. Save a checkpoint, and load it into a model in the new layout."
                )
            if each.sharded.is_meta and group.mesh.axes:
                raise ValueError(f"Parameter {name!r} is on the meta device. Materialize it first.")
            shape = torch.empty(each.piece_shape, dtype=each.sharded.dtype, device="meta")
            where = (each.locations, group.mesh, each.dim)
            kind: dict[str, Any] = {"is_quantized": group.is_quantized, "annotated": each.annotated}
            info = ParameterInfo(each.key, each.unsharded(shape), *where, **kind)
            wanted = self._placements.get(name) or group.layout.placement(each.key)
            infos.append(info.placed(wanted, group.settings))
        return infos

    def _open(self, backend: Any, spread: bool) -> DataParallel:
        assert self._mesh is not None
        dims = split_dims(self._mesh, None)
        # With a single replica there is nothing to spread over.
        spread = spread and self._mesh.ndim == 2
        return open_mesh(self._mesh, *dims, backend=backend, spread=spread, holds_parameters=False)
