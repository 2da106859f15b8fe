"""One unit's all-gather and reduce-scatter, in the form that stock FSDP2 calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import Handle

from .._compat import NO_GRAPH_TASK, StockUnit, graph_task_id
from .._device.slots import SlotPool
from .workspace import Workspace


class _Reclaim:
    """Orders the current stream after everything that a slot's last user may still do to it."""

    is_over = False

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def wait(self) -> None:
        self._wait()


class _Loan:
    """A slot that FSDP2 is using, seen as the tensor that it asked for."""

    def __init__(self, pool: SlotPool, size: Sequence[int], dtype: torch.dtype) -> None:
        nbytes = math.prod(size) * dtype.itemsize
        if not pool.has_room(nbytes):
            # Gathers started by hand, or parameters unfrozen later, go beyond the plan.
            pool.provide([nbytes])
        self._pool, self._slot = pool, pool.choose(nbytes)
        pool.take(self._slot)
        self._slot.wait_until_writable()
        self.tensor = self._slot.memory[:nbytes].view(dtype)
        self.ended = False

    def before_reuse(self, wait: Callable[[], None]) -> None:
        self._slot.busy_with(_Reclaim(wait))

    def forget_tensor(self) -> None:
        del self.tensor

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._pool.give_back(self._slot)


class AllGather:
    def __init__(
        self, unit: StockUnit, name: str, workspaces: Mapping[dist.ProcessGroup, Workspace]
    ) -> None:
        self._unit = unit
        self._tag = f"gather of {name}"
        self._workspaces = workspaces
        self._loan: _Loan | None = None
        self._is_on_side_streams = False
        for workspace in set(workspaces.values()):
            workspace.gathering.append(unit)

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        # A unit has one gather at a time, so an earlier one was abandoned after an exception.
        if self._loan is not None:
            self._loan.end()
        workspace = self._workspaces[self._unit.next_gather_group()]
        workspace.prepare()
        workspace.end_dropped_loans()
        self._loan = _Loan(workspace.gather_slots, size, dtype)
        self._is_on_side_streams = device.type != "cpu" and _is_copy_in_stream(self._unit)
        return self._loan.tensor

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        """FSDP2 waits for any `Work` before copying out, whatever `async_op` says.

        But in forward a `Work` also makes the next gather wait for this copy-out. So there the
        wait happens here, unless the gather may be a prefetch: some backends' waits block the host.
        """
        assert self._loan is not None
        workspace = self._workspaces[group]
        # Aliases, so that only FSDP2 holds `output_tensor`.
        handle = workspace.backend.all_gather(output_tensor.data, input_tensor.data, tag=self._tag)
        may_be_prefetch = workspace.prefetches_by_list or graph_task_id() != NO_GRAPH_TASK
        if may_be_prefetch or not self._is_on_side_streams:
            return _Gathering(handle, self._loan, self._unit)
        handle.wait_readable()
        loan, unit = self._loan, self._unit

        def reclaim() -> None:
            handle.wait()
            if not _is_copy_in_stream(unit):
                _current_stream(unit).wait_stream(unit.copy_in_stream())

        # FSDP2 drops the tensor once it has ordered its copy-in stream after the copy-out.
        loan.before_reuse(reclaim)
        workspace.end_when_dropped(output_tensor, loan.end)
        loan.forget_tensor()
        self._loan = None
        return None


class _Gathering(dist.Work):
    def __init__(self, handle: Handle, loan: _Loan, unit: StockUnit) -> None:
        super().__init__()
        self._handle, self._loan, self._unit = handle, loan, unit
        loan.before_reuse(handle.wait)

    def wait(self, timeout: timedelta | None = None) -> bool:
        handle, unit = self._handle, self._unit
        handle.wait_readable()
        if self._loan.ended:
            return True
        reader = _current_stream(unit)

        def reclaim() -> None:
            handle.wait()
            # FSDP2 orders its own gather streams after the copy-out. Waiting for all of the
            # reader's work there would end the overlap with computation.
            if (writer := _current_stream(unit)) not in (reader, unit.copy_in_stream()):
                writer.wait_stream(reader)

        # Nothing announces the copy-out, but FSDP2 issues it before it asks for memory again.
        self._loan.before_reuse(reclaim)
        self._loan.end()
        return True


class ReduceScatter:
    def __init__(
        self, unit: StockUnit, name: str, group: dist.ProcessGroup, workspace: Workspace
    ) -> None:
        self._unit = unit
        self._tag = f"reduction of the gradients of {name}"
        self._group = group
        self._workspace = workspace
        self._loan: _Loan | None = None
        workspace.reducing.append(unit)

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Called for the input and then for the output, which becomes `.grad` and is never ours."""
        if self._loan is not None:
            if math.prod(size) * self._group.size() == self._loan.tensor.numel():
                return torch.empty(size, dtype=dtype, device=device)
            self._loan.end()  # Abandoned after an exception.
        self._workspace.prepare()
        self._loan = _Loan(self._workspace.reduce_slots, size, dtype)
        return self._loan.tensor

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        """FSDP2 discards any handle, so the result is ordered on the current stream here."""
        loan, self._loan = self._loan, None
        assert loan is not None
        try:
            self._check(loan, input_tensor, group)
            self._reduce(loan, output_tensor, self._divisor(op))
        finally:
            loan.end()
        self._workspace.finish_after_backward()

    def _reduce(self, loan: _Loan, output: torch.Tensor, divisor: float) -> None:
        backend, unit = self._workspace.backend, self._unit
        # In place, because vendors want both ends in their memory. Scaling takes the result out.
        own = loan.tensor.narrow(0, backend.rank * output.numel(), output.numel())
        handle = backend.reduce_scatter(own, loan.tensor, tag=self._tag)
        handle.wait_readable()
        torch.div(own, divisor, out=output)
        copied = _current_stream(unit).record_event()

        def reclaim() -> None:
            handle.wait()
            _current_stream(unit).wait_event(copied)

        loan.before_reuse(reclaim)

    def _check(self, loan: _Loan, input_tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
        if group is not self._group:
            raise RuntimeError(
                "attach gathers and reduces through one backend. Remove the call to "
                "set_separate_reduce_scatter_group."
            )
        if input_tensor is not loan.tensor:
            raise RuntimeError(
                f"FSDP2 asked for the buffers of the {self._tag} in an order that attach does "
                "not know. If an earlier backward failed, call attach again."
            )

    def _divisor(self, op: Any) -> float:
        if op == dist.ReduceOp.SUM:
            return 1
        if op == dist.ReduceOp.AVG:
            return self._group.size()
        if op == dist.ReduceOp.PREMUL_SUM:
            return self._unit.divide_factor()
        raise NotImplementedError(
            f"attach cannot reduce with {op}. Call set_force_sum_reduction_for_comms(True)."
        )


def _is_copy_in_stream(unit: StockUnit) -> bool:
    stream = unit.copy_in_stream()
    return stream is not None and bool(_current_stream(unit) == stream)


def _current_stream(unit: StockUnit) -> Any:
    return torch.get_device_module(unit.device).current_stream()
