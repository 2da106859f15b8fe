"""Keeps a module's features in the order that it gave them before.

TorchRec orders them by plan. A dense layer that reads `KeyedTensor.values()` would otherwise get
its inputs permuted, with no error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchrec import KeyedTensor

from . import _compat as compat

_ORDER = "_mfsdp_output_order"


def keep_output_order(old: Any, new: Any) -> None:
    order = vars(old).get(_ORDER) or compat.output_names(old)
    vars(new)[_ORDER] = order
    if order != compat.output_names(new):
        # Train pipelines call these directly, so a forward hook would be skipped.
        for method in ("compute_and_output_dist", "output_dist"):
            vars(new)[method] = partial(_in_order, getattr(new, method), order)


def _in_order(method: Callable[..., Any], order: list[str], *args: Any, **kwargs: Any) -> Any:
    awaitable = method(*args, **kwargs)
    awaitable.callbacks.append(partial(_reorder, order))
    return awaitable


def _reorder(order: list[str], output: Any) -> Any:
    if not isinstance(output, KeyedTensor):
        return {name: output[name] for name in order}
    features, dim = output.to_dict(), output.key_dim()
    columns = [features[name] for name in order]
    return KeyedTensor(order, [each.shape[dim] for each in columns], torch.cat(columns, dim), dim)
