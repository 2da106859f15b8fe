"""Parameters that share one layout, and so are gathered and reduced together."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .._device.mesh import DataParallel
from .cpu import CpuReducer
from .gradient import Gradient
from .main_weight import MainWeight
from .parameter import ManagedParameter
from .reducer import Reducer
from .routes import GroupContext
from .settings import Settings
from .sizes import unpadded_numel
from .strategy import WHOLE
from .subclass_format import SubclassFormat
from .unsharded_weight import UnshardedWeight
from .weight_format import PlainFormat, QuantizedFormat, WeightFormat

# Below this share of a group, trainable parameters get a layout of their own. Its shards are
# uneven, which vendor kernels cannot accelerate, so a few frozen norms are not worth it.
_COMPACT_BELOW = 0.9
_IS_TRAINABLE = operator.attrgetter("sharded.requires_grad")


class Group:
    """A main weight from the start; an unsharded weight and a gradient once `prepare` has run."""

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
        is_quantized: bool,
    ) -> None:
        self.parameters, self.layout = parameters, layout
        self.mesh, self.settings, self.is_quantized = mesh, settings, is_quantized
        self.main = MainWeight(layout, parameters, mesh, settings)
        self.unsharded: UnshardedWeight | None = None
        self.gradient: Gradient | None = None  # None while no parameter trains
        self._trainable: list[bool] = []

    @property
    def keeps_copies(self) -> bool:
        """Whether gathered weights, or a part of them, outlast an evaluation."""
        is_kept = self.settings.strategy.weights_after_forward == WHOLE
        return is_kept or self._context.routes.post_forward is not None

    def weight_format(self) -> WeightFormat:
        """A new one, with nothing cached. For a subclass it is an estimate, as of plain weights."""
        contents = (self.layout, self.parameters, self.main, self._compute_dtype())
        quantize = self.settings.quantize if self.is_quantized else None
        return QuantizedFormat(*contents, quantize) if quantize else PlainFormat(*contents)

    def prepare(self, context: GroupContext, on_gradient: Callable[[torch.Tensor], None]) -> None:
        """Call while the group is sharded, and its gradient complete. Collective."""
        self.gradient, self._trainable, self._context = None, [], context
        self.unsharded = UnshardedWeight(
            self.parameters,
            self._subclass_format() or self.weight_format(),
            self.main,
            self.mesh,
            self.settings,
            self.is_quantized,
            context,
            on_gradient,
            previous=self.unsharded,
        )
        self._follow_trainability()

    def bind_unsharded(self) -> None:
        assert self.unsharded is not None
        self._follow_trainability()
        self.unsharded.bind_unsharded(self._trainable)

    def collect_gradients(self, reader: torch.Stream | None) -> None:
        """Take what autograd left on the unsharded parameters, for `reader` if it used another."""
        if self.unsharded is None or not (found := self.unsharded.take_gradients()):
            return
        if reader is not None:
            for gradient in found:
                if gradient is not None and not gradient.is_sparse:
                    compat.local_part(gradient).record_stream(reader)
        if self.gradient is not None:
            self.gradient.accumulate(zip(self.parameters, found, strict=True))

    def split_by_dtype(self) -> list[Group]:
        """After `.to()` on part of it. Rows keep their owners, so optimizer state stays valid."""
        by_dtype: dict[torch.dtype, list[ManagedParameter]] = {}
        for each in self.parameters:
            by_dtype.setdefault(each.sharded.dtype, []).append(each)
        return [self] if len(by_dtype) == 1 else list(map(self._part, by_dtype.values()))

    def fingerprint(self) -> tuple[float, ...]:
        """What `describe` says, in numbers that are quick to compare."""
        strategy = self.settings.strategy
        syncs = (strategy.syncs_gradients, strategy.all_reduces_gradients)
        return (*syncs, self.settings.divide_factor or 0, *self._trainable)

    def describe(self) -> list[tuple[str, str]]:
        """What ranks must agree on for their gradients to mean the same."""
        strategy, label = self.settings.strategy, self._context.label
        return [
            (f"gradient sync for {label}", str(strategy.syncs_gradients)),
            (f"all-reduce for {label}", str(strategy.all_reduces_gradients)),
            (f"the divide factor for {label}", str(self.settings.divide_factor)),
            *[
                (f"parameter {each.name!r}", f"requires_grad={trainable}")
                for each, trainable in zip(self.parameters, self._trainable, strict=True)
            ],
        ]

    def _compute_dtype(self) -> torch.dtype:
        first = self.parameters[0]
        return self.settings.compute_dtype(first.key, first.sharded.dtype)

    def _subclass_format(self) -> WeightFormat | None:
        if self.parameters[0].extension is None:
            return None
        return SubclassFormat(self.parameters, self.mesh, self.settings, self._compute_dtype())

    def _part(self, parameters: Sequence[ManagedParameter]) -> Group:
        layout = self.layout.select([each.key for each in parameters])
        return Group(parameters, layout, self.mesh, self.settings, self.is_quantized)

    def _follow_trainability(self) -> None:
        trainable = list(map(_IS_TRAINABLE, self.parameters))
        if trainable != self._trainable:
            if self.gradient is not None:
                self.gradient.complete()  # the parameters keep their `.grad`
            chosen = list(itertools.compress(self.parameters, trainable))
            gradient = self._new_gradient(chosen) if chosen else None
            self.gradient, self._trainable = gradient, trainable

    def _new_gradient(self, parameters: Sequence[ManagedParameter]) -> Gradient:
        layout = self.layout
        total = unpadded_numel(layout)
        if sum(each.piece_shape.numel() for each in parameters) < _COMPACT_BELOW * total:
            layout = layout.select([each.key for each in parameters])
        kind = CpuReducer if self.mesh.device.type == "cpu" else Reducer
        reducer = kind(parameters, layout, self.mesh, self.settings, self._context)
        return Gradient(parameters, self.mesh, self.settings, self._context, reducer)


def gradients_of(groups: Iterable[Group]) -> list[Gradient]:
    """Of those groups that train."""
    return [group.gradient for group in groups if group.gradient is not None]
