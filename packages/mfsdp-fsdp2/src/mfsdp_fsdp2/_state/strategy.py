"""ZeRO-1, ZeRO-2, ZeRO-3 and HSDP, as values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from mfsdp_comm import State


class Axes(NamedTuple):
    """What the ranks hold along each axis. A mesh that lacks an axis ignores its entry."""

    shard: State
    replicate: State


WHOLE = Axes(State.REPLICATED, State.REPLICATED)
SHARDED = Axes(State.SHARDED, State.REPLICATED)
SPREAD = Axes(State.SHARDED, State.SHARDED)
UNREDUCED = Axes(State.PARTIAL, State.PARTIAL)
SCATTERED = Axes(State.SHARDED, State.PARTIAL)  # reduce-scattered, but not summed over replicas

NAMES = ("zero1", "zero2", "zero3")


@dataclass(frozen=True)
class Strategy:
    """Where each kind of tensor rests. `DBuffer.redistribute` makes every move between these.

    A unit computes with `WHOLE` weights, and autograd leaves `UNREDUCED` gradients.
    """

    optimizer: Axes  # and so the main weights, and `.grad` once it is read
    weights_after_forward: Axes | None  # None: as the optimizer's, but `WHOLE` for a root
    weights_after_backward: Axes
    gradients_after_backward: Axes

    @classmethod
    def named(cls, name: str, spread_optimizer: bool) -> Strategy:
        if name not in NAMES:
            raise ValueError(f"strategy must be one of {NAMES}, not {name!r}.")
        sharded = SPREAD if spread_optimizer else SHARDED
        if name == "zero3":
            return cls(sharded, None, sharded, sharded)
        return cls(sharded, WHOLE, WHOLE, sharded if name == "zero2" else UNREDUCED)

    @property
    def reshards_after_backward(self) -> bool:
        return self.weights_after_backward != WHOLE

    @property
    def syncs_gradients(self) -> bool:
        return self.gradients_after_backward != UNREDUCED

    @property
    def all_reduces_gradients(self) -> bool:
        return self.gradients_after_backward == self.optimizer

    # FSDPModule's setters

    def with_reshard_after_forward(self, reshard: bool) -> Strategy:
        return replace(self, weights_after_forward=self.optimizer if reshard else WHOLE)

    def with_reshard_after_backward(self, reshard: bool) -> Strategy:
        return replace(self, weights_after_backward=self.optimizer if reshard else WHOLE)

    def with_gradient_sync(self, sync: bool) -> Strategy:
        return replace(self, gradients_after_backward=self.optimizer if sync else UNREDUCED)

    def with_all_reduce(self, all_reduce: bool) -> Strategy:
        if not self.syncs_gradients:
            return self
        return replace(self, gradients_after_backward=self.optimizer if all_reduce else SCATTERED)
