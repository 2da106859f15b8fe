"""The `mori` backend: MORI runs the all-gathers with equal counts, and RCCL everything else."""

import contextlib
import functools
import json
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, Handle, Operation, TorchBackend

from mfsdp_comm_mori import _compat as compat
from mfsdp_comm_mori import _interface, _kernels, _machine, _nics, _session, _sizes
from mfsdp_comm_mori._direct_outputs import note_allocation
from mfsdp_comm_mori._gatherer import Gatherer
from mfsdp_comm_mori._settings import LARGEST_GATHER, WORKSPACE, read_settings, waits_on_host
from mfsdp_comm_mori._topology import RankInfo, check_fit, check_ranks, topology_of

_FAILED_EARLIER = "MORI failed earlier in this process, and cannot start again. Restart the job."

_opened: "weakref.WeakSet[MoriBackend]" = weakref.WeakSet()


class MoriBackend(TorchBackend):
    """MORI starts at the first gather, sized for the largest buffer announced until then."""

    name = "mori"
    interface_version = 1
    accelerated = frozenset({"all_gather"})
    preflight_must_match = ("amd-mori", "ROCm", *_nics.MUST_MATCH)
    preflight_shard_bytes = _sizes.SLICE_MIN_BYTES
    preflight_between_nodes = (WORKSPACE,)

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        if not compat.uses_rccl(group):
            raise CommunicationError(
                f"the process group ({dist.get_backend_config(group)}) does not use RCCL, which "
                "reduces the gradients. Initialize it with 'nccl' or 'cpu:gloo,cuda:nccl'."
            )
        self._settings = read_settings(compat.has_expandable_segments())
        self._waits_on_host = waits_on_host()
        self._largest = 0  # No gather's output is larger than the buffer that holds it.
        self._warned = False
        if self.world_size > 1:  # A lone rank has nothing to gather, and leaves MORI alone.
            self._claim_process()

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        if not compat.has_amd_gpu():
            return (
                f"mori needs an AMD GPU, and torch {torch.__version__} finds none. Use another "
                "backend, or check the driver and install a ROCm build of torch."
            )
        if device.type != compat.DEVICE_TYPE:
            return f"mori serves GPUs, not {device}. Use a 'cuda' mesh or device."
        try:
            read_settings()
            waits_on_host()
            _interface.choose_interface()
        except ValueError as error:
            return str(error)
        return _machine.software_problem()

    @classmethod
    def diagnose(cls, device: torch.device) -> dict[str, str]:
        return _machine.facts() | _nics.facts()

    def _claim_process(self) -> None:
        """Refuse now what MORI would get wrong later without a word."""
        session = _session.current
        served = [(other.global_ranks, other.device) for other in _opened if other.usable]
        served += [(session.ranks, session.device)] if session else []
        for ranks, device in served:
            if (ranks, device) != (self.global_ranks, self.device):
                raise CommunicationError(
                    f"MORI serves one group in a process: here ranks {list(ranks)} on {device}, "
                    f"so not {list(self.global_ranks)} on {self.device}. Pass backend='torch' for "
                    "the modules on this second group."
                )
        if session is not None and not session.healthy:
            raise CommunicationError(_FAILED_EARLIER)
        if session is not None and not session.fits(self._settings):
            raise CommunicationError(
                f"MORI has started in this process with {session.settings}, and cannot change to "
                f"{self._settings}. Set the environment before starting the job."
            )
        _opened.add(self)

    def _open(self) -> None:
        super()._open()
        state = "new" if _session.current is None else "running"
        tag = f"opening {state} MORI with {self._settings}"
        answers = self.exchange(json.dumps(_rank_info(self.device)).encode(), tag=tag)
        infos = [RankInfo(*json.loads(answer)) for answer in answers]
        self._topology = topology_of([i.node for i in infos], [i.host_name for i in infos])
        check_fit(self._settings, self._topology, dist.get_world_size())
        if self.world_size > 1 and _session.current is None:
            check_ranks(dict(zip(self.global_ranks, infos, strict=True)), self._topology)
            if self._topology.nodes > 1:
                self._check_between_nodes()
            _kernels.compile_kernels()

    def _check_between_nodes(self) -> None:
        if problem := next(_nics.problems(), None):
            raise CommunicationError(f"On {_machine.host_name()}: {problem}")
        mode, workspace = self._settings.mode, self._settings.workspace
        if self._settings.expandable_segments and (mode, workspace) == ("device", "auto"):
            warnings.warn(
                "Under expandable_segments:True MORI cannot write into torch's memory, so a "
                "compute kernel copies each large gather. Turn that off, or accept it with "
                f"{WORKSPACE}=plain.",
                stacklevel=2,
            )

    def _reserve(self, sizes_in_bytes: tuple[int, ...]) -> None:
        self._largest = max([self._largest, *sizes_in_bytes])

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        self._largest = max(self._largest, nbytes)
        allocation = super()._allocate(nbytes, header)
        note_allocation(allocation)
        return allocation

    def _register(self) -> None:
        """MORI registers its workspace as it starts, and needs no memory of ours registered."""
        if self.world_size > 1 and _session.current is None:
            try:
                _session.start(self, self._topology, self._settings, self._largest)
            except BaseException as error:
                self._fail(error)
                raise

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        if self.world_size == 1 or not op.even or not shard.numel():
            return super()._all_gather(output, shard, op)
        self._announce(op.header)
        if not self.registered:
            self._largest = max(self._largest, output.nbytes)
            self.register()
        buffers = _as_bytes(output), _as_bytes(shard)
        with self._gatherer() as gatherer:
            direct = None
            if gatherer.registers_output(shard.nbytes):
                exchange = functools.partial(self._exchange, header=op.header)
                direct = gatherer.direct_outputs.choose(buffers[0], exchange)
            event = gatherer.start(*buffers, direct)
        if gatherer.shard_capacity < min(shard.nbytes, _sizes.LARGEST_PIECE):
            self._warn_of_pieces(output.nbytes, gatherer.shard_capacity * self.world_size)
        return _MoriHandle(self, event, buffers, op.header)

    def _finish(self, event: Any, header: bytes) -> None:
        """Order the current stream after a gather and, in the safe setting, the host too."""
        self._check_usable()
        with self._gatherer() as gatherer:
            gatherer.finish(event)
            if self._waits_on_host:
                self._poll(event.query, header)
                event.synchronize()  # The very wait that MORI's example relies on; now instant.
        compat.cuda.current_stream(self.device).wait_event(event)

    @contextlib.contextmanager
    def _gatherer(self) -> Iterator[Gatherer]:
        """An error leaves MORI's flags out of step with its peers', for good."""
        session = _session.current
        assert session is not None
        try:
            if session.gatherer is None or not session.healthy:
                raise CommunicationError(_FAILED_EARLIER)
            yield session.gatherer
        except BaseException as error:
            session.healthy = False
            self._fail(error)
            raise

    def _warn_of_pieces(self, nbytes: int, capacity: int) -> None:
        if not self._warned:
            self._warned = True
            mebibytes = _sizes.ceil_div(nbytes, 1 << 20)
            warnings.warn(
                f"MORI's workspace holds {capacity} bytes and cannot grow, so a gather of {nbytes} "
                f"runs in pieces, with an extra copy. Set {LARGEST_GATHER}={mebibytes}M.",
                stacklevel=2,
            )


class _MoriHandle(Handle):
    __slots__ = ("_backend", "_buffers", "_event", "_header")

    def __init__(
        self, backend: MoriBackend, event: Any, buffers: tuple[torch.Tensor, ...], header: bytes
    ) -> None:
        self._backend, self._event, self._header = backend, event, header
        # MORI's stream uses these until the event. Freed sooner, they could be handed out again.
        self._buffers = buffers

    def wait(self) -> None:
        self._backend._finish(self._event, self._header)
        self._buffers = ()


def _rank_info(device: torch.device) -> RankInfo:
    return RankInfo(
        node=_machine.node_id(),
        host_name=_machine.host_name(),
        gpu=compat.gpu_number(device),
        visible_gpus=compat.cuda.device_count(),
        mori_version=_machine.mori_version(),
    )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
