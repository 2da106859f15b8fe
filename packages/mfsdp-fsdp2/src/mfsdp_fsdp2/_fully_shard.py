"""`fully_shard`: checks its arguments, and builds a unit."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from mfsdp_comm import Backend, BlockFormat
from mfsdp_layout import Placement
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard

from . import _compat as compat
from ._accelerate_guard import guard_accelerate
from ._device.mesh import DataParallel, default_mesh, open_mesh, split_dims
from ._module import sharded_class
from ._runtime.hooks import Hooks
from ._runtime.optimizer_hooks import watch_optimizers
from ._runtime.runtime import runtime_for
from ._setup.groups import shard_parameters
from ._setup.managed_modules import ManagedModules
from ._state.quantize import Quantize
from ._state.settings import Settings
from ._state.strategy import Strategy
from ._state.unit import Unit, units_in

_Modules = TypeVar("_Modules", bound="nn.Module | Sequence[nn.Module]")
_PRECISION_FIELDS = ("param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs")


def fully_shard(
    module: _Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    placement: Placement | Mapping[str, Placement] | None = None,
    backend: str | type[Backend] | None = None,
    strategy: Literal["zero1", "zero2", "zero3"] = "zero3",
    spread_optimizer: bool = False,
    quantize: BlockFormat | Quantize | None = None,
    max_lanes: int = 2,
    owner_cost: Callable[[str, tuple[int, ...]], float] | None = None,
    memory_budget: int | None = None,
    expert_lanes: bool = True,
) -> _Modules:
    """Shard the parameters of `module`, or of a list of modules, over the ranks of `mesh`.

    Call it on every rank, on the blocks first and then on the model, and build the optimizer
    afterwards. All ranks take the first rank's weights. The arguments up to `dp_mesh_dims` mean
    what they mean to `torch.distributed.fsdp.fully_shard`.

    Args:
        placement: What a rank boundary may not cut: `RowAtomic()` (the default),
            `BlockAtomic(rows)` or `TensorAtomic()`; `EvenChunks()` for FSDP2's own shards; or a
            dictionary of those by parameter name within `module`. `MFSDP_PLACEMENT=even` changes
            the default. Tensor subclasses with all-gather hooks always take `EvenChunks()`.
        backend: The communication backend's name. By default `MFSDP_BACKEND`, then
            `FSDP_ALL_GATHER_BACKEND`, then "auto".
        strategy: "zero3" gathers weights for each use. "zero2" keeps them gathered until they
            change. "zero1" also keeps gradients unreduced until something reads them.
        spread_optimizer: On a (replicate, shard) mesh, shard the main weights, gradients and
            optimizer state over all ranks rather than over each replica.
        quantize: Gather matrices as `MXFP8()` or `BlockFP8()`; `Quantize` adds options.
        max_lanes: How many buffers, and so collectives, a group may use to avoid padding.
        owner_cost: Balances the owners of `TensorAtomic` parameters, given a name and a shape.
            By default their sizes do; `optim.muon_cost` suits Muon.
        memory_budget: On the outermost module only: how many more bytes each rank may use, to
            gather less in backward. `summary` prints how they are spent.
        expert_lanes: While `max_lanes` is 2, let stacked experts take more lanes if two would pad
            them more than FSDP2 does.
    """
    mesh = mesh or default_mesh()
    opener = functools.partial(open_mesh, backend=backend, spread=spread_optimizer)
    with compat.NoGradGuard():
        dims = split_dims(mesh, dp_mesh_dims)
        main = opener(mesh, *dims, holds_parameters=dp_mesh_dims is not None)
    with runtime_for(main).claim(), compat.NoGradGuard():
        error = None
        try:
            modules = _outermost_modules(module)
            chosen, post_forward_size = _choose_strategy(
                strategy, spread_optimizer, reshard_after_forward, main
            )
            _check_policies(mp_policy, offload_policy)
            memory_budget = _checked_budget(memory_budget)
            if quantize is not None and not isinstance(quantize, Quantize):
                quantize = Quantize(quantize)
            settings = Settings(
                mp_policy,
                offload=isinstance(offload_policy, CPUOffloadPolicy),
                pin_memory=getattr(offload_policy, "pin_memory", False),
                strategy=chosen,
                backend=backend,
                post_forward_size=post_forward_size,
                quantize=quantize,
                max_lanes=None if expert_lanes and max_lanes == 2 else max_lanes,
                owner_cost=owner_cost,
                memory_budget=memory_budget,
            )
            managed = ManagedModules(modules, ignored_params or set())
            _refuse_inner_budgets(managed.children)
            locate = _locator(shard_placement_fn, main, functools.cache(opener))
            managed.plan(placement, locate, settings)
        except (ValueError, TypeError) as caught:
            error = caught
        main.control.raise_together(error, "fully_shard")
        options = {
            # A function prints differently on each rank. What it returned is compared below.
            "mp_policy": {name: getattr(mp_policy, name) for name in _PRECISION_FIELDS},
            "offload_policy": offload_policy,
            "reshard_after_forward": reshard_after_forward,
            "strategy": strategy,
            "max_lanes": max_lanes,
            "memory_budget": memory_budget,
            "expert_lanes": expert_lanes,
            "spread_optimizer": spread_optimizer,
            "quantize": settings.quantize and settings.quantize.format,
        }
        name = type(modules[0]).__name__
        description = [(f"{option} of {name}", repr(value)) for option, value in options.items()]
        cure = "Build and shard the same model on every rank."
        main.control.agree(description + managed.describe(), "fully_shard", cure)
        with_values = managed.names_with_values(main)
        managed.share_buffers(main, with_values)
        # A child's groups have all joined its own mesh's runtime already.
        meshes = [each.mesh for each in managed.children] + [p.mesh for p in managed.parameters]
        runtime = runtime_for(main, *meshes)
        arguments = (managed.parameters, with_values, settings, runtime.resources.owner_loads)
        groups = runtime.run(None, shard_parameters, *arguments)
    unit = Unit(modules, groups, main, settings, managed.ignored)
    runtime.renew_root(unit)
    for child in managed.children:
        runtime.renew_root(child)
        child.place(child.name, unit)
    Hooks(unit).attach(modules, managed.modules)
    for each in modules:
        plain: type = type(each)
        each.__class__ = sharded_class(plain)
    for each in unit.stock_roots:
        compat.nest_stock(each)
    watch_optimizers()
    guard_accelerate()
    if memory_budget:  # now, so that `summary` knows the plan before the first forward
        units = [inner for each in modules for inner in units_in(each)]
        runtime.run(unit.root, unit.root.compare_nodes, unit, units)
    return module


vars(fully_shard)["state"] = compat.fully_shard_state


def _outermost_modules(module: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)) and (
        type(module).forward is nn.Module.forward
    ):
        raise ValueError(
            f"A {type(module).__name__} has no forward to gather around. Shard each of its "
            "members, or pass them as a list."
        )
    modules: list[Any] = list(module) if isinstance(module, (list, tuple)) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise ValueError(f"fully_shard takes a module or a list of modules, not {module!r}.")
    if len(modules) > 1:
        inner = {child for each in modules for child in each.modules() if child is not each}
        modules = [each for each in dict.fromkeys(modules) if each not in inner]
    for each in filter(compat.is_managed_by_torch, modules):
        raise ValueError(
            f"This {type(each).__name__} is already managed by DDP, replicate or torch's "
            "fully_shard. Apply only one of them to a module."
        )
    return modules


def _choose_strategy(
    name: str, spread_optimizer: bool, value: bool | int | None, mesh: DataParallel
) -> tuple[Strategy, int | None]:
    """`value` is reshard_after_forward. Also returns how many ranks it reshards to, if not all."""
    strategy = Strategy.named(name, spread_optimizer)
    if name != "zero3":
        if value is not None and value is not False:
            raise ValueError(
                f"strategy={name!r} keeps weights gathered, which contradicts "
                f"reshard_after_forward={value!r}. Drop one of the two."
            )
        return strategy, None
    if value is None:
        return strategy, None
    if isinstance(value, bool):
        return strategy.with_reshard_after_forward(value), None
    shards = mesh.count(mesh.shard_dims)
    if not isinstance(value, int) or value < 1 or shards % value:
        raise ValueError(
            f"reshard_after_forward must be a bool or a divisor of the {shards} ranks on the shard "
            f"axis, not {value!r}."
        )
    return strategy.with_reshard_after_forward(value > 1), value if 1 < value < shards else None


def _check_policies(precision: MixedPrecisionPolicy, offload: OffloadPolicy) -> None:
    if not isinstance(precision, MixedPrecisionPolicy):
        raise ValueError(f"mp_policy must be a MixedPrecisionPolicy, not {precision!r}.")
    known = {*_PRECISION_FIELDS, "param_dtype_override_fn"}
    for field in dataclasses.fields(precision):
        if field.name not in known and getattr(precision, field.name) != field.default:
            raise ValueError(f"mfsdp does not support MixedPrecisionPolicy.{field.name} yet.")
    if type(offload) not in (OffloadPolicy, CPUOffloadPolicy):
        raise ValueError(f"offload_policy must be OffloadPolicy or CPUOffloadPolicy: {offload!r}.")


def _checked_budget(budget: Any) -> int | None:
    if budget is None:
        return None
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if not is_number or not budget >= 0 or budget % 1 != 0:
        raise ValueError(
            f"memory_budget must be a whole number of bytes, 0 or more, such as 8 << 30 for "
            f"8 GiB; got {budget!r}."
        )
    return int(budget)


def _refuse_inner_budgets(children: Sequence[Unit]) -> None:
    for child in children:
        if child.settings.memory_budget is not None:
            raise ValueError(
                f"memory_budget was given for {child.name}, which is now inside another sharded "
                "module. It covers a whole model, so pass it only to the outermost fully_shard."
            )


def _locator(
    choose: Callable[[nn.Parameter], Any] | None,
    main: DataParallel,
    opener: Callable[..., DataParallel],
) -> Callable[[nn.Parameter], tuple[DataParallel, int]]:
    """Reads what `shard_placement_fn` returns: None, a Shard, or one with a mesh of its own."""

    def locate(parameter: nn.Parameter) -> tuple[DataParallel, int]:
        mesh, choice = main, choose(parameter) if choose else None
        if (info := getattr(choice, "mesh_info", None)) is not None:
            choice = getattr(choice, "placement")  # noqa: B009
            if getattr(info, "spmd_mesh", None) is not None:
                dims = split_dims(info.spmd_mesh, info.dp_mesh_dims)
                mesh = opener(info.spmd_mesh, *dims, holds_parameters=True)
            else:
                shard, replicate = (
                    () if dim is None else (dim,)
                    for dim in (info.shard_mesh_dim, info.replicate_mesh_dim)
                )
                mesh = opener(info.mesh, shard, replicate, holds_parameters=False)
        if choice is not None and type(choice) is not Shard:
            raise ValueError(f"shard_placement_fn must return a Shard or None, not {choice!r}.")
        return mesh, 0 if choice is None else choice.dim

    return locate
