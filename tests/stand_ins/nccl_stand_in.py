"""NCCL's or RCCL's allocator and registration, played on the simulated GPU, which moves the data.

    with nccl_stand_in.installed("NVIDIA") as nccl:
        fully_shard(model, backend="nccl")

Where the real library's behaviour is undefined, `undefined` gets an entry, and leaving the block
with one raises. Where the real process would abort, this one exits with `ABORTED`.
"""

import contextlib
import ctypes
import itertools
import os
import platform
import socket
import struct
import sys
import weakref
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from mfsdp_comm_nccl import _compat
from mfsdp_comm_nccl._symmetric import SymmetricBackend
from torch.distributed.distributed_c10d import _world
from vendor_rules import require

ABORTED = 134
HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
_KINDS = {
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "allreduce_": "all_reduce",
}
_UNSET = -(2**31)
_SYMMETRIC_MEMORY = "symmetric memory on NCCL"


def simulator():
    """Not imported, so that a machine with a real GPU can collect the tests that use this file."""
    return sys.modules["simulated_gpu"]


def _kernels_launched():
    return simulator().costs.launches["kernels"]


class MemPool:
    """Owns its segments, which outlive their tensors, as in PyTorch's caching allocator."""

    def __init__(self, allocator=None, use_on_oom=False, no_split=False):
        self.allocator, self.storages = allocator, []

    @property
    def segments(self):
        return [storage.segment for storage in self.storages]


class Segment:
    """Lives as long as its storage."""

    def __init__(self, storage, allocator, undefined):
        self.address, self.nbytes, self.allocator = storage.data_ptr(), storage.nbytes(), allocator
        self.known_to = set()  # The groups that torch believes it registered with.
        self.windows, self.ordinary = {}, set()  # What the library made of that.
        self._undefined = undefined

    # The defaults outlive this module's names when the interpreter exits.
    def __del__(self, live=_world.pg_map, write=os.write, leave=os._exit, status=ABORTED):
        if not self.known_to <= live.keys():
            write(2, b"Freeing memory deregistered it through a destroyed communicator.\n")
            leave(status)
        if self.known_to and self.allocator == "ncclMemAlloc":
            self._undefined.append("memory freed before it was deregistered")


class Communicator:
    """Stands for what a ProcessGroupNCCL has beyond its collectives."""

    def __init__(self, nccl, group):
        self._nccl, self.group = nccl, group
        self.options = SimpleNamespace(config=SimpleNamespace(cta_policy=_UNSET))
        self.started = False
        self._window_numbers = itertools.count()
        self._nodes = None
        if nccl.torch_release < (2, 16):
            self._is_initialized = lambda: self.started

    def _comm_ptr(self):
        return id(self)

    def supports_tensor_alloc(self, device):
        return self._nccl.multicast

    @property
    def mem_allocator(self):
        if not self._nccl.multicast and self._nccl.torch_release < (2, 16):
            raise RuntimeError("NCCL mem allocator is not supported in this NCCL version")
        return "ncclMemAlloc"

    def register_mem_pool(self, pool, symm=False):
        # As some releases of PyTorch do, in an order that ranks do not share.
        for segment in sorted(pool.segments, key=lambda segment: segment.address):
            require(segment.allocator == self.mem_allocator, "memory from NCCL's allocator")
            self.register(segment, symm)

    def deregister_mem_pool(self, pool):
        require(self.group in _world.pg_map, "a live communicator to deregister with")
        for segment in pool.segments:
            segment.known_to.remove(self.group)
            segment.windows.pop(self.group, None)
            segment.ordinary.discard(self.group)

    def register(self, segment, as_window):
        nccl = self._nccl
        if not self.started:
            raise dist.DistBackendError("NCCL communicator has not been initialized")
        require(self.group not in segment.known_to, "one registration for each segment")
        is_local = nccl.environment.get("NCCL_LOCAL_REGISTER") != "0"
        if as_window and self.makes_windows() and (is_local or nccl.version >= (2, 28)):
            window = segment.windows[self.group] = next(self._window_numbers)
            require(self.all_equal((window, segment.nbytes)), "equal windows in one order")
        elif is_local and (not as_window or nccl.version < (2, 29)):
            segment.ordinary.add(self.group)
        if nccl.registration_error is not None:
            raise dist.DistBackendError(nccl.registration_error)
        segment.known_to.add(self.group)
        nccl.calls["register"] += 1

    def makes_windows(self):
        return self.count_nodes() == 1 or self._nccl.nvlink_between_nodes

    def count_nodes(self):
        self._nodes = self._nodes or len(set(self._digests(socket.gethostname())))
        return self._nodes

    def uses_copy_engines(self):
        """As NCCL's init.cc reads the policy."""
        text, policy = self._nccl.environment.get("NCCL_CTA_POLICY", ""), None
        is_old = self._nccl.version < (2, 29)
        if text[:1].isdigit():
            policy = int(text) if is_old else {"1": 1, "2": 2}.get(text[0], 0)
        elif not is_old:
            bits = {"DEFAULT": 0, "EFFICIENCY": 1, "ZERO": 2}
            named = {bits[name] for name in text.upper().split("|") if name in bits}
            policy = sum(named) if named else None
        policy = self.options.config.cta_policy if policy is None else policy
        return policy in ((2,) if is_old else (2, 3)) and self.count_nodes() == 1

    def all_equal(self, value):
        return len(set(self._digests(value))) == 1

    def _digests(self, value):
        simulated = self.group._get_backend(torch.device("sim"))
        ours = torch.tensor([zlib.crc32(repr(value).encode())], device="cpu")
        everyone = simulated._wire.share("the stand-in", [ours], simulated.options._timeout)
        return [int(digest) for (digest,) in everyone]

    def observe(self, kind, whole, shard):
        """Decide, as NCCL does on each rank alone, which kernel to run."""
        in_place = shard.data_ptr() == whole.data_ptr() + self.group.rank() * shard.nbytes
        tensors = [whole] if in_place or kind == "all_reduce" else [whole, shard]
        pairs = [(self._nccl.segment_of(tensor), tensor.data_ptr()) for tensor in tensors]
        route, places = "unregistered", None
        if all(segment and self.group in segment.windows for segment, _ in pairs):
            route = "symmetric"
            places = [(segment.windows[self.group], at - segment.address) for segment, at in pairs]
        elif all(segment and self.group in segment.ordinary for segment, _ in pairs):
            route = "ordinary"  # NCCL compares the offsets itself.
        if not self.all_equal((route, places)):
            self._nccl.undefined.append(f"{kind} at offsets that differ between ranks")
        self._nccl.calls[f"{route} {kind}"] += 1
        if (route, kind) == ("symmetric", "all_gather") and self.uses_copy_engines():
            self._nccl.gathers_on_copy_engines += 1


class SymmetricMemory:
    """Stands for torch.distributed._symmetric_memory."""

    def __init__(self, nccl):
        self._nccl = nccl
        self.backend, self.in_use = "CUDA", False

    def get_backend(self, device):
        return self.backend

    def set_backend(self, name):
        if self.in_use:
            raise RuntimeError("Backend can not be changed after use.")
        self.backend = name

    def get_mempool_allocator(self, device):
        self.in_use = True
        return f"symmetric memory on {self.backend}"

    def rendezvous(self, tensor, group):
        segment = self._nccl.segment_of(tensor)
        require(segment.allocator == _SYMMETRIC_MEMORY, "PyTorch's NCCL allocator")
        require(tensor.data_ptr() == segment.address, "a whole allocation")
        if self._nccl.torch_release in ((2, 13), (2, 14)):
            raise RuntimeError(f"NCCL host communicator for group {group} not found.")
        (communicator,) = (c for g, c in self._nccl.communicators.items() if g.group_name == group)
        self._nccl.leave_stale_error()  # It allocates a signal pad.
        communicator.register(segment, as_window=True)


class Nccl:
    """The library's state in one process, a log of what was asked of it, and `torch.cuda`."""

    MemPool = MemPool

    def __init__(self, vendor, version, torch_release, multicast, nvlink_between_nodes):
        self.vendor, self.version, self.torch_release = vendor, version, torch_release
        self.multicast, self.nvlink_between_nodes = multicast, nvlink_between_nodes
        self.environment = None  # As read when the first communicator started.
        self.registration_error = None
        self.free_bytes, self.cached_bytes = 80 << 30, 0
        self.calls = Counter()
        self.gathers_on_copy_engines = 0
        self.undefined = []
        self.segments = weakref.WeakSet()
        self.communicators = {}
        self.symmetric_memory = SymmetricMemory(self)
        self._kernels_at_stale_error = None

    def __getattr__(self, name):
        return getattr(torch.sim, name)

    def can_device_access_peer(self, device, peer_device):
        return True

    def mem_get_info(self, device=None):
        return self.free_bytes, 80 << 30

    def empty_cache(self):
        self.free_bytes, self.cached_bytes = self.free_bytes + self.cached_bytes, 0

    def use_mem_pool(self, pool, device=None):
        require(not any(each.known_to for each in pool.segments), "collective growth")

        def allocate(nbytes, *, device):
            if self.vendor == "AMD":
                linux = tuple(map(int, platform.release().split(".")[:2]))
                require(linux >= (6, 8), "Linux 6.8, or its cuMem allocation hangs")
            if nbytes > self.free_bytes:  # Torch does not learn that its cache would help.
                raise RuntimeError("ncclMemAlloc failed")
            storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
            storage.segment = Segment(storage, pool.allocator, self.undefined)
            pool.storages.append(storage)
            self.segments.add(storage.segment)
            self.leave_stale_error()
            return storage

        return mock.patch.object(torch, "UntypedStorage", allocate)

    def leave_stale_error(self):
        if self.vendor == "AMD" and self._kernels_at_stale_error is None:
            self._kernels_at_stale_error = _kernels_launched()

    def check_stale_error(self):
        is_unread = self._kernels_at_stale_error in (None, _kernels_launched())
        require(is_unread, "hipGetLastError between ncclMemAlloc and the next kernel")

    def linked_libraries(self):
        functions = {"hipGetLastError": self._hip_get_last_error} if self.vendor == "AMD" else {}
        if self.version >= (2, 29):
            functions["ncclCommQueryProperties"] = self._query_properties
        return SimpleNamespace(**functions)

    def _hip_get_last_error(self):
        self.check_stale_error()
        error, self._kernels_at_stale_error = self._kernels_at_stale_error is not None, None
        return int(error)

    def _query_properties(self, handle, properties):
        """At the offsets of NCCL 2.32's `ncclCommProperties_t`, whose size is 144."""
        (communicator,) = (c for c in self.communicators.values() if id(c) == handle.value)
        size, magic, version = struct.unpack("NII", ctypes.string_at(properties, 16))
        code = int("{}{:02}{:02}".format(*self.version))
        require((magic, version) == (0xCAFEBEEF, code), "its magic number and a version it knows")
        require(size >= 144, "room for all the properties")
        address = ctypes.addressof(properties.contents)
        ctypes.memset(address + 16, 1, 128)
        ctypes.memset(address + 32, communicator.makes_windows(), 1)
        return 0

    def communicator(self, group):
        if group not in self.communicators:
            self.communicators[group] = Communicator(self, group)
        return self.communicators[group]

    def start(self, group):
        self.communicator(group).started = True
        self.environment = self.environment or dict(os.environ)

    def segment_of(self, tensor):
        address = tensor.data_ptr()
        return next((s for s in self.segments if 0 <= address - s.address < s.nbytes), None)


def _watching(nccl):
    issue = simulator().collectives.Communicator.collective

    def collective(simulated, name, operation, is_async):
        device = torch.device("sim")
        groups = (each for each in _world.pg_map if device in each._device_types)
        group = next(each for each in groups if each._get_backend(device) is simulated)
        nccl.start(group)
        nccl.check_stale_error()
        if kind := _KINDS.get(name):
            buffers = [operation.outputs[0], operation.inputs[0]]
            whole, shard = reversed(buffers) if kind == "reduce_scatter" else buffers
            nccl.communicator(group).observe(kind, whole, shard)
        return issue(simulated, name, operation, is_async)

    return collective


@contextlib.contextmanager
def installed(
    vendor="NVIDIA",
    version=(2, 28, 9),
    *,
    torch_release=None,
    multicast=True,
    node="node0",
    nvlink_between_nodes=False,
    linux="6.8.0-45-generic",
    **environment,
):
    """Acts as a fresh process on `node`, with one of `vendor`'s GPUs."""
    torch_release = torch_release or ((2, 12) if vendor == "AMD" else (2, 13))
    nccl = Nccl(vendor, version, torch_release, multicast, nvlink_between_nodes)
    opened = weakref.WeakSet()
    open_backend = SymmetricBackend._open

    def open_and_note(backend):
        opened.add(backend)
        open_backend(backend)

    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple(_compat, **_gpu_build(nccl)),
        mock.patch.object(simulator().collectives.Communicator, "collective", _watching(nccl)),
        mock.patch.object(SymmetricBackend, "_open", open_and_note),
        mock.patch.object(socket, "gethostname", lambda: node),
        mock.patch.object(platform, "release", lambda: linux),
    ):
        if torch_release >= (2, 16) and dist.is_initialized():  # It connects as a group is made.
            nccl.start(dist.group.WORLD)
        try:
            yield nccl
        finally:
            for backend in opened:  # Shared backends would outlive the stand-in.
                backend.close()
    nccl.check_stale_error()
    require(not nccl.undefined, f"defined behaviour, not {nccl.undefined}")


def for_backend(name, **options):
    """The hardware for `nccl`, or for `rccl_sdma` with the variable that only a user can set."""
    if name == "nccl":
        return installed("NVIDIA", **options)
    return installed("AMD", **{HOOK: "true", **options})


def subprocess_environment(folder, name, **options):
    """Gives each Python that starts in it `for_backend(name, **options)` for all its life."""
    source = f"import nccl_stand_in\nnccl_stand_in.stay({name!r}, {options!r})\n"
    (folder / "sitecustomize.py").write_text(source)
    path = [str(folder), str(Path(__file__).parent), *filter(None, sys.path)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def stay(name, options):
    context = for_backend(name, **options)
    context.__enter__()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # Or the exit would leave the block.


def _gpu_build(nccl):
    carrier_of = _compat.nccl_of
    return {
        "cuda": nccl,
        "DEVICE_TYPE": "sim",
        "_TRANSPORTS": ("simcl",),
        "gpu_vendor": lambda: nccl.vendor,
        "torch_release": lambda: nccl.torch_release,
        "nccl_version": lambda: nccl.version,
        "nccl_of": lambda group: carrier_of(group) and nccl.communicator(group),
        "linked_libraries": nccl.linked_libraries,
        "symmetric_memory": lambda: nccl.symmetric_memory,
    }
