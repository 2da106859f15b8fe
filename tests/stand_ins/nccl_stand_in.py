"""NCCL or RCCL with symmetric memory, played on CPU ranks. Gloo moves the data.

    with nccl_stand_in.installed("NVIDIA") as nccl:
        fully_shard(model, backend="nccl")

Where the real library's behaviour is undefined, `undefined` gets an entry, and leaving the block
with one raises.
"""

import contextlib
import functools
import itertools
import os
import weakref
import zlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from mfsdp_comm import _collectives
from mfsdp_comm_nccl import _torch_compat
from mfsdp_comm_nccl._symmetric import SymmetricBackend
from stream_stand_in import Gpu, require

_KINDS = ("all_gather", "reduce_scatter", "all_reduce")


class MemPool:
    """Owns its segments, which outlive their tensors, as in PyTorch's caching allocator."""

    def __init__(self, allocator=None, use_on_oom=False, no_split=False):
        self.allocator, self.segments = allocator, []


class Segment:
    def __init__(self, nbytes, allocator):
        self.memory = bytearray(b"\xff") * (nbytes + 512)
        base = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        self._skip = -base % 512
        self.address, self.nbytes, self.allocator = base + self._skip, nbytes, allocator
        self.group = self.window = None

    def tensor(self):
        return torch.frombuffer(
            self.memory, dtype=torch.uint8, count=self.nbytes, offset=self._skip
        )


class Communicator:
    """Stands for a ProcessGroupNCCL."""

    mem_allocator = "ncclMemAlloc"

    def __init__(self, nccl, group):
        self._nccl, self.group = nccl, group
        self.options = SimpleNamespace(config=SimpleNamespace(cta_policy=-(2**31)))
        self.started = False
        self.windows = itertools.count()

    def register_mem_pool(self, pool, symm=False):
        require(symm, "symm=True for symmetric kernels")
        # As some releases of PyTorch do, in an order that ranks do not share.
        for segment in sorted(pool.segments, key=lambda segment: segment.address):
            require(segment.allocator == self.mem_allocator, "memory from NCCL's allocator")
            self.add_window(segment)
        self._nccl.registered_pools.append(weakref.ref(pool))

    def deregister_mem_pool(self, pool):
        self._nccl.registered_pools.remove(weakref.ref(pool))
        for segment in pool.segments:
            segment.group = segment.window = None

    def add_window(self, segment):
        if not self.started:
            raise dist.DistBackendError("NCCL communicator has not been initialized")
        require(segment.window is None, "one registration for each segment")
        segment.group, segment.window = self.group, next(self.windows)
        require(self.all_equal((segment.window, segment.nbytes)), "equal windows in one order")
        if self._nccl.registration_error is not None:
            raise dist.DistBackendError(self._nccl.registration_error)
        self._nccl.calls["register"] += 1

    @torch.inference_mode(False)  # Gloo's own thread writes the digests.
    def all_equal(self, value):
        digest = torch.tensor([zlib.crc32(repr(value).encode())])
        digests = [torch.empty_like(digest) for _ in range(self.group.size())]
        self.group.allgather([digests], [digest]).wait()
        return all(each == digest for each in digests)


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
        require(segment.allocator == "symmetric memory on NCCL", "PyTorch's NCCL allocator")
        require(tensor.data_ptr() == segment.address, "a whole allocation")
        (communicator,) = (c for g, c in self._nccl.communicators.items() if g.group_name == group)
        communicator.add_window(segment)


class Nccl(Gpu):
    """The library's state in one process, and a log of what was asked of it."""

    MemPool = MemPool

    def __init__(self, version):
        super().__init__()
        self.version = version
        self.environment = None  # As read when the first communicator started.
        self.registration_error = None
        self.calls = Counter()
        self.undefined = []
        self.segments = weakref.WeakSet()
        self.registered_pools = []
        self.communicators = {}
        self.symmetric_memory = SymmetricMemory(self)

    def use_mem_pool(self, pool, device=None):
        require(not any(each.window is not None for each in pool.segments), "collective growth")

        def allocate(numel, *, dtype, device):
            if numel * dtype.itemsize > self.free_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory")
            segment = Segment(numel * dtype.itemsize, pool.allocator)
            pool.segments.append(segment)
            self.segments.add(segment)
            return segment.tensor().view(dtype)

        return mock.patch.object(torch, "empty", allocate)

    def communicator(self, group):
        return self.communicators.setdefault(group, Communicator(self, group))

    def start(self, group):
        self.communicator(group).started = True
        self.environment = self.environment or dict(os.environ)

    def segment_of(self, tensor):
        address = tensor.data_ptr()
        return next((s for s in self.segments if 0 <= address - s.address < s.nbytes), None)

    def observe(self, kind, group, *tensors):
        """Decide, as NCCL does on each rank alone, whether to run the symmetric kernel."""
        places = []
        for tensor in tensors:
            segment = self.segment_of(tensor)
            if segment is not None and segment.group is group:
                places.append((segment.window, tensor.data_ptr() - segment.address))
        symmetric = len(places) == len(tensors)
        if symmetric and tensors[-1].data_ptr() == _own_slice(group, *tensors):
            places = places[:1]
        if not self.communicator(group).all_equal(tuple(places) if symmetric else None):
            self.undefined.append(f"{kind} at offsets that differ between ranks")
        self.calls[f"{'symmetric' if symmetric else 'ordinary'} {kind}"] += 1


def _own_slice(group, whole, shard=None):
    return whole.data_ptr() + (0 if shard is None else group.rank() * shard.nbytes)


def _observed(nccl, kind, collective):
    def run(group, *arguments):
        if group in nccl.communicators and (kind == "all_reduce" or arguments[2].even):
            tensors = arguments[1::-1] if kind == "reduce_scatter" else arguments[:2]
            nccl.observe(kind, group, *tensors)
        return collective(group, *arguments)

    return run


@contextlib.contextmanager
def installed(vendor="NVIDIA", version=(2, 28, 9), **environment):
    """Acts as a fresh process with one of `vendor`'s GPUs."""
    nccl, opened = Nccl(version), []
    all_reduce, open_backend = dist.all_reduce, SymmetricBackend._open

    @functools.wraps(all_reduce)
    def start_and_all_reduce(tensor, *arguments, group=None, **options):
        nccl.start(group or dist.group.WORLD)
        return all_reduce(tensor, *arguments, group=group, **options)

    def open_and_note(backend):
        opened.append(backend)
        open_backend(backend)

    collectives = {kind: _observed(nccl, kind, getattr(_collectives, kind)) for kind in _KINDS}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple(_torch_compat, **_gpu_build(nccl, vendor)),
        mock.patch.multiple(_collectives, **collectives),
        mock.patch.object(dist, "all_reduce", start_and_all_reduce),
        # Ranks compare operations late, as they do on NCCL.
        mock.patch.multiple(SymmetricBackend, compare_before_issue=False, _open=open_and_note),
    ):
        try:
            yield nccl
        finally:
            for backend in opened:  # Shared backends would outlive the stand-in.
                backend.close()
    require(not nccl.undefined, f"defined behaviour, not {nccl.undefined}")
    require(all(pool() for pool in nccl.registered_pools), "deregistration before memory is freed")


def _gpu_build(nccl, vendor):
    return {
        "cuda": nccl,
        "DEVICE_TYPE": "cpu",
        "gpu_vendor": lambda: vendor,
        "torch_release": lambda: (2, 13),
        "nccl_version": lambda: nccl.version,
        "nccl_of": nccl.communicator,
        "nccl_has_started": lambda: nccl.environment is not None,
        "symmetric_memory": lambda: nccl.symmetric_memory,
    }
