"""Where communication memory may start, and rounding up."""

ALIGNMENT = 256  # Bytes.


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return ceil_div(value, multiple) * multiple
