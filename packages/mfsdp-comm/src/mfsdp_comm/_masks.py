"""The value that ranks merge in a union: a digest that they compare, and a mask that they OR."""

import hashlib

DIGEST_BYTES = 16
_DIGESTS_DIFFER = b""


def digest_of(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest()


def pack(mask: int, digest: bytes) -> bytes:
    return digest + mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def unpack(value: bytes) -> int | None:
    """The mask, or None if values with different digests went into it."""
    return None if value == _DIGESTS_DIFFER else int.from_bytes(value[DIGEST_BYTES:], "little")


def merge(one: bytes, other: bytes) -> bytes:
    if one == other:
        return one
    if one[:DIGEST_BYTES] != other[:DIGEST_BYTES]:
        return _DIGESTS_DIFFER
    return pack((unpack(one) or 0) | (unpack(other) or 0), one[:DIGEST_BYTES])
