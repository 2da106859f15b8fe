"""The checksum in files' names. It finds accidents, and is no defence against an attacker."""

import torch
import xxhash


def checksum(data: torch.Tensor | bytes) -> str:
    """Of contiguous bytes. XXH3 keeps up with memory, where a CRC would be half of `restore`."""
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else data.numpy().data)
