"""Integer arithmetic and the checks that turn a caller's numbers into plain ints."""

import operator
import reprlib
from collections.abc import Mapping, Set
from typing import Any

# In elements, so that a one-byte dtype still gets the 16 bytes that vendors' kernels need.
ALIGNMENT = 16
# No tensor library indexes beyond a signed 64-bit integer.
_MAX_NUMEL = 2**63 - 1

Shape = tuple[int, ...]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return ceil_div(value, multiple) * multiple


def as_int(value: Any, what: str, minimum: int) -> int:
    """Return `value` as an int. NumPy's integers pass; floats and bools do not."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {reprlib.repr(value)}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {number}.")
    return number


def as_shape(name: Any, shape: Any) -> Shape:
    """Return the shape of tensor `name` as a tuple of ints."""
    if not isinstance(name, str):
        raise TypeError(f"Tensor names must be strings, not {reprlib.repr(name)}.")
    if not isinstance(shape, tuple | list) and (
        isinstance(shape, str | bytes | Mapping | Set)
        or not hasattr(shape, "__iter__")
        or hasattr(shape, "requires_grad")  # A tensor in place of its shape.
    ):
        raise TypeError(
            f"The shape of {name!r} must be a sequence of integers, not {type(shape).__name__}."
        )
    dims, numel = [], 1
    for dim in shape:
        if type(dim) is not int or dim < 0:
            dim = as_int(dim, f"Each dimension of {name!r}", 0)
        dims.append(dim)
        numel *= dim or 1
        if numel > _MAX_NUMEL:
            raise ValueError(f"The shape of {name!r} is too large: it overflows 64 bits.")
    return tuple(dims)
