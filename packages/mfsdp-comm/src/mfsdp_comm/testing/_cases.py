"""What the contract's checks are made of: collectives with known results, and assertions."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from mfsdp_comm._alignment import ALIGNMENT
from mfsdp_comm._backend import Backend

_PERIOD = 1009  # Of test data. A prime, so that a misplaced piece does not land on its like.


def require(holds: bool, promise: str) -> None:
    if not holds:
        raise AssertionError(f"Broken promise: {promise}")


def require_equal(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual.cpu(), expected):  # The slower comparison explains the difference.
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@contextlib.contextmanager
def raises(kind: type[Exception], *phrases: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        for phrase in phrases:
            require(phrase in str(error), f"the error says {phrase!r}; it says {str(error)!r}")
    else:
        require(False, f"{kind.__name__} is raised")


def values_of(rank: int, numel: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Small integers, so that sums are exact in every dtype and in any order."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    values = torch.randint(0, 2 if dtype is torch.bool else 16, (_PERIOD,), generator=generator)
    values = (values * (1 + 2j) if dtype.is_complex else values).to(dtype)
    return values.repeat(numel // _PERIOD + 1)[:numel]


def new_buffer(backend: Backend, numel: int, dtype: torch.dtype, own: bool) -> torch.Tensor:
    """A view at some offset into the backend's `own` memory, or an ordinary tensor."""
    if not own:
        return torch.empty(numel, dtype=dtype, device=backend.device)
    return backend.allocate(ALIGNMENT + numel * dtype.itemsize, torch.uint8)[ALIGNMENT:].view(dtype)


class Case:
    """One collective, with its inputs filled in and its right result."""

    def __init__(
        self,
        backend: Backend,
        kind: str,
        counts: Sequence[int],
        dtype: torch.dtype = torch.float32,
        *,
        own: bool = True,
        in_place: bool = True,
    ) -> None:
        self._backend, self._kind, self._counts = backend, kind, counts
        start = sum(counts[: backend.rank])
        self._mine = slice(start, start + counts[backend.rank])
        self.whole = new_buffer(backend, sum(counts), dtype, own)
        self.shard = self.whole[self._mine] if in_place else self.whole[self._mine].clone()

    def start(self, seed: int = 0, tag: str = "") -> "Case":
        backend, whole, shard = self._backend, self.whole, self.shard
        counts = None if len(set(self._counts)) == 1 else self._counts
        inputs = [values_of(r, len(whole), whole.dtype, seed) for r in range(backend.world_size)]
        if self._kind == "all_gather":
            parts = [x.split(list(self._counts))[rank] for rank, x in enumerate(inputs)]
            shard.copy_(parts[backend.rank])
            self._result, self._expected = whole, torch.cat(parts)
            self.handle = backend.all_gather(whole, shard, counts=counts, tag=tag)
            return self
        whole.copy_(inputs[backend.rank])
        total = sum(inputs[1:], inputs[0])
        if self._kind == "reduce_scatter":
            self._result, self._expected = shard, total[self._mine]
            self.handle = backend.reduce_scatter(shard, whole, counts=counts, tag=tag)
        else:
            self._result, self._expected = whole, total
            self.handle = backend.all_reduce(whole, tag=tag)
        return self

    def verify(self) -> None:
        require_equal(self._result, self._expected)

    def finish(self) -> None:
        self.handle.wait()
        self.verify()
