"""Inputs for a collective whose right result every rank can work out alone, to the bit."""

from dataclasses import dataclass

import torch

from mfsdp_comm._alignment import ceil_div
from mfsdp_comm._backend import Backend, Handle
from mfsdp_comm._operation import dtype_name

KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_PERIOD = 251  # Prime, so that misplaced data shows, and small, so that float32 sums are exact.
_NOISE_PERIOD = 1_000_003  # Also prime. Drawing gigabytes on a CPU would take seconds.


@dataclass(frozen=True)
class Trial:
    """One collective on `whole` and `shard`, which may be this rank's slice of it."""

    kind: str
    whole: torch.Tensor
    shard: torch.Tensor
    rank: int
    world_size: int

    def fill(self, seed: int) -> None:
        """Write the inputs, and something wrong wherever the result will go."""
        if self.kind == "all_gather":
            gathered = self._expected(seed)
            _bits(self.whole).copy_(~_bits(gathered))
            _bits(self.shard).copy_(_bits(self.own(gathered)))
        else:
            self.shard.fill_(-1)
            self.whole.copy_(self._ramp(seed) * _weight(self.rank))

    def start(self, backend: Backend) -> Handle:
        if self.kind == "all_gather":
            return backend.all_gather(self.whole, self.shard)
        if self.kind == "reduce_scatter":
            return backend.reduce_scatter(self.shard, self.whole)
        return backend.all_reduce(self.whole)

    def fault(self, seed: int) -> str | None:
        """What is wrong with the result, if anything."""
        result = self.shard if self.kind == "reduce_scatter" else self.whole
        expected = self._expected(seed)
        if torch.equal(_bits(result), _bits(expected)):
            return None
        wrong = (_bits(result) != _bits(expected)).view(result.numel(), -1).any(1).nonzero()
        dtype = dtype_name(result.dtype)
        return (
            f"{self.kind} of {self.whole.numel()} x {dtype} gave wrong bits in {len(wrong)} of "
            f"{result.numel()} elements, first at {int(wrong[0])}."
        )

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.chunk(self.world_size)[self.rank]

    def _expected(self, seed: int) -> torch.Tensor:
        if self.kind == "all_gather":
            # Any bits at all, NaNs among them. Drawn on the CPU, where all GPU models agree.
            words = self.whole.nbytes // 8 + 1
            noise = torch.empty(min(words, _NOISE_PERIOD), dtype=torch.int64)
            noise.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
            noise = noise.to(self.whole.device).repeat(ceil_div(words, len(noise)))
            return _bits(noise)[: self.whole.nbytes].view(self.whole.dtype)
        total = self._ramp(seed) * sum(map(_weight, range(self.world_size)))
        return self.own(total) if self.kind == "reduce_scatter" else total

    def _ramp(self, seed: int) -> torch.Tensor:
        period = torch.arange(1, _PERIOD + 1, dtype=self.whole.dtype, device=self.whole.device)
        numel = self.whole.numel()
        return period.roll(seed).repeat(numel // _PERIOD + 1)[:numel]


def _weight(rank: int) -> int:
    return rank % 7 + 1


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)
