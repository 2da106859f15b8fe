"""A checksum near the speed of memory. With zlib's CRC, checking would be most of `restore`.

It finds accidents, and is no defence against an attacker. It is part of the stored format.
"""

import hashlib

import numpy as np
import torch

BLOCK_BYTES = 4096
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"mfsdp").digest(BLOCK_BYTES), "<u8") | np.uint64(1)
_BLOCKS_IN_CACHE = 64


def checksum(data: torch.Tensor) -> str:
    """Of contiguous bytes. Each block becomes a weighted sum of its words, and those are hashed."""
    array = data.numpy()
    whole = len(array) // BLOCK_BYTES * BLOCK_BYTES
    blocks = array[:whole].view("<u8").reshape(-1, len(_WEIGHTS))
    digest = hashlib.sha256(b"%d " % len(array) + array[whole:].tobytes())
    for start in range(0, len(blocks), _BLOCKS_IN_CACHE):
        words = blocks[start : start + _BLOCKS_IN_CACHE]
        # Without the fold, two changed sign bits would cancel: a sum carries only upwards.
        folded = words >> np.uint64(32)
        folded ^= words
        digest.update(np.einsum("ij,j->i", folded, _WEIGHTS).tobytes())
    return digest.hexdigest()[:32]
