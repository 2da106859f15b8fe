"""A module's weights and fused optimizer state, as the two sides of a transfer.

Row-wise state, such as row-wise Adagrad's, has one value per row *and column shard*: a mean over
that shard's columns. A shard that is split hands it to each part. Shards that are merged average
theirs by width, which is what the merged shard would have gathered from the same gradients.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._errors import LayoutError
from .._local_tensors import Shards
from . import _compat as compat
from ._changes import Change

Columns = tuple[int, int]
TableMetadata = dict[str, Any]
"""By table, in JSON: its tensors' dtypes and ranks, and its optimizer's settings."""


class _Local(NamedTuple):
    """One shard of a table on this rank."""

    table: str
    kernel: Any
    first_row: int
    columns: Columns
    tensors: dict[str, torch.Tensor]


class Merge(NamedTuple):
    target: torch.Tensor
    parts: list[tuple[float, torch.Tensor]]

    def apply(self) -> None:
        # Differences from the first part keep the result exact where all parts are equal.
        (_, first), *others = self.parts
        self.target.copy_(first)
        for share, part in others:
            self.target.add_((part - first) * share)


def metadata_of(module: Any) -> TableMetadata:
    """What ranks that hold no shard of a table need to know of it."""
    tables = {}
    for local in _locals(module):
        (group,) = local.kernel.fused_optimizer.param_groups
        tables[local.table] = {
            "tensors": {
                key: [str(tensor.dtype).removeprefix("torch."), tensor.ndim]
                for key, tensor in local.tensors.items()
            },
            "group": {key: _as_json(value) for key, value in group.items() if key != "params"},
            "learning_rate": local.kernel.emb_module.get_learning_rate(),
            "steps": compat.step_count(local.kernel),
        }
    return tables


def apply_settings(module: Any, tables: TableMetadata) -> None:
    for kernel in compat.fused_kernels(module):
        first, *others = (table.name for table in kernel.config.embedding_tables)
        for other in others:
            if any(tables[other][key] != tables[first][key] for key in ("group", "learning_rate")):
                raise LayoutError(
                    f"Tables {first!r} and {other!r} would share one fused optimizer, but theirs "
                    f"now differ: {tables[first]['group']} and {tables[other]['group']}. Set them "
                    "alike, or give the tables different settings in apply_optimizer_in_backward."
                )
        kernel.fused_optimizer.param_groups[0].update(tables[first]["group"])
        kernel.emb_module.set_learning_rate(tables[first]["learning_rate"])
        compat.set_step_count(kernel, max(tables[name]["steps"] for name in (first, *others)))


class Sides:
    """Collects a transfer's arguments. `merges` are to be applied after it."""

    def __init__(self) -> None:
        self.source: dict[str, Shards] = {}
        self.destination: dict[str, Shards] = {}
        self.merges: list[Merge] = []

    def add(self, change: Change, new: Any, tables: TableMetadata) -> None:
        old_locals, new_locals = list(_locals(change.module)), list(_locals(new))
        for table, known in tables.items():
            config = compat.configs(new)[table]
            shape = (config.num_embeddings, config.embedding_dim)
            olds, news = (
                [s for s in side if s.table == table] for side in (old_locals, new_locals)
            )
            before = _column_ranges(change.module.module_sharding_plan[table])
            after = _column_ranges(change.plan[table])
            for key, (dtype_name, ndim) in known["tensors"].items():
                name, dtype = f"{change.path}/{table}.{key}", getattr(torch, dtype_name)
                if ndim == 2:
                    for side, shards in ((self.source, olds), (self.destination, news)):
                        parts = [((s.first_row, s.columns[0]), s.tensors[key]) for s in shards]
                        side[name] = Shards(shape, dtype, parts)
                    continue
                for columns in after:
                    shares = {c: share for c in before if (share := _share(c, columns)) > 0}
                    targets = [s for s in news if s.columns == columns]
                    like = Shards(shape[:1], dtype, [])
                    self._add_row_wise(f"{name}{columns}", key, like, shares, olds, targets)

    def _add_row_wise(
        self,
        name: str,
        key: str,
        like: Shards,
        shares: dict[Columns, float],
        olds: list[_Local],
        targets: list[_Local],
    ) -> None:
        merges = [Merge(target.tensors[key], []) for target in targets]
        for columns, share in shares.items():
            held = [((s.first_row,), s.tensors[key]) for s in olds if s.columns == columns]
            wanted = []
            for target, merge in zip(targets, merges, strict=True):
                part = merge.target if len(shares) == 1 else torch.empty_like(merge.target)
                merge.parts.append((share, part))
                wanted.append(((target.first_row,), part))
            self.source[f"{name} from {columns}"] = like._replace(parts=held)
            self.destination[f"{name} from {columns}"] = like._replace(parts=wanted)
        self.merges += merges if len(shares) > 1 else []


def _locals(module: Any) -> Iterator[_Local]:
    for kernel in compat.fused_kernels(module):
        kernel.flush()  # A cache may hold rows that are newer than the table's.
        weights, states = kernel.split_embedding_weights(), kernel.emb_module.get_optimizer_state()
        for number, table in enumerate(kernel.config.embedding_tables):
            row, column = table.local_metadata.shard_offsets
            state = states[number] if states else {}
            tensors = {key: value for key, value in state.items() if key != "iter"}
            columns = (column, column + table.local_cols)
            yield _Local(table.name, kernel, row, columns, {"weight": weights[number], **tensors})


def _column_ranges(sharding: Any) -> list[Columns]:
    shards = sharding.sharding_spec.shards
    return sorted({(s.shard_offsets[1], s.shard_offsets[1] + s.shard_sizes[1]) for s in shards})


def _share(old: Columns, new: Columns) -> float:
    return (min(old[1], new[1]) - max(old[0], new[0])) / (new[1] - new[0])


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
