"""Rounding up."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
