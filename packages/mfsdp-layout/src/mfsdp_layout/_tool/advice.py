"""Searches the options: for those that cure a problem, and for the best way to run."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .._even_lanes import MOST_LANES
from .estimate import Estimate
from .options import STRATEGIES, Options

Changes = dict[str, Any]  # to the user's options

_LEAST_SAVING = 0.03  # of memory, for an option to be worth naming
_SAME_SPEED = 1.03  # The model of time cannot tell steps apart that are closer than this.
_SOME_PADDING = 0.02
_MOST_DOUBLINGS = 4  # of the world size
_MOST_DEGREES = 10  # of expert parallelism to try
# Dealing out whole tensors takes a step for each unit on each rank.
_MOST_OWNER_STEPS = 2**17
# The search takes time for each rank and for each block.
MAX_RANKS, MAX_BLOCKS = 2**16, 1_000


class Choice(NamedTuple):
    changes: Changes
    estimate: Estimate


def find_remedies(given: Estimate) -> list[Choice]:
    """Changes that are computed to save memory or padding, if either is a problem."""
    remedies = []
    if given.is_heavily_padded:
        remedies += _against_padding(given)
    if given.fits is False:
        named = [each.changes for each in remedies]
        savings = _savings(given, Choice({}, given))
        remedies += [each for each in savings if each.changes not in named]
        if not any(each.estimate.fits for each in remedies):
            remedies += _combined(given)
        # Offload is slow, so a larger change is worth naming even where that fits.
        if not any(each.estimate.fits and "cpu_offload" not in each.changes for each in remedies):
            remedies += [*_expert_parallelism(given), *_more_ranks(given)]
    return sorted(remedies, key=lambda each: each.estimate.needed)


def recommend(given: Estimate, pinned: Collection[str]) -> Choice | None:
    """The fastest way to run that fits, leaving the options in `pinned` as the user gave them."""
    last_resorts: list[Changes] = [{}, {"shard_embedding": True}, {"cpu_offload": True}]
    for resort in [*last_resorts, last_resorts[1] | last_resorts[2]]:
        changes = (each | resort for each in _arrangements(given, pinned))
        if fitting := [each for each in _choices(given, changes) if each.estimate.fits]:
            limit = min(each.estimate.seconds for each in fitting) * _SAME_SPEED
            return min((each for each in fitting if each.estimate.seconds <= limit), key=_burden)
    return None


def _burden(choice: Choice) -> tuple[bool, bool, int, int]:
    """Of equally fast choices, take even shards with little padding, and the fewest options."""
    estimate = choice.estimate
    is_uneven = estimate.options.whole_tensors
    return estimate.is_heavily_padded, is_uneven, len(choice.changes), estimate.needed


def _arrangements(given: Estimate, pinned: Collection[str]) -> Iterator[Changes]:
    def values(name: str, *choices: Any) -> list[Changes]:
        return [{}] if name in pinned else [{name: each} for each in choices]

    meshes = itertools.product(
        values("replicas", *_replica_counts(given.options)), values("spread_optimizer", False, True)
    )
    for mesh in _choices(given, (replicas | spread for replicas, spread in meshes)):
        placements: list[Changes] = [{}]
        if mesh.estimate.padding > _SOME_PADDING:
            placements += [{"cut_experts": True}, {"whole_tensors": True}]
        for placement, strategy, checkpointing in itertools.product(
            placements, values("strategy", *STRATEGIES), values("checkpointing", False, True)
        ):
            yield mesh.changes | placement | strategy | checkpointing


def _replica_counts(options: Options) -> list[int]:
    """Those that give each replica whole nodes, where either number is a power of two."""
    nodes, rest = divmod(options.world_size, options.gpus_per_node)
    powers = [1 << shift for shift in range(nodes.bit_length()) if nodes % (1 << shift) == 0]
    return [1] if rest else sorted({*powers, *(nodes // each for each in powers)})


def _against_padding(given: Estimate) -> list[Choice]:
    def cures(changes: Iterable[Changes]) -> Iterator[Choice]:
        for each in _choices(given, changes):
            is_cure = not each.estimate.is_heavily_padded and each.estimate.padding < given.padding
            if is_cure and (each.estimate.fits or each.estimate.needed < given.needed):
                yield each

    options = given.options
    ladders: list[list[Changes]] = [
        [{"cut_experts": True}],
        [{"whole_tensors": True}],
        [{"max_lanes": lanes} for lanes in range((options.max_lanes or 2) + 1, MOST_LANES + 1)],
        [{"block_size": (options.block_size or 0) >> shift} for shift in range(1, 8)],
        [{"replicas": count} for count in _replica_counts(options) if count > options.replicas],
    ]
    return [cure for ladder in ladders for cure in itertools.islice(cures(ladder), 1)]


def _savings(given: Estimate, start: Choice) -> list[Choice]:
    """Each single change that saves memory on top of `start`."""
    options = start.estimate.options
    changes: list[Changes] = [
        {"strategy": "zero3"},
        {"spread_optimizer": True},
        {"replicas": 1},
        {"cut_experts": True},
        {"shard_embedding": True},
        {"cpu_offload": True},
    ]
    if start.estimate.padding > _SOME_PADDING:
        changes.append({"whole_tensors": True})
    if options.optimizer == "adamw":
        changes.append({"optimizer": "adamw8bit"})
    if options.seq_len:
        changes += [{"checkpointing": True}, {"micro_batch": 1}]
    limit = start.estimate.needed * (1 - _LEAST_SAVING)
    choices = _choices(given, (start.changes | each for each in changes))
    return [each for each in choices if each.estimate.needed <= limit]


def _combined(given: Estimate) -> Iterator[Choice]:
    """Adds the largest saving until the model fits. Offload is slow, so it comes last."""
    choice = Choice({}, given)
    while savings := _savings(given, choice):
        choice = min(savings, key=lambda e: (e.estimate.options.cpu_offload, e.estimate.needed))
        if choice.estimate.fits:
            yield _pruned(given, choice)
            return


def _pruned(given: Estimate, choice: Choice) -> Choice:
    """Drops the changes that a later one has made needless."""
    for name in choice.changes:
        rest = {key: value for key, value in choice.changes.items() if key != name}
        choice = next((each for each in _choices(given, [rest]) if each.estimate.fits), choice)
    return choice


def _expert_parallelism(given: Estimate) -> Iterator[Choice]:
    """A block is gathered whole, so only this helps if its experts are too large for a device."""
    options = given.options
    if not given.model.has_stacks:
        return iter(())
    most = math.gcd(options.shards // options.expert_parallel, *given.model.expert_counts)
    factors = [each for each in range(2, most + 1) if most % each == 0][:_MOST_DEGREES]
    return _first_fit(given, [{"expert_parallel": options.expert_parallel * n} for n in factors])


def _more_ranks(given: Estimate) -> Iterator[Choice]:
    sizes = [given.options.world_size << shift for shift in range(1, _MOST_DOUBLINGS + 1)]
    return _first_fit(given, [{"world_size": size} for size in sizes if size <= MAX_RANKS])


def _first_fit(given: Estimate, ladder: list[Changes]) -> Iterator[Choice]:
    """The first of these changes that fits, with cut experts or checkpointing if it needs them."""
    extras: list[Changes] = [{}, {"cut_experts": True}]
    if given.options.seq_len:
        extras += [each | {"checkpointing": True} for each in extras]
    choices = _choices(given, (each | extra for each in ladder for extra in extras))
    return itertools.islice((each for each in choices if each.estimate.fits), 1)


def _choices(given: Estimate, candidates: Iterable[Changes]) -> Iterator[Choice]:
    """Those of the candidates that this model can run."""
    model = given.model
    for candidate in candidates:
        changes = {k: v for k, v in candidate.items() if v != getattr(given.options, k)}
        options = dataclasses.replace(given.options, **changes)
        owner_steps = len(model.units) * options.shards * options.spread
        if not (
            options.contradiction()
            or options.block_size == 0
            or (options.cut_experts and not model.has_stacks)
            or (options.shard_embedding and not model.has_own_embedding)
            or (options.whole_tensors and changes and owner_steps > _MOST_OWNER_STEPS)
        ):
            yield Choice(changes, given.under(options))
