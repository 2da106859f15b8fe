"""The parameters that `fully_shard` sees, after tensor parallelism, expert parallelism and LoRA."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._integers import Shape
from .._readers.models import ROOT, split_into_units
from . import roles
from .options import ALL_LINEAR, Options


class Parameter(NamedTuple):
    name: str  # within its unit
    shape: Shape
    role: roles.Projection | None = None
    is_expert: bool = False
    is_frozen: bool = False
    is_hidden_matrix: bool = False  # which Muon trains


Unit = tuple[Parameter, ...]

# For these, PEFT also adapts the stacked experts or the router of some families.
_REACH_EXPERTS = {ALL_LINEAR, "gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


class Model:
    """A model's units, after the options that change the parameters themselves."""

    def __init__(
        self, shapes: Mapping[str, Shape], config: Mapping[str, Any], options: Options
    ) -> None:
        self.shapes, self.config = shapes, config
        units = split_into_units(shapes)
        self.embedding = roles.find_embedding(units.get(ROOT, {}))
        self.blocks = [unit for unit in units if unit != ROOT]
        width = self.embedding.width if self.embedding else 0
        self._targets = {each.strip() for each in options.lora_targets.split(",")}
        self._matched: set[str] = set()
        self.units: dict[str, Unit] = {}
        for unit, members in units.items():
            parameters = _cut(_described(unit, members, width), options)
            if options.lora_rank:
                parameters = tuple(self._with_adapters(unit, parameters, options.lora_rank))
            self.units[unit] = parameters
        self._check(options)

    @functools.cached_property
    def expert_counts(self) -> set[int]:
        """How many experts its stacks hold, on one rank of expert parallelism."""
        return {each.shape[0] for unit in self.units.values() for each in unit if each.is_expert}

    @property
    def has_stacks(self) -> bool:
        return bool(self.expert_counts)

    @property
    def has_own_embedding(self) -> bool:
        """Whether the embedding can be a unit: a tied one must stay with the head."""
        return self.embedding is not None and not self.embedding.is_tied

    def units_for(self, options: Options) -> dict[str, Unit]:
        """In the order of the calls of `fully_shard`, which is that of forward but for the root."""
        if not options.shard_embedding or self.embedding is None:
            return self.units
        module = roles.module_of(self.embedding.name)
        own = tuple(each for each in self.units[ROOT] if each.name.startswith(f"{module}."))
        rest = tuple(each for each in self.units[ROOT] if each not in own)
        return {module: own, **self.units, ROOT: rest}

    def _with_adapters(self, unit: str, parameters: Unit, rank: int) -> Iterator[Parameter]:
        for each in parameters:
            yield each._replace(is_frozen=True)
            module = roles.module_of(each.name)
            path = f".{module}" if unit == ROOT else f".{unit}.{module}"
            found = {target for target in self._targets if path.endswith(f".{target}")}
            if unit != ROOT:
                found |= self._targets & {ALL_LINEAR}
            if found and roles.is_linear(each.name, each.shape):
                self._matched |= found
                outputs, inputs = each.shape
                for name, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                    yield Parameter(
                        f"{module}.lora_{name}.weight", shape, is_hidden_matrix=unit != ROOT
                    )

    def _check(self, options: Options) -> None:
        if options.lora_rank and self.has_stacks and self._targets & _REACH_EXPERTS:
            raise ValueError(
                "Adapters on stacked experts are not estimated. Name the attention's layers, as "
                "in --lora-targets q_proj,k_proj,v_proj,o_proj."
            )
        if options.lora_rank and (missing := sorted(self._targets - self._matched)):
            raise ValueError(
                f"--lora-targets names {missing[0][:100]!r}, but no linear layer has that name. "
                "Give the ends of modules' names, such as q_proj,v_proj."
            )
        if (options.expert_parallel > 1 or options.cut_experts) and not self.has_stacks:
            raise ValueError(
                "--expert-parallel and --cut-experts need experts that are stacked in tensors of "
                "three dimensions, and this model has none. If it has experts, pass config.json."
            )
        if options.shard_embedding and not self.has_own_embedding:
            raise ValueError("--shard-embedding needs an embedding that is not tied to the head.")
        if options.tensor_parallel > 1:
            self._check_tensor_parallel(options.tensor_parallel)

    def _check_tensor_parallel(self, ranks: int) -> None:
        roles_found = [each.role for unit in self.units.values() for each in unit if each.role]
        if self.embedding is None or not any(role.is_output for role in roles_found):
            raise ValueError(
                "--tensor-parallel needs a language model whose layers have the usual names, such "
                "as embed_tokens, o_proj and down_proj. Pass each rank's own shapes instead."
            )
        for key in "num_attention_heads", "num_key_value_heads":
            if isinstance(heads := self.config.get(key), int) and heads % ranks:
                raise ValueError(f'--tensor-parallel {ranks} must divide "{key}", {heads}.')


def _described(unit: str, shapes: Mapping[str, Shape], width: int) -> Unit:
    if unit == ROOT:
        return tuple(
            Parameter(
                name,
                shape,
                is_hidden_matrix=len(shape) == 2 and not roles.is_embedding_or_head(name),
            )
            for name, shape in shapes.items()
        )
    shapes = {name.removeprefix(f"{unit}."): shape for name, shape in shapes.items()}
    stacks = {name: shape for name, shape in shapes.items() if roles.is_stack(name, shape)}
    return tuple(
        Parameter(
            name,
            shape,
            roles.projection(name, shape, width),
            is_expert=name.removesuffix("_bias") in stacks,
            is_hidden_matrix=len(shape) == 2,
        )
        for name, shape in shapes.items()
    )


def _cut(parameters: Unit, options: Options) -> Unit:
    """One rank's piece of each: the blocks' inner widths are divided, and so are the experts."""
    if options.tensor_parallel == options.expert_parallel == 1:
        return parameters
    inner_dims = {}
    for each in parameters:
        if each.role and not each.role.is_shared:
            inner_dims[each.name] = each.role.inner_dim
            if not each.role.is_output:
                inner_dims[f"{roles.module_of(each.name)}.bias"] = 0
                inner_dims[f"{each.name}_bias"] = 1
    pieces = []
    for each in parameters:
        if each.name in inner_dims:
            each = _divided(each, inner_dims[each.name], options.tensor_parallel, "tensor")
        if each.is_expert:
            each = _divided(each, 0, options.expert_parallel, "expert")
        pieces.append(each)
    return tuple(pieces)


def _divided(parameter: Parameter, dim: int, ranks: int, kind: str) -> Parameter:
    shape = parameter.shape
    if dim >= len(shape) or shape[dim] % ranks:
        raise ValueError(
            f"--{kind}-parallel {ranks} must divide dimension {dim} of {parameter.name!r}, "
            f"whose shape is {shape}."
        )
    return parameter._replace(shape=(*shape[:dim], shape[dim] // ranks, *shape[dim + 1 :]))
