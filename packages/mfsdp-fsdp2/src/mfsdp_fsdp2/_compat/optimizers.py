"""Torch's own optimizer arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import _muon

# Torch's own arithmetic, so that our Muon equals the installed one.
newton_schulz: Callable[..., torch.Tensor] = _muon._zeropower_via_newtonschulz
adjust_muon_lr: Callable[[float, str | None, torch.Size], float] = _muon._adjust_lr
# Raises on a CPU. On an accelerator it fails in the stream, and the host does not wait.
assert_without_sync: Callable[[torch.Tensor, str], None] = torch._assert_async
# `Optimizer.load_state_dict` calls this with each parameter and each tensor of its saved state.
cast_loaded_state: Any = torch.optim.Optimizer._process_value_according_to_param_policy


def chained_schedulers(scheduler: Any) -> Any:
    """Those inside a ChainedScheduler or a SequentialLR."""
    return getattr(scheduler, "_schedulers", ())
