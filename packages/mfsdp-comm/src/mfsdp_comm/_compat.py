"""Every private PyTorch name and version difference that this package relies on."""

# ruff: noqa: E402 (the check must come before the imports that could fail)

from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm.torch_support import require_names

require_names(
    "mfsdp-comm",
    """
    torch._C._distributed_c10d.AllgatherOptions
    torch._C._distributed_c10d.Backend.Options._timeout
    torch._C._distributed_c10d.FileStore
    torch._C._distributed_c10d.PrefixStore
    torch._C._distributed_c10d.Store
    torch._C._distributed_c10d.TCPStore
    torch.distributed.ProcessGroup._device_types
    torch.distributed.ProcessGroup._get_backend
    torch.distributed.ProcessGroup._get_sequence_number_for_group
    torch.distributed.ProcessGroupGloo._Options._devices
    torch.distributed.ProcessGroupGloo._Options._threads
    torch.distributed.distributed_c10d._get_process_group_store
    torch.distributed.distributed_c10d._world.pg_map
    """,
)

from torch._C._distributed_c10d import AllgatherOptions, FileStore, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d as c10d

__all__ = ["FileStore", "PrefixStore", "Store", "TCPStore"]

COMPILER_MODULE = "torch._dynamo"

# Renamed in 2.13, where the old names warn.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)

# Collectives that no rank can leave before every rank of the group has entered.
_SYNCHRONIZING = frozenset(
    {"barrier", "monitored_barrier", "all_reduce", "all_to_all", "all_to_all_single"}
    | {"all_gather", "all_gather_into_tensor", "all_gather_single"}
    | {"reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"}
)


def transports(group: dist.ProcessGroup) -> dict[str, str]:
    """The group's transport for each device type, such as {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: transport for device_type, transport in pairs}


def is_fake(group: dist.ProcessGroup) -> bool:
    return str(dist.get_backend(group)) == "fake"


def can_coalesce(group: dist.ProcessGroup, device: torch.device) -> bool:
    return is_fake(group) or bool(group._get_backend(device).supports_coalescing)


def coalesced(
    group: Any, kind: str, wholes: list[torch.Tensor], shards: list[torch.Tensor], async_op: bool
) -> Any:
    """The call that torch's coalescing manager ends in.

    The manager itself is unsafe: after an exception it swallows the group's later collectives.
    """
    options: Any
    if kind == "all_gather":
        options, arguments = AllgatherOptions(), [wholes, shards]
        run = getattr(group, "all_gather_single_coalesced", None)
        run = run or group.allgather_into_tensor_coalesced
    elif kind == "reduce_scatter":
        options, arguments = dist.ReduceScatterOptions(), [shards, wholes]
        run = getattr(group, "reduce_scatter_single_coalesced", None)
        run = run or group.reduce_scatter_tensor_coalesced
    else:
        options, arguments = dist.AllreduceCoalescedOptions(), [wholes]
        run = group.allreduce_coalesced
    options.asyncOp = async_op
    work = run(*arguments, options)
    if work is not None and not async_op:  # Some transports leave this to the caller.
        work.wait()
    return work


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in c10d._world.pg_map


def timeout_seconds(group: dist.ProcessGroup) -> float:
    """The group's present timeout; frameworks shorten it after the first step."""
    for device in group._device_types:
        options = getattr(group._get_backend(torch.device(device)), "options", None)
        if options is not None:
            return float(options._timeout.total_seconds())
    return dist.constants.default_pg_timeout.total_seconds()


def store_of(group: dist.ProcessGroup) -> Store:
    return c10d._get_process_group_store(group)


def store_host(store: Store) -> str | None:
    """The host that serves `store`, if it is reached over the network."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def new_lazy_gloo(group: dist.ProcessGroup, store: Store, interface: str, address: str) -> Any:
    """A gloo backend for the ranks of `group`, which connects two ranks when both first use it.

    Torch's registry does not know it: `dist.new_group` would need the ranks outside `group`, or
    upset the names of later groups.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=timeout_seconds(group))
    options._threads = 1
    if interface or address:
        options._devices = [gloo.create_device(address, interface, lazy_init=True)]
    else:
        options._devices = [gloo.create_default_device(lazy_init=True)]
    return gloo(store, group.rank(), group.size(), options)


def blocking_group(frame: FrameType) -> dist.ProcessGroup | None:
    """The group for all of whose ranks a thread is waiting, given its innermost frame."""
    if frame.f_globals is not vars(c10d) or frame.f_code.co_name not in _SYNCHRONIZING:
        return None
    arguments = frame.f_locals
    return None if arguments.get("async_op") else arguments.get("group") or dist.group.WORLD


def collectives_issued(group: dist.ProcessGroup, device: torch.device | None = None) -> int:
    """How many operations this rank has issued on `group`; 0 if its transport does not count."""
    try:
        counter: Any = group if device is None else group._get_backend(device)
        return int(counter._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0
