"""Where communication memory may start."""

ALIGNMENT = 256  # Bytes.


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return -(-value // multiple) * multiple
