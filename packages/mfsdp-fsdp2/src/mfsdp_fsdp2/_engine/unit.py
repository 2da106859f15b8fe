"""What one `fully_shard` call manages."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from .gradients import Gradients
from .group import Group
from .mesh import DataParallel
from .optimizer_guard import lingering
from .parameter import ManagedParameter, Site
from .settings import Settings
from .streams import current_stream, follow

if TYPE_CHECKING:
    from .root import Root

UNIT = "_mfsdp_unit"  # the attribute of a sharded module that holds its unit


class Unit:
    """Modules hold their unit and nothing here holds them, so a dropped model is freed at once."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        groups: list[Group],
        mesh: DataParallel,
        settings: Settings,
        ignored_sites: list[Site],
    ) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self.groups, self.mesh, self.settings = groups, mesh, settings
        self.ignored_sites = ignored_sites
        self.name = type(modules[0]).__name__
        self.own_root: Root | None = None  # only while no sharded module contains this one
        self.parent: weakref.ref[Unit] | None = None
        self.forward_order: list[weakref.ref[Unit]] = []  # of the last forward that began here
        self.forward_prefetch: list[weakref.ref[Unit]] = []
        self.backward_prefetch: list[weakref.ref[Unit]] = []
        self.users = 0  # the calls that are running, in forward or backward
        self.stays = False  # gathered even without users
        self.requested = False  # gathered by the user's unshard()
        self.is_held = False  # gathered for the backward of a backward
        self.is_shown = False  # the modules hold the gathered parameters
        self.is_suspended = False  # the modules hold full_parameters()'s copies
        self.has_new_gradients = False
        self.gradient_streams: set[torch.Stream | None] = set()  # that autograd made those on
        self.moves_inputs = False  # to the device, in the last forward

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise RuntimeError(
            "A sharded module cannot be copied or pickled. Copy it before fully_shard, turn it "
            "back with unshard_model, or save its state_dict."
        )

    def __reduce__(self) -> NoReturn:
        self.__deepcopy__({})

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def outermost(self) -> Unit:
        parent = self.parent and self.parent()
        return parent.outermost() if parent else self

    def parameters(self) -> Iterator[ManagedParameter]:
        for group in self.groups:
            yield from group.parameters

    def gradients(self) -> list[Gradients]:
        return [group.gradients for group in self.groups if group.gradients is not None]

    @property
    def reshards_after_forward(self) -> bool:
        chosen = self.settings.reshard_after_forward
        # A root's weights are the first that backward needs.
        return self.outermost() is not self if chosen is None else chosen

    @property
    def is_gathered(self) -> bool:
        return all(group.slot is not None for group in self.groups)

    def start_gather(self, during: Unit | None = None) -> None:
        # Ranks compare what they are running too, so a unit that one skips is named at once.
        occasion = f" during {during.name}" if during else ""
        for group in self.groups:
            group.start_gather(occasion)

    def prefetch(self, during: Unit) -> None:
        """Start gathering, but only into slots that are free anyway."""
        for group in self.groups:
            if group.slot is None and group.weight_pool.has_room(group.nbytes):
                group.start_gather(f" during {during.name}")

    def show(self) -> None:
        self.start_gather()
        for group in self.groups:
            group.finish_gather()  # even if shown, since this may be another stream
        if not self.is_shown:
            for group in self.groups:
                group.show()
            self.is_shown = True
            lingering.add(self)

    def hide(self) -> None:
        if self.is_shown:
            self.is_shown = False
            lingering.discard(self)
            for group in self.groups:
                group.hide()
            for group in self.groups:
                group.store_edits()

    def release(self, reusable: bool = False) -> None:
        self.hide()
        self.stays = self.requested = self.is_held = False
        for group in self.groups:
            group.release(reusable)

    def release_if_idle(self, reusable: bool = True) -> None:
        if not (self.users or self.stays or self.is_held):
            self.release(reusable)

    def collect_gradients(self, keep: bool = True) -> None:
        if self.has_new_gradients:
            self.has_new_gradients = False
            is_foreign = any([follow(each) for each in self.gradient_streams])
            self.gradient_streams.clear()
            stream = current_stream(self.mesh.device) if is_foreign else None
            for group in self.groups:
                group.collect_gradients(keep, stream)

    def discard_gradients(self) -> None:
        """Drop what a failed backward left half done."""
        self.collect_gradients(keep=False)
        for gradients in self.gradients():
            gradients.abandon()

    def is_viewed_by(self, tensor: torch.Tensor) -> bool:
        return any(group.weights and group.weights.is_viewed_by(tensor) for group in self.groups)


def unit_of(module: nn.Module) -> Unit | None:
    unit: Unit | None = vars(module).get(UNIT)
    return unit


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(filter(None, map(unit_of, module.modules()))))


def living(references: Sequence[weakref.ref[Unit]]) -> list[Unit]:
    return [unit for reference in references if (unit := reference()) is not None]
