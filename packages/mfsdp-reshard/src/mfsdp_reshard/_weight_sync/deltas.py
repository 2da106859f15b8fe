"""The changed values of a message, and checksums of a destination.

Note [Deltas]
A message is compared with its last copy as 16-bit *words*, whatever its dtypes, so NaNs and signed
zeros count by their bits. It is cut into *pieces* of at most 65,536 words, none of which spans two
tensors. A piece travels as its changed words and their 16-bit positions, or whole if that is
smaller. A header, which goes ahead, has each piece's number of changes.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

from .._planner.boxes import ceil_div, extents, volume
from .._planner.schedule import Message

WORD = torch.int16
_PIECE_WORDS = 1 << 16
_WHOLE = -1
_CHECKSUM_COLUMNS = 1021


class Pieces:
    """The pieces of one message, which both of its ends work out alike."""

    def __init__(self, message: Message) -> None:
        self.words = ceil_div(message.nbytes, WORD.itemsize)
        starts = {
            (segment.offset + at * volume(segment.box[1:]) * segment.dtype.itemsize) // 2
            for segment in message.segments
            for at in range(extents(segment.box)[0])
        }
        tensors = itertools.pairwise(sorted({*starts, self.words}))
        self._edges = [at for span in tensors for at in range(*span, _PIECE_WORDS)] + [self.words]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def encode(self, new: torch.Tensor, old: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        """The header and the payload that turn `old` into `new`. Does that to `old`, too."""
        changed = _differences(new, old)
        bounds = torch.searchsorted(changed, changed.new_tensor(self._edges)).tolist()
        counts, lengths = _steps(bounds), _steps(self._edges)
        header = [n if 2 * n < size else _WHOLE for n, size in zip(counts, lengths, strict=True)]
        payload = []
        for first, last, is_whole in _runs(header):
            if is_whole:
                span = slice(self._edges[first], self._edges[last])
                payload.append(old[span].copy_(new[span]))
            else:
                positions = changed[bounds[first] : bounds[last]]
                values = new.index_select(0, positions)
                old.scatter_(0, positions, values)
                payload += [positions.to(WORD), values]  # The cast keeps the low 16 bits.
        return header, payload[0] if len(payload) == 1 else torch.cat(payload)

    def payload_words(self, header: Sequence[int]) -> int:
        pairs = zip(header, _steps(self._edges), strict=True)
        return sum(size if count == _WHOLE else 2 * count for count, size in pairs)

    def apply(self, header: Sequence[int], payload: torch.Tensor, words: torch.Tensor) -> None:
        for first, last, is_whole in _runs(header):
            if is_whole:
                span = words[self._edges[first] : self._edges[last]]
                span.copy_(payload[: len(span)])
                payload = payload[len(span) :]
            elif count := sum(header[first:last]):
                table = torch.tensor([self._edges[first:last], header[first:last]], device="cpu")
                edges, counts = table.to(words.device)
                starts = edges.repeat_interleave(counts, output_size=count)
                positions = (payload[:count] - starts).bitwise_and_(_PIECE_WORDS - 1).add_(starts)
                words.scatter_(0, positions, payload[count : 2 * count])
                payload = payload[2 * count :]


def _differences(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    if new.is_cpu:  # NumPy is several times as fast here.
        return torch.from_numpy((new.numpy() != old.numpy()).nonzero()[0])
    return (new != old).nonzero().view(-1)


def _steps(edges: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(edges)]


def _runs(header: Sequence[int]) -> Iterator[tuple[int, int, bool]]:
    """The first and last of each run of pieces that have one form, and whether they are whole."""
    last = 0
    for is_whole, run in itertools.groupby(header, lambda count: count == _WHOLE):
        first, last = last, last + len(list(run))
        yield first, last, is_whole


def checksums(parts: Sequence[torch.Tensor]) -> dict[torch.device, torch.Tensor]:
    """The column sums of each part's bytes, laid out as a table, and the bytes that are left over.

    The table's width is a prime, so rows or columns that trade places land in other sums unless
    their distance is a multiple of it. A tensor's version counter will not do: it misses writes
    through `.data`, which servers make.
    """
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for part in parts:
        words = _as_int64(part)
        found = sums.setdefault(part.device, [])
        if rows := words.numel() // _CHECKSUM_COLUMNS:
            found.append(words.as_strided([rows, _CHECKSUM_COLUMNS], [_CHECKSUM_COLUMNS, 1]).sum(0))
        found.append(words[rows * _CHECKSUM_COLUMNS :].clone())
    return {device: torch.cat(each) for device, each in sums.items()}


def are_equal(
    left: dict[torch.device, torch.Tensor], right: dict[torch.device, torch.Tensor]
) -> bool:
    return left.keys() == right.keys() and all(torch.equal(left[at], right[at]) for at in left)


def _as_int64(part: torch.Tensor) -> torch.Tensor:
    flat = part.resolve_conj().resolve_neg().contiguous().as_strided([part.numel()], [1])
    if flat.nbytes % 8 or flat.storage_offset() * flat.itemsize % 8 or flat.data_ptr() % 8:
        content = flat.view(torch.uint8)
        flat = torch.cat([content, content.new_zeros(-flat.nbytes % 8)])
    return flat.view(torch.int64)
