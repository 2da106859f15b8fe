"""What the caller of `WeightSync` asked for. Ranks share it as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mfsdp_comm import MXFP8, BlockFormat, BlockFP8

from .._errors import LayoutError, by_rank
from .._planner.pace import MIN_STAGING_BYTES
from .._transfer import DEFAULT_STAGING_BYTES

FORMATS: dict[str, BlockFormat] = {
    repr(each): each for each in (BlockFP8(), MXFP8("rows"), MXFP8("columns"))
}


@dataclass(frozen=True)
class TensorParallel:
    """Says that a destination's plain tensors are slice `rank` of `size`, as in vLLM.

    `dims` has the dimension along which each module is cut; the others are whole. A fused module
    that is cut along its rows holds a slice of each part, one after another. `heads` has the
    number of heads of the parts that may have fewer heads than there are ranks. Neighbouring
    ranks then hold the same head.
    """

    rank: int
    size: int
    dims: Mapping[str, int]
    heads: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    """The arguments of `WeightSync` that hold for all ranks."""

    renamed: dict[str, str] = field(default_factory=dict)
    fused: dict[str, list[list[Any]]] = field(default_factory=dict)
    """Each part's name and relative size, which may be None."""
    stacked: dict[str, str] = field(default_factory=dict)
    padded: list[str] = field(default_factory=list)
    quantize: str | None = None
    deltas: bool = False
    atomic: bool = False
    staging_bytes: int = DEFAULT_STAGING_BYTES
    slices: int = 1
    """`TensorParallel.size`. The next two are that class's as well."""
    dims: dict[str, int] = field(default_factory=dict)
    heads: dict[str, int] = field(default_factory=dict)


def checked(
    *,
    renamed: Any,
    fused: Any,
    stacked: Any,
    padded: Any,
    tensor_parallel: Any,
    quantize: Any,
    deltas: Any,
    atomic: Any,
    staging_bytes: Any,
) -> Options:
    """One rank's arguments, or a `LayoutError` that shows the right form."""
    _require(isinstance(deltas, bool), "deltas", deltas, "True or False")
    _require(isinstance(atomic, bool), "atomic", atomic, "True or False")
    fits = is_count(staging_bytes, MIN_STAGING_BYTES)
    _require(fits, "staging_bytes", staging_bytes, f"an int, {MIN_STAGING_BYTES} or more")
    known = quantize is None or quantize in FORMATS.values()
    _require(known, "quantize", quantize, "mfsdp_comm.BlockFP8() or mfsdp_comm.MXFP8()")
    _require(_are_names(padded), "padded", padded, 'a list such as ["embed_tokens"]')
    fused = _table("fused", fused, _are_parts, '{"qkv_proj": ["q_proj", "k_proj", "v_proj"]}')
    example = '{"experts.down_proj": "experts.*.down_proj.weight"}'
    return Options(
        renamed=_table("renamed", renamed, lambda name: isinstance(name, str), '{"new": "old"}'),
        fused={name: _parts(name, parts) for name, parts in fused.items()},
        stacked=_table("stacked", stacked, _has_one_star, example),
        padded=sorted(set(padded)),
        quantize=None if quantize is None else repr(quantize),
        deltas=deltas,
        atomic=atomic,
        staging_bytes=staging_bytes,
        **_cuts(tensor_parallel),
    )


def merged(wishes: Mapping[int, dict[str, Any]]) -> Options:
    """From each rank's options. A rank that leaves one at its default accepts the others' value."""
    values = asdict(Options())
    for name, default in values.items():
        given = {rank: each[name] for rank, each in wishes.items() if each[name] != default}
        values[name] = next(iter(given.values()), default)
        if any(value != values[name] for value in given.values()):
            label = "tensor_parallel" if name in ("slices", "dims", "heads") else name
            raise LayoutError(
                f"Ranks disagree on {label}:{by_rank(given)}\nPass the same, or leave it out."
            )
    return Options(**values)


def is_count(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _cuts(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    _require(isinstance(given, TensorParallel), "tensor_parallel", given, "a TensorParallel")
    fits = is_count(given.rank, 0) and is_count(given.size, given.rank + 1)
    _require(fits, "TensorParallel's rank and size", (given.rank, given.size), "0 <= rank < size")
    return {
        "slices": given.size,
        "dims": _table("dims", given.dims, lambda dim: is_count(dim, 0), '{"o_proj": 1}'),
        "heads": _table("heads", given.heads, lambda heads: is_count(heads, 1), '{"k_proj": 8}'),
    }


def _table(label: str, table: Any, is_valid: Any, example: str) -> dict[str, Any]:
    table = {} if table is None else table
    _require(isinstance(table, Mapping), label, table, f"a dictionary such as {example}")
    for name, value in table.items():
        fits = isinstance(name, str) and is_valid(value)
        _require(fits, f"Each entry of {label}", {name: value}, f"like {example}")
    return dict(table)


def _parts(name: str, parts: Any) -> list[list[Any]]:
    for part in parts:
        if list(parts).count(part) > 1:
            raise LayoutError(f"fused[{name!r}] covers {part!r} twice. List each part once.")
    return [[part, parts[part] if isinstance(parts, Mapping) else None] for part in parts]


def _are_names(names: Any) -> bool:
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    return is_list and all(isinstance(name, str) and name for name in names)


def _are_parts(parts: Any) -> bool:
    if isinstance(parts, Mapping):
        return _are_parts(list(parts)) and all(is_count(size, 1) for size in parts.values())
    return _are_names(parts) and len(parts) > 0


def _has_one_star(name: Any) -> bool:
    return isinstance(name, str) and name.count("*") == 1


def _require(holds: bool, label: str, value: Any, form: str) -> None:
    if not holds:
        raise LayoutError(f"{label} must be {form}, not {value!r}.")
