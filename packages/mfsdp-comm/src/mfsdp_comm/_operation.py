"""What an operation is, apart from its buffers, and the checks on its arguments."""

import hashlib
import operator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

MAX_HEADER_BYTES = 448

_SUMMABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.uint8, torch.int8, torch.int32, torch.int64),
)


class Operation(NamedTuple):
    """A collective's shape. Counts and offsets are by rank, in elements of the whole buffer."""

    header: bytes  # Kind, size, dtype and tag, in words. Equal on all ranks, or they disagree.
    dtype: torch.dtype
    counts: tuple[int, ...]
    offsets: tuple[int, ...]
    even: bool


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_header(action: str, tag: str) -> bytes:
    header = (f"{tag} [{action}]" if tag else action).encode(errors="backslashreplace")
    if len(header) <= MAX_HEADER_BYTES:
        return header
    # The digest keeps headers that differ only in what is cut off from comparing equal.
    digest = hashlib.blake2b(header, digest_size=8).hexdigest()
    return header[: MAX_HEADER_BYTES - 20] + b"... " + digest.encode()


@lru_cache(maxsize=4096)
def describe(
    kind: str,
    numel: int,
    dtype: torch.dtype,
    counts: tuple[int, ...] | None,
    world_size: int,
    tag: str,
) -> Operation:
    """Check and describe an operation on a whole buffer of `numel` elements."""
    if kind not in ("all_gather", "all_to_all") and dtype not in _SUMMABLE:
        raise TypeError(f"{kind} cannot sum {dtype}. Use one of {', '.join(map(str, _SUMMABLE))}.")
    action = f"{kind} of {numel} x {dtype_name(dtype)}"
    if kind == "all_reduce":
        counts = _balanced_counts(numel, world_size)
    counts, offsets, even = _split(numel, counts, world_size)
    if not even and kind != "all_reduce":
        action += f" in counts {list(counts)}"
    return Operation(make_header(action, tag), dtype, counts, offsets, even)


def _balanced_counts(numel: int, world_size: int) -> tuple[int, ...]:
    share, extra = divmod(numel, world_size)
    return (share + 1,) * extra + (share,) * (world_size - extra)


# Cached apart from `describe`, so that operations which differ only in tag share these tuples.
@lru_cache(maxsize=256)
def _split(
    numel: int, counts: tuple[int, ...] | None, world_size: int
) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    if counts is None:
        if numel % world_size:
            raise ValueError(
                f"{numel} elements do not split evenly over {world_size} ranks. "
                "Pad the buffer, or pass `counts`."
            )
        counts = _balanced_counts(numel, world_size)
    counts = tuple(map(operator.index, counts))
    if len(counts) != world_size or min(counts) < 0 or sum(counts) != numel:
        raise ValueError(
            f"`counts` must be {world_size} non-negative integers, one for each rank, that add up "
            f"to the whole buffer's {numel} elements; got {list(counts)}."
        )
    return counts, (0, *accumulate(counts[:-1])), min(counts) == max(counts)


def check_tensor(tensor: torch.Tensor, role: str, device: torch.device) -> None:
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        raise TypeError(
            f"`{role}` must be a plain torch.Tensor, not {type(tensor).__name__}. "
            "For a DTensor, pass its to_local()."
        )
    if tensor.device != device:
        raise ValueError(
            f"`{role}` is on {tensor.device}, but this backend serves {device}. "
            "Move the tensor, or open the backend with that `device`."
        )
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"`{role}` must be dense, contiguous and not lazily conjugated or negated. Copy it."
        )
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError(f"The storage of `{role}` has been released. Allocate it again.")


def check_shard(shard: torch.Tensor, whole: torch.Tensor, op: Operation, rank: int) -> None:
    """Check that `shard` fits `whole`, and is either this rank's slice of it or apart from it."""
    if shard.dtype is not op.dtype:
        raise TypeError(f"`shard` is {shard.dtype}, but the whole buffer is {op.dtype}. Cast one.")
    if shard.numel() != op.counts[rank]:
        raise ValueError(
            f"`shard` has {shard.numel()} elements, but this rank's part of the whole buffer "
            f"({whole.numel()} elements) has {op.counts[rank]}. Resize it, or pass `counts`."
        )
    start = shard.data_ptr() - whole.data_ptr()
    if start == op.offsets[rank] * op.dtype.itemsize or not shard.numel() or shard.is_meta:
        return
    if -shard.nbytes < start < whole.nbytes:
        raise ValueError(
            "`shard` overlaps the whole buffer but is not this rank's slice of it, which starts "
            f"at element {op.offsets[rank]}. Pass that slice, or separate memory."
        )


def check_received(received: torch.Tensor, full: torch.Tensor, op: Operation, rank: int) -> None:
    """Check that `received` holds this rank's slice of every rank's `full`, and lies apart."""
    if received.dtype is not op.dtype:
        raise TypeError(f"`received` is {received.dtype}, but `full` is {op.dtype}. Cast one.")
    if received.numel() != len(op.counts) * op.counts[rank]:
        raise ValueError(
            f"`received` has {received.numel()} elements, but each of {len(op.counts)} ranks "
            f"sends this one {op.counts[rank]}. Resize it, or pass `counts`."
        )
    start = received.data_ptr() - full.data_ptr()
    if received.numel() and not received.is_meta and -received.nbytes < start < full.nbytes:
        raise ValueError("`received` overlaps `full`. Pass separate memory.")


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory as a vector that autograd knows nothing about."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor).view(torch.uint8)
