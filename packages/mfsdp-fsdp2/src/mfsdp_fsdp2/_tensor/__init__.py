"""Sharded tensors: DTensors with uneven rows that behave as the whole tensor would."""

from . import elementwise, gathering, reductions, views  # noqa: F401 (they register handlers)
from .bounds import Bounds
from .sharding import Cut, Sharding, as_bytes, broadcast_first, stock_cut
from .tensor import ShardedDTensor, shard_like, sharding_of, user_attributes

__all__ = [
    "Bounds",
    "Cut",
    "ShardedDTensor",
    "Sharding",
    "as_bytes",
    "broadcast_first",
    "shard_like",
    "sharding_of",
    "stock_cut",
    "user_attributes",
]
