"""A checksum at the speed of memory. With zlib's CRC, checking would be half of `restore`.

It finds accidents, and is no defence against an attacker. It is part of the stored format.
"""

import hashlib

import numpy as np
import torch

# A sum carries only upwards, so it misses an even number of changed top bits. Small values may
# well differ in just that way, so the head is hashed in full. A block has an odd number of words,
# so that a tensor differs from its negative.
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 8 * 511
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"mfsdp").digest(_BLOCK_BYTES), "<u8") | np.uint64(1)


def checksum(data: torch.Tensor) -> str:
    """Of contiguous bytes. Past the head, each block counts by a weighted sum of its words."""
    array = data.numpy()
    head, rest = array[:_HEAD_BYTES], array[_HEAD_BYTES:]
    digest = hashlib.sha256(b"%d " % len(array) + head.tobytes())
    if whole := len(rest) // _BLOCK_BYTES * _BLOCK_BYTES:
        blocks = rest[:whole].view("<u8").reshape(-1, len(_WEIGHTS))
        digest.update(np.einsum("ij,j->i", blocks, _WEIGHTS).astype("<u8").tobytes())
    digest.update(rest[whole:].tobytes())
    return digest.hexdigest()[:32]
