"""The owner of the engine's state, and the one place that recovers from an interruption."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from mfsdp_comm import CommunicationError

from .. import _compat as compat
from .._compat import frames
from .._device.mesh import DataParallel
from .._device.timing import Waits
from .._state.unit import Unit
from .resources import Resources
from .root import Root

_Result = TypeVar("_Result")
_LOCK_SECONDS = 0.05


class ConcurrentUseError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "Another thread is running, sharding or saving a model on this model's process group, "
            "so ranks could issue their collectives in different orders. Use the model from "
            "one thread at a time, or give each thread its own model on its own process group."
        )


class Pass(Protocol):
    """A forward or a backward in progress."""

    @property
    def roots(self) -> Iterable[Root]: ...

    def is_running(self) -> bool:
        """False once an exception has ended it without its last hook."""

    def admits_caller(self) -> bool:
        """Whether the present call into the engine is part of it, or nested in it."""

    def abandon(self) -> None:
        """End its calls, and report its roots to `Runtime.interrupt`."""


class Claim:
    """A pass that runs no unit. It lasts for a `with` block, or until its function is left."""

    roots: tuple[Root, ...] = ()

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._thread, self._caller = runtime, threading.get_ident(), frames.caller()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def is_running(self) -> bool:
        return frames.is_running(self._caller, self._thread)

    def admits_caller(self) -> bool:
        return self._thread == threading.get_ident()

    def abandon(self) -> None:
        self._runtime.end(self)


class Runtime:
    """The state of the models that share a process group. One thread uses it at a time.

    Recovery has two steps. `settle` is local, and gives modules their sharded parameters back.
    The next `run` then waits for the collectives that were in flight, and resets the model.
    """

    def __init__(self) -> None:
        self.resources = Resources()
        self.successor: Runtime | None = None  # the runtime that has absorbed this one
        self.passes: list[Pass] = []
        # The roots to reset, and whether that discards their gradients.
        self._interrupted: dict[Root, bool] = {}
        # Their units stay alive until then, so that their slots come back on every rank alike.
        self._held: list[Unit] = []
        self._lock = threading.RLock()
        self._thread: int | None = None  # the one inside the engine

    def renew_root(self, unit: Unit, waits: Waits | None = None) -> None:
        """Give `unit` a root that has yet to be set up. The unit owns it, so they die together."""
        unit.join_runtime(self, Root(unit, self.resources.streams(unit.mesh.device), waits))

    def absorb(self, other: Runtime) -> None:
        """Take over the process groups of `other`, because one model now spans both."""
        other.run(None, self.resources.absorb, other.resources)
        other._hand_over_to(self)

    # The ways in. `work` runs without autograd; if it raises, `root` will be reset.

    def run(self, root: Root | None, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Recover, and run `work`. Raises if another thread has a pass in progress."""
        return self._enter(root, self._recover, work, arguments)

    def resume(self, root: Root, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run `work` for a pass in progress, which an exception may be unwinding."""
        return self._enter(root, None, work, arguments)

    def settle(self, root: Root | None = None, work: Callable[[], None] = lambda: None) -> None:
        """Undo what an interruption left in the modules, and run `work`. Waits for nothing.

        It does neither while the engine is at work, as it may be under a signal handler, or while
        another thread has a pass in progress.
        """
        if self._thread is None:
            with contextlib.suppress(ConcurrentUseError):
                self._enter(root, self._settle, work, (), waits=False)

    def claim(self) -> Claim:
        """A context in which other threads are refused, for collectives outside any pass."""
        claim = Claim(self)
        self._enter(None, self._settle, self.begin, (claim,))
        return claim

    # Passes

    def begin(self, new: Pass) -> None:
        self.passes.append(new)

    def end(self, finished: Pass) -> None:
        if finished in self.passes:
            self.passes.remove(finished)

    def interrupt(self, root: Root, discard_gradients: bool = False) -> None:
        """Have `root` reset before its next use."""
        self._held += root.units()
        self._interrupted[root] = discard_gradients or self._interrupted.get(root, False)

    def completion(self, root: Root) -> Callable[[], None]:
        """What a gradient that is still unreduced calls when it is read."""
        return functools.partial(self._complete, weakref.ref(root))

    def _hand_over_to(self, successor: Runtime) -> None:
        self.successor = successor
        for group in [group for group, runtime in _runtimes.items() if runtime is self]:
            _runtimes[group] = successor

    def _complete(self, reference: weakref.ref[Root]) -> None:
        root = reference()
        if root is None:
            raise RuntimeError("This gradient was never reduced, and its model no longer exists.")
        self.run(root, root.complete_gradients)

    def _enter(
        self,
        root: Root | None,
        first: Callable[[], None] | None,
        work: Callable[..., _Result],
        arguments: tuple[Any, ...],
        waits: bool = True,
    ) -> _Result:
        # No `with` or `finally` here: Ctrl-C can land in their clean-up. This way each step of the
        # clean-up is tried a second time.
        guard, thread = compat.NoGradGuard(), threading.get_ident()
        is_nested = self._thread == thread  # through a user's hook
        try:
            guard.enter()
            if not is_nested:
                if not self._lock.acquire(False):
                    self._wait_for_lock(waits, checks=first is not None)
                self._thread = thread
                if first is not None:
                    first()
            result = work(*arguments)
            self._leave(guard, is_nested)
        except BaseException as error:
            if root is not None and not isinstance(error, ConcurrentUseError):
                self._fail(root, error)
            self._leave(guard, is_nested)
            raise
        return result

    def _wait_for_lock(self, waits: bool, checks: bool) -> None:
        if not waits:
            raise ConcurrentUseError
        while not self._lock.acquire(True, _LOCK_SECONDS):
            if checks:  # the holder may be waiting for this thread, inside a user's hook
                self._refuse_other_threads()

    def _leave(self, guard: compat.NoGradGuard, is_nested: bool) -> None:
        guard.exit()
        if not is_nested:
            if self._thread == threading.get_ident():
                self._thread = None
            try:  # noqa: SIM105 (this runs in every hook, and `suppress` is slow)
                self._lock.release()
            except RuntimeError:  # it was never taken
                pass

    def _fail(self, root: Root, error: BaseException) -> None:
        self.interrupt(root)
        if isinstance(error, CommunicationError):
            for each in {root, *(other for active in self.passes for other in active.roots)}:
                each.abort(str(error))

    def _refuse_other_threads(self) -> None:
        if any(not each.admits_caller() and each.is_running() for each in self.passes.copy()):
            raise ConcurrentUseError

    def _settle(self) -> None:
        for each in self.passes.copy():
            if not each.is_running():
                each.abandon()
            elif not each.admits_caller():
                raise ConcurrentUseError
        for root in self._interrupted:
            for unit in root.units():
                unit.bind_sharded_if_idle()

    def _recover(self) -> None:
        self._settle()
        while self._interrupted:
            root, discard_gradients = next(iter(self._interrupted.items()))
            root.reset(discard_gradients)
            del self._interrupted[root]
        self._held.clear()


# Ranks outside a mesh have no group for it, and use the world's.
_runtimes: weakref.WeakKeyDictionary[dist.ProcessGroup, Runtime] = weakref.WeakKeyDictionary()


def runtime_for(*meshes: DataParallel) -> Runtime:
    """The one runtime that all these meshes' process groups have from now on."""
    groups = {axis.group: None for mesh in meshes for axis in mesh.axes} or [_world()]
    runtime = next(filter(None, map(_runtimes.get, groups)), None) or Runtime()
    for group in groups:
        if (other := _runtimes.setdefault(group, runtime)) is not runtime:
            runtime.absorb(other)
    return runtime


def runtime_spanning(units: Iterable[Unit]) -> Runtime:
    return runtime_for(*(mesh for unit in units for mesh in unit.meshes()))


def locate(unit: Unit) -> tuple[Runtime, Root]:
    """The root that `unit` belongs to, and that root's runtime."""
    top = unit.outermost()
    runtime: Runtime = top.runtime
    while runtime.successor is not None:
        runtime = runtime.successor
    return runtime, top.root


def run_for(unit: Unit, work: Callable[..., _Result], *arguments: Any) -> _Result:
    runtime, root = locate(unit)
    return runtime.run(root, work, *arguments)


def _world() -> dist.ProcessGroup:
    world = dist.group.WORLD
    assert world is not None
    return world
