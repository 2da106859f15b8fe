"""A TorchRec reshard: read, build, transfer and merge, with a vote after each; then commit."""

from typing import Any

import torch

from .._coordinator import Coordinator
from .._errors import LayoutError, by_rank
from .._progress import Progress
from .._report import Report
from .._transaction import Prepared, all_or_nothing
from .._transfer import DEFAULT_STAGING_BYTES, transfer
from . import _compat as compat
from ._changes import Change, outline, read_changes
from ._output_order import keep_output_order
from ._state import Sides, TableMetadata, apply_settings, metadata_of


def reshard(
    model: Any, plan: Any, *, staging_bytes: int = DEFAULT_STAGING_BYTES, progress: Progress = False
) -> Report:
    """Give a `DistributedModelParallel` another plan, in place, between steps. Collective.

    `plan` is a `ShardingPlan`, or `{module path: {table: sharding}}` for just the tables that
    change. A sharding is a `ParameterSharding` or the likes of `table_wise(rank=1)`. Weights,
    fused optimizer state and learning rates go along. If any rank fails, all raise and the model
    is as it was. Signals are treated as in `mfsdp_reshard.reshard`. The other arguments are those
    of `transfer`.
    """
    return all_or_nothing(
        _group_of(model), lambda ranks: _prepare(ranks, model, plan, staging_bytes, progress)
    )


def _prepare(
    coordinator: Coordinator, model: Any, plan: Any, staging_bytes: int, progress: Progress
) -> Prepared:
    changes, metadata = _agree(coordinator, model, plan)

    def build() -> tuple[list[Any], Sides]:
        modules, sides = [], Sides()
        for change, known in zip(changes, metadata, strict=True):
            modules.append(new := compat.build(model, *change))
            keep_output_order(change.module, new)
            apply_settings(new, known)
            sides.add(change, new, known)
        return modules, sides

    @torch.no_grad()
    def merge() -> None:
        for each in sides.merges:
            each.apply()

    def commit() -> None:
        for change, new in zip(changes, modules, strict=True):
            compat.become(change.module, new)
        # A new dictionary, because the old one is the user's: it may be how they mean to go back.
        compat.set_plan(model, dict(model.plan.plan) | {c.path: c.plan for c in changes})

    modules, sides = coordinator.vote("building the new TorchRec modules", build)
    report = transfer(
        sides.source,
        sides.destination,
        group=coordinator.group,
        staging_bytes=staging_bytes,
        progress=progress,
    )
    coordinator.vote("merging optimizer state", merge)
    return Prepared(report, commit, compat.Snapshot(model, [c.module for c in changes]).restore)


def _group_of(model: Any) -> Any:
    try:
        return compat.environment(model).process_group
    except AttributeError:
        return None  # Not a TorchRec model, which `read_changes` tells every rank.


def _agree(
    coordinator: Coordinator, model: Any, plan: Any
) -> tuple[list[Change], list[TableMetadata]]:
    def read() -> tuple[list[Change], Any]:
        changes = read_changes(model, plan)
        return changes, [outline(changes), [metadata_of(change.module) for change in changes]]

    changes, answers = coordinator.poll("reading the TorchRec plan", read)
    outlines = dict(zip(coordinator.global_ranks, (each for each, _ in answers), strict=True))
    for table in sorted(set().union(*outlines.values())):
        views = {rank: each.get(table, "unchanged") for rank, each in outlines.items()}
        if len(set(views.values())) > 1:
            raise LayoutError(
                f"Ranks disagree on the plan for {table!r}:{by_rank(views)}\nPass the same plan "
                "on every rank, such as one from the planner's collective_plan."
            )
    metadata: list[TableMetadata] = [{} for _ in changes]
    for _, theirs in answers:
        for known, more in zip(metadata, theirs, strict=True):
            known.update(more)
    return changes, metadata
