"""Sharded tensors: DTensors with uneven rows that behave as the whole tensor would."""

from . import elementwise, gathering, reductions, stock_api, views  # noqa: F401 (they register handlers)
from .averaging import DIVIDE_FACTOR, average_stock_gradients
from .bounds import Bounds
from .collectives import as_bytes, broadcast_first
from .deferral import defer, resume
from .memory_format import memory_format_of, strides_in
from .placements import stock_sharding
from .sharding import EVEN_CURE, Cut, Sharding
from .tensor import (
    ShardedDTensor,
    any_sharding_of,
    become,
    make_dtensor,
    shard_like,
    sharding_of,
    user_attributes,
)
from .unpickled import check_loaded

__all__ = [
    "DIVIDE_FACTOR",
    "EVEN_CURE",
    "Bounds",
    "Cut",
    "ShardedDTensor",
    "Sharding",
    "any_sharding_of",
    "as_bytes",
    "average_stock_gradients",
    "become",
    "broadcast_first",
    "check_loaded",
    "defer",
    "make_dtensor",
    "memory_format_of",
    "resume",
    "shard_like",
    "sharding_of",
    "stock_sharding",
    "strides_in",
    "user_attributes",
]
