"""Refuses torchao's Adam optimizers on our parameters.

They compile their step and wrap their state as stock DTensors, both of which assume even shards.
"""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._tensor import ShardedDTensor


def watch_torchao() -> None:
    register_optimizer_step_pre_hook(_refuse_torchao)


def _refuse_torchao(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not any(base.__module__ == "torchao.optim.adam" for base in type(optimizer).__mro__):
        return
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if any(isinstance(each, ShardedDTensor) for each in parameters):
        raise TypeError(
            f"torchao's {type(optimizer).__name__} cannot train mfsdp's parameters, because it "
            "assumes that ranks hold even shards. Use mfsdp_fsdp2.optim.AdamW8bit."
        )
