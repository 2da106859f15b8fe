"""Every private PyTorch name and version difference that this package relies on."""

# ruff: noqa: E402 (the check must come before the imports that could fail)

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm.torch_support import require_names

require_names(
    "mfsdp-reshard",
    """
    torch._C._construct_storage_from_data_pointer
    torch._C._distributed_c10d.Backend.Options._timeout
    torch._C._distributed_c10d.HashStore
    torch._C._distributed_c10d.PrefixStore
    torch._C._distributed_c10d.Store
    torch._C._distributed_c10d.TCPStore
    torch._C._distributed_c10d._DistributedBackendOptions
    torch._C._dynamo.guards.TensorGuards
    torch._foreach_copy_
    torch.distributed.Backend._plugins
    torch.distributed.ProcessGroup._device_types
    torch.distributed.ProcessGroup._get_backend
    torch.distributed.ProcessGroup._register_backend
    torch.distributed.ProcessGroup._set_default_backend
    torch.distributed.ProcessGroupGloo._Options._devices
    torch.distributed.ProcessGroupGloo._Options._threads
    torch.distributed._functional_collectives.AsyncCollectiveTensor
    torch.distributed._shard.sharded_tensor.api.ShardedTensor
    torch.distributed.distributed_c10d._world.pg_backend_config
    torch.distributed.distributed_c10d._world.pg_group_ranks
    torch.distributed.distributed_c10d._world.pg_map
    torch.distributed.tensor.DTensor._local_tensor
    torch.distributed.tensor.DTensor._spec
    torch.distributed.tensor._dtensor_spec.DTensorSpec.shard_order
    torch.distributed.tensor.placement_types._StridedShard
    """,
)

from torch._C._distributed_c10d import (
    HashStore,
    PrefixStore,
    Store,
    TCPStore,
    _DistributedBackendOptions,
)
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = [
    "AsyncCollectiveTensor",
    "PrefixStore",
    "ShardedTensor",
    "Store",
    "StridedShard",
    "TCPStore",
]

copy_each = torch._foreach_copy_


@contextlib.contextmanager
def without_step_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """The optimizer's own. Those for all optimizers still run."""
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    hooks = {name: vars(optimizer)[name] for name in names if name in vars(optimizer)}
    try:
        vars(optimizer).update({name: {} for name in hooks})
        yield
    finally:
        vars(optimizer).update(hooks)


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Like `to_local`, without its cost or its node in the autograd graph."""
    return tensor._local_tensor


def local_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each DTensor's `local_tensor`, and each other tensor itself."""
    wrappers = _dtensor_types(tensors)
    return [each._local_tensor if type(each) in wrappers else each for each in tensors]  # type: ignore[attr-defined]


def specs(tensors: Sequence[torch.Tensor]) -> list[object]:
    """A DTensor gets a new spec whenever its layout changes. Other tensors have None."""
    wrappers = _dtensor_types(tensors)
    return [each._spec if type(each) in wrappers else None for each in tensors]  # type: ignore[attr-defined]


def _dtensor_types(values: Sequence[object]) -> set[type]:
    return {kind for kind in set(map(type, values)) if issubclass(kind, DTensor)}


def metadata_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether its arguments have these tensors' types, devices, dtypes, shapes and strides.

    This is the compiler's guard, which is many times faster than Python, and keeps no tensor.
    """
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check
    return check


def borrow(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    """A tensor on the same memory that does not keep it alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, nbytes
    )
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, 0, tensor.shape, tensor.stride())


def shards_left_to_right(tensor: DTensor) -> bool:
    """Whether mesh dimensions that split one tensor dimension do so in the mesh's order."""
    spec: Any = tensor._spec
    if any(isinstance(placement, StridedShard) for placement in spec.placements):
        return True  # The placements themselves then spell out the order.
    orders = [list(entry.mesh_dims) for entry in spec.shard_order or ()]
    return all(order == sorted(order) for order in orders)


def spec_key(tensor: DTensor) -> tuple[Any, ...]:
    """Equal for live DTensors that are laid out alike; much faster to compare than their specs."""
    spec = tensor._spec
    return id(spec.mesh), spec.placements, spec.shard_order, tensor.shape


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in c10d._world.pg_map


def native_device_types(group: dist.ProcessGroup) -> set[str]:
    """The accelerators that `group` sends from directly. Gloo sends only from the CPU."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return {device for device, transport in pairs if device != "cpu" and transport != "gloo"}


def abort(group: dist.ProcessGroup, device: torch.device) -> None:
    """End the operations that the group has on `device`. It can carry no more."""
    group._get_backend(device).abort()


def wrap_gloo(group: dist.ProcessGroup, backend: Any) -> dist.ProcessGroup:
    """A process group around a gloo `backend` for the same ranks, which torch's registry lacks."""
    private = dist.ProcessGroup(HashStore(), group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    private._set_default_backend(gloo)
    private._register_backend(torch.device("cpu"), gloo, backend)
    # All that point-to-point calls look up about a group.
    c10d._world.pg_group_ranks[private] = dict(c10d._world.pg_group_ranks[group])
    return private


def forget_private_group(private: dist.ProcessGroup) -> None:
    c10d._world.pg_group_ranks.pop(private, None)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(torch.device(group._device_types[0]))
    timeout: timedelta = backend.options._timeout
    return timeout


def joinable_transport(group: dist.ProcessGroup) -> str | None:
    """The group's accelerator and its transport, as in "cuda:nccl", if a joint group can use it."""
    for pair in dist.get_backend_config(group).split(","):
        device, transport = pair.split(":")
        plugin = dist.Backend._plugins.get(transport.upper())
        is_known = transport == "nccl" or (plugin is not None and plugin.extended_api)
        if is_known and device in native_device_types(group):
            return pair
    return None


def new_joint_group(
    store: Store, rank: int, size: int, timeout: timedelta, transport: str | None
) -> dist.ProcessGroup:
    """A process group of ranks from several worlds, for the control group and an accelerator.

    Torch's own constructor would split it from this job's world, and upset later groups' names.
    """
    group, kinds = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType
    # A group's timeout is its backends'. This one has no peers, and carries nothing.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = timeout, 1
    options._devices = [gloo.create_device("127.0.0.1")]
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo(HashStore(), 0, 1, options))
    group._set_default_backend(kinds.GLOO)
    if transport is not None:
        device, name = transport.split(":")
        backend = _new_backend(name, PrefixStore(device, store), rank, size, timeout)
        kind = kinds.NCCL if name == "nccl" else kinds.CUSTOM
        group._register_backend(torch.device(device), kind, backend)
    # Without gloo here, the control group listens where the store's host can reach it.
    config = c10d._world.pg_backend_config[group] = transport or "cpu:none"
    c10d._world.pg_map[group] = (config, store)
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


def end_joint_group(group: dist.ProcessGroup) -> None:
    for device in group._device_types:
        if device.type != "cpu":
            abort(group, device)
    world = c10d._world
    for registry in (world.pg_backend_config, world.pg_map, world.pg_group_ranks):
        registry.pop(group, None)


def _new_backend(name: str, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    if name == "nccl":
        nccl: Any = dist.ProcessGroupNCCL
        settings = nccl.Options()
        settings._timeout = timeout
        return nccl(store, rank, size, settings)
    options: Any = _DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = store, rank, size
    options.timeout, options.group_id = timeout, "mfsdp weight sync"
    return dist.Backend._plugins[name.upper()].creator_fn(options, None)
