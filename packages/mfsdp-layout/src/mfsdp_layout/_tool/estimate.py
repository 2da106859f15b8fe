"""All the figures of one model under one set of options, each computed when first asked for."""

import dataclasses
from functools import cached_property

from .activations import Activations, count_activations
from .groups import Groups, plan_groups
from .memory import Memory, Shards, device_memory, shards_by_rank
from .options import Options
from .parameters import Model
from .peak import Peak, find_peak
from .traffic import Transfer, list_transfers, step_seconds

# No layout or shard depends on these.
_SCHEDULE = {"strategy": "zero3", "checkpointing": False, "cpu_offload": False, "micro_batch": 1}


class _Sharded:
    """The slow part of an estimate, which many of the search's candidates share."""

    def __init__(self, model: Model, options: Options) -> None:
        self._options = options
        self.groups = plan_groups(model.units_for(options), options)

    @cached_property
    def fullest(self) -> Shards:
        return max(shards_by_rank(self.groups, self._options), key=sum)


class Estimate:
    def __init__(self, model: Model, options: Options, like: "Estimate | None" = None) -> None:
        self.model, self.options = model, options
        self._cache: dict[Options, _Sharded] = like._cache if like else {}
        self._per_token: Activations | None = like._per_token if like else None
        if options.seq_len and not like:
            self._per_token = count_activations(model, options)

    def under(self, options: Options) -> "Estimate":
        """For other options, but with the same LoRA and tensor parallelism."""
        if options.expert_parallel != self.options.expert_parallel:
            return Estimate(Model(self.model.shapes, self.model.config, options), options)
        return Estimate(self.model, options, self)

    @cached_property
    def _sharded(self) -> _Sharded:
        key = dataclasses.replace(self.options, **_SCHEDULE)  # type: ignore[arg-type]
        if key not in self._cache:
            self._cache[key] = _Sharded(self.model, key)
        return self._cache[key]

    @property
    def groups(self) -> Groups:
        return self._sharded.groups

    @property
    def shards(self) -> Shards:
        """On the fullest rank."""
        return self._sharded.fullest

    @property
    def host_bytes(self) -> int:
        """What CPU offload keeps in the host's memory for that rank."""
        return (sum(self.shards) - self.shards.cached_weights) * self.options.cpu_offload

    @cached_property
    def padding(self) -> float:
        """As a share of the parameters."""
        groups = [group for unit in self.groups.values() for group in unit]
        numel = sum(group.numel for group in groups)
        return sum(group.padded_numel for group in groups) / numel - 1 if numel else 0

    @property
    def is_heavily_padded(self) -> bool:
        return any(group.is_heavily_padded for unit in self.groups.values() for group in unit)

    @cached_property
    def memory(self) -> Memory:
        return device_memory(self.groups, self.shards, self.options)

    @property
    def needed(self) -> int:
        """The peak or, without a sequence length, the total without activations."""
        return self.peak.nbytes if self.options.seq_len else self.memory.total

    @property
    def fits(self) -> bool | None:
        usable = self.options.usable_bytes
        return None if usable is None else self.needed <= usable

    # The rest needs a sequence length.

    @property
    def activations(self) -> Activations:
        assert self._per_token is not None
        return self._per_token

    @cached_property
    def peak(self) -> Peak:
        return find_peak(self.groups, self.memory, self.activations, self.options)

    @cached_property
    def transfers(self) -> list[Transfer]:
        return list_transfers(self.groups, self.activations, self.options)

    @cached_property
    def seconds(self) -> float:
        return step_seconds(self.transfers, self.activations, self.options)
