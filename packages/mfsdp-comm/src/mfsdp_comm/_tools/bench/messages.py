"""The collectives to time: sizes that the user chose, or those of a Llama-8B step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mfsdp_comm._alignment import ceil_div
from mfsdp_comm._tools.bench import llama_8b


class Message(NamedTuple):
    kind: str
    dtype: torch.dtype
    shard_numel: int
    per_step: int = 0  # How often a training step sends it.

    @property
    def shard_bytes(self) -> int:
        return self.shard_numel * self.dtype.itemsize


def of_sizes(kinds: Sequence[str], sizes: Sequence[int], ranks: int) -> list[Message]:
    counts = [max(1, size // torch.float32.itemsize // ranks) for size in sizes]
    return [Message(kind, torch.float32, count) for kind in kinds for count in counts]


def of_llama_8b(kinds: Sequence[str], ranks: int) -> list[Message]:
    """Weights travel in bf16, and gradients in fp32."""
    block, root = (
        ceil_div(sum(map(math.prod, unit)), ranks) for unit in (llama_8b.BLOCK, llama_8b.ROOT)
    )
    messages = []
    for kind in kinds:
        if kind == "all_gather":
            # A block is gathered again for backward. The root stays gathered.
            dtype, per_block = torch.bfloat16, 2
        else:
            dtype, per_block = torch.float32, 1
        messages.append(Message(kind, dtype, block, per_block * llama_8b.LAYERS))
        messages.append(Message(kind, dtype, root, 1))
    return messages
