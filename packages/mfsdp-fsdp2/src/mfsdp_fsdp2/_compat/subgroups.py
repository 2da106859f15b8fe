"""Process groups that only their own ranks create, without disturbing the user's.

Torch names a group after the number of groups that this process has made, and ranks find each
other by that name. If `dist.new_group` made ours, ranks that shard nothing (another pipeline
stage, say) would fall behind in that count, and the user's next group or mesh would hang. So we
choose the names of our groups, and keep them out of torch's count.
"""

from __future__ import annotations

import collections
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from mfsdp_comm.control import fresh_store
from torch.distributed import distributed_c10d

_c10d: Any = distributed_c10d
_PREFIX = "mfsdp-"
# For each default group, how many of our groups share each stem of a name.
_counts: weakref.WeakKeyDictionary[Any, collections.Counter[str]] = weakref.WeakKeyDictionary()


class _GroupNames(dict[dist.ProcessGroup, str]):
    """Torch's table of groups, whose length is the count in older releases.

    Our groups must be in it, since torch shuts down, aborts and profiles the groups that it lists.
    """

    def __len__(self) -> int:
        return sum(not name.startswith(_PREFIX) for name in list(self.values()))


def new_subgroup(parent: dist.ProcessGroup, ranks: Sequence[int]) -> dist.ProcessGroup:
    """A group of these global ranks, with the transports of `parent`. Collective among them."""
    members = sorted(ranks)
    world: Any = dist.group.WORLD
    backend = dist.Backend(dist.get_backend(parent))
    name, timeout = _next_name(parent, members), _c10d._get_default_timeout(backend)
    index, store = members.index(world.rank()), _c10d._get_default_store()
    if backend != "fake":  # which has no peers to meet
        # After a restart, the store may still hold the last attempt's addresses under this name.
        store = fresh_store(_c10d.PrefixStore(name, store), index, members, timeout.total_seconds())
    if not isinstance(_c10d._pg_names, _GroupNames):
        _c10d._pg_names = _GroupNames(_c10d._pg_names)
    # While the world is bound to a device, torch splits its communicator, which takes every rank.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group: dist.ProcessGroup = _c10d._new_process_group_helper(
            len(members), index, members, backend, store, name, timeout=timeout, device_id=device
        )[0]
    finally:
        if device is not None:
            world.bound_device_id = device
    _c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(members)}
    return group


def _next_name(parent: dist.ProcessGroup, members: list[int]) -> str:
    """Depends only on calls that all the members have made."""
    # Threads with different parents may call in any order, so each parent has its own names.
    is_shared = set(members) <= set(dist.get_process_group_ranks(parent))
    stem = hashlib.sha256(f"{parent.group_name if is_shared else ''}{members}".encode()).hexdigest()
    counts = _counts.setdefault(dist.group.WORLD, collections.Counter())
    counts[stem] += 1
    return f"{_PREFIX}{stem[:32]}-{counts[stem]}"
