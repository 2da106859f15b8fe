"""Refuses a cast that would give other weights, and not just rounded ones."""

from collections.abc import Mapping

from .._errors import LayoutError
from .survey import Entry

SCALE_SUFFIXES = ("_scale_inv", "_scale")


def scales_beside(name: str, entries: Mapping[str, Entry]) -> str | None:
    return next((name + suffix for suffix in SCALE_SUFFIXES if name + suffix in entries), None)


def require_castable(
    old: str, source: Mapping[str, Entry], new: str, destination: Mapping[str, Entry]
) -> None:
    """`old` in the source fills all or a part of `new` in the destination."""
    given, wanted = source[old].dtype, destination[new].dtype
    if given == wanted:
        return
    fault = f"{new!r} in the destination is {wanted}, and {old!r} in the source is {given}."
    if given.is_floating_point and not (wanted.is_floating_point or wanted.is_complex):
        raise LayoutError(
            f"{fault} A cast would drop its fractions. Fill a tensor of floats, or quantize the "
            "source yourself."
        )
    if given.itemsize == 1 and (scales := scales_beside(old, source)):
        raise LayoutError(f"{fault} A cast would ignore {scales!r}. Dequantize the source first.")
    if wanted.itemsize == 1 and (scales := scales_beside(new, destination)):
        raise LayoutError(
            f"{fault} A cast would ignore {scales!r}. Pass quantize, which makes float8_e4m3fn "
            "and its scales, or quantize the source yourself."
        )
