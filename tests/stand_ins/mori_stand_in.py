"""MORI on AMD nodes, played by local ranks: real data moves, and MORI's rules are enforced.

On every rank, before opening the backend:

    with mori_stand_in.installed(ranks_per_node=2) as mori:
        fully_shard(model, backend="mori")

Its gathers are kernels on the simulated GPU, which catches a missing wait. Without that GPU they
run at once on CPU tensors, for tests of what does not depend on streams.
"""

import contextlib
import inspect
import os
import re
import sys
import tempfile
import types
from collections import Counter
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from mfsdp_comm_mori import (
    MoriBackend,
    _backend,
    _compat,
    _interface,
    _machine,
    _nic_library,
    _nics,
    _session,
)
from mori_node_stand_in import Node
from vendor_rules import require

MIB = 1 << 20
POISON = 0xFF
MORI_SHMEM_INIT_WITH_UNIQUEID = 1
PACKET_BYTES = 1 << 30
BARRIER_SLOTS = 128

_mori = None
_simulator = sys.modules.get("simulated_gpu")


class Gpu:
    """`torch.cuda`, with as much free memory as a test says."""

    def __init__(self):
        self.free_bytes = 192 << 30
        self.allocator_settings = {"expandable_segments": False}
        snapshot = {"allocator_settings": self.allocator_settings}
        self.memory = types.SimpleNamespace(_snapshot=lambda: snapshot)
        self._module = torch.sim if _simulator else torch.cpu

    def __getattr__(self, name):
        return getattr(self._module, name)

    def mem_get_info(self, device=None):
        return self.free_bytes, 192 << 30


class NoGpu(Gpu):
    """Everything has finished by the time it returns."""

    def __init__(self):
        super().__init__()
        self._stream = mock.NonCallableMock(["wait_stream", "wait_event", "synchronize"])
        self.Stream = self.current_stream = lambda *_, **__: self._stream
        self.stream = self.device = lambda _: contextlib.nullcontext()
        self.Event, self.empty_cache, self.device_count = torch.cpu.Event, lambda: None, lambda: 8
        self._number = 0

    def set_device(self, number):
        self._number = number

    def current_device(self):
        return self._number


class Mori:
    """The library's state in one process, and a log of what was asked of it."""

    def __init__(self, folder):
        self.gpu = Gpu() if _simulator else NoGpu()
        self.machine = Node(folder)
        self.init_status = 0
        self.hangs = False
        self.place = None  # (rank, ranks) once started
        self.heap = self.heap_used = 0
        self.workspaces = []
        self.calls = Counter()
        self.fenced = False
        self._folder, self._peers = folder, None

    @property
    def node(self):
        return int(self.machine.boot_id.read_text())

    @node.setter
    def node(self, number):
        self.machine.boot_id.write_text(f"{number}\n")

    def shmem_get_unique_id(self):
        return str(self._folder / f"bootstrap-{os.getpid()}").encode().ljust(128, b"\0")

    def shmem_init_attr(self, flags, rank, nranks, unique_id):
        self.calls["init"] += 1
        self.machine.compile_genco("shmem_kernels")
        if self.place is not None:
            return 0
        require(flags == MORI_SHMEM_INIT_WITH_UNIQUEID, "the flag for a unique id")
        require(len(unique_id) == 128, "an id of 128 bytes")
        require(nranks <= BARRIER_SLOTS, "a slot in its barrier for each rank")
        self.heap = parse_size(os.environ.get("MORI_SHMEM_HEAP_SIZE", "4G"))
        require(self.heap <= self.gpu.free_bytes, "a heap that fits, or the process exits")
        self.interface = os.environ.get("MORI_SOCKET_IFNAME", self.machine.interfaces[0])
        require(self.interface in self.machine.interfaces, "an interface's exact name")
        store = dist.FileStore(unique_id.rstrip(b"\0").decode(), -1)
        self._peers = dist.ProcessGroupGloo(store, rank, nranks, timedelta(seconds=30))
        heaps = self.gather(torch.tensor([self.heap]))
        require(len(heaps.view(torch.int64).unique()) == 1, "equal heaps on all ranks")
        self._take_seat(rank)
        if self.init_status == 0:
            self.place = (rank, nranks)
        return self.init_status

    def _take_seat(self, rank):
        node = int(os.environ.get("MORI_NODE_ID") or self.node)
        here = (self.gather(torch.tensor([node])).view(torch.int64) == node).tolist()
        self.ranks_here = sum(here)
        require(self.gpu.current_device() == sum(here[:rank]), "GPU n for a node's nth rank")
        require(self.gpu.device_count() >= self.ranks_here, "to see its peers' GPUs")
        if not all(here):
            self.machine.require_rdma()

    def shmem_mype(self):
        require(self.place is not None, "a successful init before shmem_mype")
        return self.place[0]

    def shmem_npes(self):
        require(self.place is not None, "a successful init before shmem_npes")
        return self.place[1]

    def shmem_barrier_on_stream(self, stream=None):
        require(stream == self.gpu.current_stream(), "the caller's stream, not the null stream")
        self.fenced = True

    def malloc(self, *sizes):
        self.heap_used += sum(sizes)
        require(self.heap_used <= self.heap, "workspaces that fit the heap")

    def gather(self, tensor):
        with torch.inference_mode(False):
            ours = tensor.view(torch.uint8).clone()
            parts = [torch.empty_like(ours) for _ in range(self._peers.size())]
            self._peers.allgather([parts], [ours]).wait()
            return torch.cat(parts)


def parse_size(text):
    """As MORI does: what follows the digits is ignored, unless it is a unit that MORI knows."""
    unit = re.search(r"([KMG]iB|[kmg]ib|[KMG][Bb]|[kmg]b|[KMGkmg])$", text)
    return int(re.match(r"\d+", text)[0]) << (10 * " kmg".index(unit[0][0].lower()) if unit else 0)


def _launch(reads, writes, run):
    """`run` gets the memory of `reads`, then of `writes`, as the CPU sees it."""
    with torch.inference_mode():
        if _simulator is None:
            return run(*reads, *writes)
        on_host = [_simulator.on_host(each) for each in (*reads, *writes)]
        _simulator.kernel("MORI's all-gather", reads, writes, lambda: run(*on_host))
        if _mori.hangs:
            _simulator.hang()


class _Workspace:
    def _set_up(self, my_pe, npes, *, sdma=True):
        require(_mori.place == (my_pe, npes), "the rank and size that MORI started with")
        if sdma and os.environ.get("MORI_ENABLE_SDMA") != "1":
            raise RuntimeError("requires MORI_ENABLE_SDMA=1")
        _mori.machine.compile_genco("ccl_kernels", source_dir="src/collective/kernels")
        self.npes, self._stream = npes, None
        _mori.workspaces.append(self)

    def _read(self, shard, output, count, stream):
        """Checks a call, and returns the step that delivers its result."""
        nbytes = count * shard.element_size()
        require(stream == _mori.gpu.current_stream(), "the caller's stream, not the null stream")
        require(self._stream in (None, stream), "one stream, since there is one workspace")
        require(shard.dtype is output.dtype is torch.int32, "a dtype that adding 0 leaves alone")
        require(nbytes % 16 == shard.data_ptr() % 16 == output.data_ptr() % 16 == 0, "alignment")
        require(shard.numel() == count and output.numel() >= count * self.npes, "the input first")
        self._stream = stream
        _mori.calls["gather"] += 1
        target = output.view(torch.uint8)[: nbytes * self.npes]
        arrived = []

        def send(shard, target):
            arrived.append(_mori.gather(shard).view(self.npes, nbytes))
            target.fill_(POISON)

        def deliver(shard, target):
            length = (nbytes - 1) % PACKET_BYTES + 1  # What fits the packet's length field.
            target.view(self.npes, nbytes)[:, :length] = arrived[0][:, :length]

        _launch([shard], [target], send)
        return lambda: _launch([shard], [target], deliver)

    def _require_fence(self):
        require(_mori.fenced, "a barrier between calls, or peers overwrite an unread workspace")
        _mori.fenced = False


class AllgatherSdma(_Workspace):
    def __init__(
        self,
        my_pe,
        npes,
        input_buffer_size=None,
        output_buffer_size=None,
        transit_buffer_size=None,
        copy_output_to_user=True,
    ):
        self._set_up(my_pe, npes)
        require(copy_output_to_user, "a copy to the user's output")
        self.sizes = (input_buffer_size, output_buffer_size)
        _mori.malloc(*self.sizes)

    def __call__(self, input_data, output_data, count, stream=None, capturing=False):
        nbytes = count * input_data.element_size()
        require(nbytes <= self.sizes[0] and nbytes * self.npes <= self.sizes[1], "capacity")
        self._require_fence()
        self._read(input_data, output_data, count, stream)()
        if not capturing:
            stream.synchronize()
        return True


class OutputCache:
    """The outputs that MORI has registered: four exact (address, size) pairs, oldest first."""

    def __init__(self):
        self.pairs = []

    def misses(self, address, size):
        if hit := (address, size) in self.pairs:
            self.pairs.remove((address, size))
        else:
            apart = [(a, s) for a, s in self.pairs if a + s <= address or address + size <= a]
            self.pairs = apart[-3:]
        self.pairs.append((address, size))
        return not hit


class HierAllGather(_Workspace):
    def __init__(
        self,
        my_pe,
        npes,
        input_buffer_size=None,
        output_buffer_size=None,
        transit_buffer_size=None,
        copy_output_to_user=True,
        *,
        ranks_per_node=None,
        inter_num_qp=None,
        inter_num_blocks=None,
        fuse_barrier=None,
        slice_inter=None,
        slice_fused=None,
        slice_min_bytes=None,
        slice_fuse_ib=None,
        slice_pipe_chunks=None,
        slice_direct=None,
    ):
        self._set_up(my_pe, npes)
        require(ranks_per_node == _mori.ranks_here, "the group's true ranks per node")
        require(ranks_per_node < npes, "several nodes: on one, this class blocks the host")
        self.sizes = (input_buffer_size, output_buffer_size)
        self._nodes = npes // ranks_per_node
        self._transit = max(ranks_per_node * input_buffer_size, output_buffer_size)
        self._direct = slice_direct is not False
        self._slice_min = 8 * MIB if slice_min_bytes is None else slice_min_bytes
        self._cache, self._registrations = OutputCache(), {}
        _mori.malloc(self._transit, output_buffer_size)

    def __call__(self, input_data, output_data, count, stream=None):
        require(os.environ.get("MORI_HIER_CUDA_GRAPH") == "0", "graph replay off")
        nbytes = count * input_data.element_size()
        require(nbytes * self._nodes <= self.sizes[1], "capacity of the ring")
        if self._direct and nbytes >= self._slice_min:
            paged = "expandable_segments:True" in os.environ.get("PYTORCH_ALLOC_CONF", "")
            paged |= _mori.gpu.allocator_settings["expandable_segments"]
            require(not paged, "an output with an IPC handle, or the process exits")
            missed = self._cache.misses(output_data.data_ptr(), output_data.nbytes)
            verdicts = _mori.gather(torch.tensor([missed]))
            require(len(verdicts.unique()) == 1, "all ranks to hit or miss the cache together")
            if missed:
                self._registrations[output_data.data_ptr()] = _mori.calls["register"]
            number = self._registrations[output_data.data_ptr()]
            chosen = _mori.gather(torch.tensor([number % 256], dtype=torch.uint8))
            require(len(chosen.unique()) == 1, "outputs that the ranks registered together")
            _mori.calls["register"] += missed
            _mori.calls["direct gather"] += 1
        else:
            require(nbytes * self.npes <= self._transit, "capacity of the transit buffer")
            _mori.calls["copy by a compute kernel"] += nbytes >= self._slice_min
        self._read(input_data, output_data, count, stream)()
        return True


class HostProxyHierAllGather(_Workspace):
    def __init__(
        self,
        my_pe,
        npes,
        ranks_per_node,
        output_buffer_size,
        device=None,
        qp_per_transfer=None,
        num_worker_threads=None,
        chunk_bytes=None,
        timeout_ms=None,
    ):
        sdma = os.environ.get("MORI_HOSTPROXY_SDMA_INTRA", "0") != "0"
        self._set_up(my_pe, npes, sdma=sdma)
        require((my_pe, npes) == (dist.get_rank(), dist.get_world_size()), "the whole job")
        self._nodes = npes // ranks_per_node
        require(self._nodes <= 2, "at most two nodes")
        self.sizes, self._posted = (None, output_buffer_size), None
        if sdma:
            _mori.malloc(output_buffer_size, output_buffer_size // 2 * (self._nodes - 1))

    def call_async(self, inp, out, numel, stream=None):
        require(self._posted is None, "one operation in flight")
        require(out.numel() == numel * self.npes, "an output of exactly the gathered size")
        require(out.nbytes <= self.sizes[1], "capacity")
        self._require_fence()
        deliver = self._read(inp, out, numel, stream)
        if self._nodes == 1:
            deliver()
        else:
            self._posted = {"deliver": deliver}
        return self._posted

    def _complete(self, h):
        require(h is self._posted is not None, "the handle of the operation in flight")
        with _mori.gpu.stream(self._stream):
            h["deliver"]()
        self._posted = None
        return True


CCL = (AllgatherSdma, HierAllGather, HostProxyHierAllGather)
SHMEM = tuple(name for name, _ in inspect.getmembers(Mori) if name.startswith("shmem_"))


@contextlib.contextmanager
def installed(ranks_per_node=None, **environment):
    """Acts as a fresh process with MORI. By default on one node.

    Global ranks fill nodes in turn, and on each take the GPUs from 0 on.
    """
    global _mori
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mori-")))
        mori = _mori = Mori(folder)
        rank = dist.get_rank() if dist.is_initialized() else 0
        mori.node, gpu = divmod(rank, ranks_per_node or 8)
        stack.callback(mori.gpu.set_device, mori.gpu.current_device())
        mori.gpu.set_device(gpu)
        stack.enter_context(mock.patch.dict(os.environ, ROCM_PATH=str(folder), **environment))
        for name, module in _modules(mori).items():
            sys.modules[name] = module
            stack.callback(sys.modules.pop, name, None)
        for target, replacements in _replacements(mori):
            stack.enter_context(mock.patch.multiple(target, **replacements))
        stack.callback(_close_backends)
        yield mori


def _modules(mori):
    names = ("mori", "mori.shmem", "mori.ccl", "mori._rocm_build_info")
    package, shmem, ccl, build = map(types.ModuleType, names)
    shmem.MORI_SHMEM_INIT_WITH_UNIQUEID = MORI_SHMEM_INIT_WITH_UNIQUEID
    vars(shmem).update({name: getattr(mori, name) for name in SHMEM})
    vars(ccl).update({each.__name__: each for each in CCL})
    build.ROCM_BUILD_VERSION = "7.14.60850"
    return {module.__name__: module for module in (package, shmem, ccl, build, mori.machine.jit)}


def _replacements(mori):
    node = mori.machine
    gpu = {"cuda": mori.gpu, "has_amd_gpu": lambda: True, "rocm_version": lambda: "7.2.0"}
    software = {
        "host_name": lambda: node.host_name or f"node{mori.node}",
        "mori_version": lambda: node.mori_version,
    }
    if _simulator:
        device = [(_compat, {"DEVICE_TYPE": "sim", "_TRANSPORT": "sim:simcl"})]
    else:
        cpu = {"DEVICE_TYPE": "cpu", "gpu_number": lambda device: mori.gpu.current_device()}
        cpu["_TRANSPORT"] = "cpu:gloo"
        device = [(_compat, cpu), (MoriBackend, {"compare_before_issue": False})]
    return [
        *device,
        (_compat, gpu),
        (_machine, {**software, "_BOOT_ID": node.boot_id}),
        (_interface, {"_usable_interfaces": lambda: node.interfaces}),
        (_nics, {"_NICS": node.sysfs}),
        (_nic_library, {"_open": node.open_library, "_contents": lambda _: node.ionic_build}),
        (_session, {"current": None}),
    ]


def _close_backends():
    """Shared backends would outlive the stand-in."""
    for backend in list(_backend._opened):
        backend.close()
