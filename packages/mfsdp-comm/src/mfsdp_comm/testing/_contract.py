"""What every backend must do. Expected values are computed locally, never communicated."""

import time
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from mfsdp_comm._alignment import ALIGNMENT
from mfsdp_comm._backend import Backend
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._selection import open_backend
from mfsdp_comm.testing._cases import Case, new_buffer, raises, require, require_equal, values_of

_HEAP_BYTES = 64 << 20  # More than any one check allocates.

_checks: dict[str, Callable[[Backend], None]] = {}


def check_contract(
    backend: str | type[Backend],
    check: str | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Run one of `CONTRACT_CHECKS`, or all, each on a newly opened `backend`. Collective."""
    if check is not None and check not in _checks:
        raise ValueError(f"Unknown check {check!r}. The checks are {', '.join(_checks)}.")
    for name in _checks if check is None else [check]:
        with open_backend(backend, group, device=device) as opened:
            opened.reserve([_HEAP_BYTES])
            _checks[name](opened)


def _check(function: Callable[[Backend], None]) -> Callable[[Backend], None]:
    _checks[function.__name__.lstrip("_")] = function
    return function


_KINDS = ("all_gather", "reduce_scatter", "all_reduce")


def _run_everywhere(backend: Backend, counts: Sequence[int]) -> None:
    for kind in _KINDS:
        for own in (True, False):
            for in_place in (True, False):
                Case(backend, kind, counts, own=own, in_place=in_place).start().finish()


@_check
def _equal_counts(backend: Backend) -> None:
    for count in (0, 1, 48):
        _run_everywhere(backend, [count] * backend.world_size)


@_check
def _unequal_counts(backend: Backend) -> None:
    ranks = range(backend.world_size)
    _run_everywhere(backend, [5 * rank for rank in ranks])
    _run_everywhere(backend, [3 if rank == 0 else 0 for rank in ranks])


@_check
def _large_buffers(backend: Backend) -> None:
    counts = [550_003 + 7 * rank for rank in range(backend.world_size)]
    for kind in _KINDS:
        for own in (True, False):
            Case(backend, kind, counts, own=own).start().finish()


@_check
def _dtypes(backend: Backend) -> None:
    counts = [7] * backend.world_size
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        Case(backend, "all_gather", counts, dtype).start().finish()
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.complex64):
        Case(backend, "reduce_scatter", counts, dtype).start().finish()
        Case(backend, "all_reduce", counts, dtype).start().finish()


@_check
def _shapes_and_parameters(backend: Backend) -> None:
    size, device = backend.world_size, backend.device
    scalar = torch.nn.Parameter(torch.tensor(backend.rank + 1.0, device=device))
    backend.all_reduce(scalar).wait()
    require_equal(scalar.detach(), torch.tensor(size * (size + 1) / 2))
    stacked = torch.empty(size, 2, 3, device=device)
    backend.all_gather(stacked, torch.full((2, 3), float(backend.rank), device=device)).wait()
    require_equal(stacked, torch.arange(float(size)).view(-1, 1, 1).expand(size, 2, 3))


@_check
def _ranks_may_use_different_memory(backend: Backend) -> None:
    numel = 4 * backend.world_size
    pool = backend.allocate(numel * (backend.world_size + 1), torch.float32)
    shifted = pool[numel * backend.rank :][:numel]
    for tensor in (shifted, pool[:numel] if backend.rank else shifted.clone()):
        backend.all_reduce(tensor.fill_(2)).wait()
        require_equal(tensor, torch.full((numel,), 2.0 * backend.world_size))


@_check
def _a_rank_may_form_its_own_sum(backend: Backend) -> None:
    ranks = range(backend.world_size)
    if not backend.maps_peers:
        with raises(TypeError, "maps_peers"):
            backend.reduce_scatter_with(print, new_buffer(backend, len(ranks), torch.float32, True))
        return
    for counts in ([5 * rank for rank in ranks], [300_007] * len(ranks)):
        for own in (True, False):
            for summing in (ranks, ranks[:1], ranks[1:]):
                case = Case(backend, "reduce_scatter", counts, own=own)
                if backend.rank in summing:
                    _receive_addends(backend, case.whole, counts)
                else:
                    case.start().finish()


def _receive_addends(backend: Backend, whole: torch.Tensor, counts: list[int]) -> None:
    rank, size = backend.rank, backend.world_size
    inputs = [values_of((rank + step) % size, len(whole), whole.dtype) for step in range(size)]
    calls: list[list[torch.Tensor]] = []
    backend.reduce_scatter_with(
        lambda addends: calls.append([each.clone() for each in addends]),
        whole.copy_(inputs[0]),
        counts=counts,
    ).wait()
    require(list(map(len, calls)) == [size - 1], "`add_up` runs once, with an addend per peer")
    for addend, peer_input in zip(calls[0], inputs[1:], strict=True):
        require_equal(addend, peer_input.split(counts)[rank])
    require_equal(whole, inputs[0])


@_check
def _all_to_all(backend: Backend) -> None:
    rank, ranks = backend.rank, range(backend.world_size)
    if type(backend)._all_to_all is Backend._all_to_all:
        require(not backend.prefers_all_to_all, "a backend prefers only what it has")
        with raises(TypeError, "no all_to_all"):
            backend.all_to_all(*torch.zeros(2, len(ranks), device=backend.device))
        return
    for counts in ([48] * len(ranks), [5 * each for each in ranks], [0] * len(ranks)):
        for dtype, own in ((torch.bfloat16, True), (torch.bool, False)):
            inputs = [values_of(each, sum(counts), dtype) for each in ranks]
            full = new_buffer(backend, sum(counts), dtype, own).copy_(inputs[rank])
            room = new_buffer(backend, len(ranks) * max(counts), dtype, own)
            received = room[: len(ranks) * counts[rank]]
            backend.all_to_all(received, full, counts=counts).wait()
            require_equal(received, torch.cat([each.split(counts)[rank] for each in inputs]))
            require_equal(full, inputs[rank])
    full = torch.zeros(4 * len(ranks), device=backend.device)
    with raises(ValueError, "overlaps"):
        backend.all_to_all(full, full)
    with raises(ValueError, "3 elements"):
        backend.all_to_all(full[:3].clone(), full)
    with raises(TypeError, "float64"):
        backend.all_to_all(full.double(), full)


@_check
def _ranks_agree_on_properties(backend: Backend) -> None:
    own = b"%d %d" % (backend.ranks_per_node, backend.prefers_all_to_all)
    require(set(backend.exchange(own)) == {own}, "the properties are equal on all ranks")
    require(backend.world_size % backend.ranks_per_node == 0, "nodes divide the group evenly")


@_check
def _a_dropped_handle_frees_its_buffers(backend: Backend) -> None:
    if backend.needs_own_memory:
        return
    for kind in _KINDS:
        case = Case(backend, kind, [4] * backend.world_size, own=False)
        case.start().finish()
        storage = weakref.ref(case.whole.untyped_storage())
        del case
        deadline = time.monotonic() + 5  # A transport's thread may let go a moment after the wait.
        while storage() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        require(storage() is None, f"nothing holds the buffers of a finished {kind}")


@_check
def _all_reduce_gives_identical_bits(backend: Backend) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for own in (True, False):
            tensor = new_buffer(backend, 101, dtype, own)
            tensor.copy_(torch.randn(101, generator=torch.Generator().manual_seed(backend.rank)))
            backend.all_reduce(tensor).wait()
            bits = bytes(tensor.view(torch.uint8).tolist())
            require(set(backend.exchange(bits)) == {bits}, "all ranks get the same sums")


@_check
def _waits_in_any_order(backend: Backend) -> None:
    counts = [16] * backend.world_size
    cases = [Case(backend, kind, counts, own=own) for kind in _KINDS for own in (True, False)]
    for seed, case in enumerate(cases):
        case.start(seed)
    for case in cases[::-1] if backend.rank % 2 else cases:
        case.finish()
    for case in cases:
        case.finish()  # A second wait changes nothing.


@_check
def _buffers_are_reusable_after_wait(backend: Backend) -> None:
    for kind in _KINDS:
        case = Case(backend, kind, [256] * backend.world_size)
        for seed in range(10):
            case.start(seed).handle.wait_readable()
            case.verify()
            case.handle.wait()
            backend.discard(case.whole)
            case.whole.fill_(-1)


@_check
def _exchange(backend: Backend) -> None:
    in_flight = Case(backend, "all_gather", [4] * backend.world_size).start()
    for step in (0, 1, 511, 512, 513, 1_200_000):
        payloads = [(b"%d\0" % rank * step)[: rank * step] for rank in range(backend.world_size)]
        require(backend.exchange(payloads[backend.rank]) == payloads, "payloads arrive by rank")
    in_flight.finish()


@_check
def _life_cycle(backend: Backend) -> None:
    sizes = ((0, torch.float32), (3, torch.uint8), (1001, torch.bfloat16), (5, torch.int64))
    tensors = [backend.allocate(numel, dtype).fill_(numel) for numel, dtype in sizes]
    backend.register()
    backend.register()
    backend.step_finished()
    require(backend.registered, "register() sets `registered`")
    backend.exchange(b"")
    backend.close()
    backend.close()
    for tensor, (numel, dtype) in zip(tensors, sizes, strict=True):
        require(tensor.device == backend.device, "memory is on the backend's device")
        require(tensor.data_ptr() % ALIGNMENT == 0, f"memory is {ALIGNMENT}-byte aligned")
        require_equal(tensor, torch.full((numel,), numel, dtype=dtype))
    with raises(CommunicationError, "closed"):
        backend.all_reduce(tensors[-1])


@_check
def _bad_arguments_raise_and_do_no_harm(backend: Backend) -> None:
    size = backend.world_size
    whole = torch.zeros(4 * size, device=backend.device)
    shard = whole[:4].clone()
    with raises(ValueError, "3 elements"):
        backend.all_gather(whole, shard[:3])
    with raises(TypeError, "float64"):
        backend.reduce_scatter(shard.double(), whole)
    with raises(ValueError, "counts"):
        backend.all_gather(whole, shard, counts=[4] * size + [0])
    with raises(ValueError, "contiguous"):
        backend.all_reduce(whole[::2])
    with raises(TypeError, "bool"):
        backend.all_reduce(whole.bool())
    with raises(TypeError, "add_up"):
        backend.reduce_scatter_with(shard, whole)  # type: ignore[arg-type]
    with raises(ValueError, "-1"):
        backend.allocate(-1, torch.uint8)
    Case(backend, "all_reduce", [4] * size).start().finish()


@_check
def _mismatch_is_named_on_every_rank(backend: Backend) -> None:
    if backend.world_size == 1:
        return
    case = Case(backend, "all_gather", [4] * backend.world_size)
    last = backend.global_ranks[-1]
    with raises(CommunicationError, "'first'", "'second'", f"rank {last}"):
        case.start(tag="'second'" if backend.rank == backend.world_size - 1 else "'first'")
        case.handle.wait()
        backend.exchange(b"")
    with raises(CommunicationError, "'second'"):
        backend.exchange(b"")


@_check
def _abort_reaches_every_rank(backend: Backend) -> None:
    if backend.rank == 0:
        backend.abort("the loss is NaN")
    with raises(CommunicationError, "the loss is NaN"):
        backend.exchange(b"")
    require(not backend.usable, "an error leaves the backend broken")


#: The names that `check_contract` accepts, for parametrizing tests.
CONTRACT_CHECKS = tuple(_checks)
