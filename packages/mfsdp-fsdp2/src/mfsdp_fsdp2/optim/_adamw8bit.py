"""AdamW with block-wise 8-bit state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import _compat as compat
from .._tensor import check_loaded
from ._adamw_step import AdamWStep, check_adamw_options
from ._blocks import Blocks
from ._local import (
    StateMetadata,
    checked_sharding,
    describe,
    evaluate,
    local_gradient,
    local_state,
    local_weight,
)
from ._moment_codes import Coded

# The dtypes of each moment's codes and scales. Checkpoints hold these names.
_MOMENTS = {
    "exp_avg": (torch.int8, torch.float32),
    "exp_avg_sq": (torch.uint8, torch.int32),
    "max_exp_avg_sq": (torch.uint8, torch.int32),
}


class AdamW8bit(Optimizer):
    """`torch.optim.AdamW` in about a quarter of the memory, with the same arguments.

    Each moment takes one byte per element and one scale per `block_size` elements of a row.
    Vectors and scalars keep fp32 moments. Given the same gradients, the results are the same at
    any world size and under any placement. A step does not communicate.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        block_size: int = 256,
    ) -> None:
        _refuse_kernel_options(
            {
                "foreach": foreach,
                "capturable": capturable,
                "differentiable": differentiable,
                "fused": fused,
            }
        )
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "block_size": block_size,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    @compat.never_compiled  # fused kernels would round differently at each world size
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Like torch's, but codes and scales are not cast to the parameter's dtype."""
        with (
            self.register_load_state_dict_pre_hook(_hide_tensors),
            self.register_load_state_dict_post_hook(_reveal_tensors, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _update(self, parameter: torch.Tensor, group: Mapping[str, Any]) -> None:
        state = self.state[parameter]
        weight, gradient = local_weight(parameter), local_gradient(parameter)
        blocks = _blocks_of(parameter, group)
        moments, scales = _local_moments(parameter, state, group, blocks)
        state["step"] = state.get("step", torch.zeros((), dtype=torch.int64, device="cpu")) + 1
        step = AdamWStep(group, int(state["step"]))
        if blocks is None:
            step.run(weight, gradient, moments)
        elif weight.numel():
            dense = weight.contiguous()
            for values, their_scales in blocks.chunks(
                [dense, gradient.contiguous(), *moments], scales
            ):
                step.run_coded(values[0], values[1], list(map(Coded, values[2:], their_scales)))
            weight.copy_(dense)


def _check_group(group: Mapping[str, Any]) -> None:
    check_adamw_options(group)
    _refuse_kernel_options(group)
    if type(group["block_size"]) is not int or group["block_size"] < 1:
        raise ValueError(f"block_size must be a positive integer, not {group['block_size']!r}.")
    for index, parameter in enumerate(group["params"]):
        if parameter.is_complex():
            raise ValueError(
                f"AdamW8bit cannot train {describe(group, index)}, which is complex. "
                "Give it to torch.optim.AdamW."
            )
        if parameter.requires_grad:
            _blocks_of(parameter, group)


def _refuse_kernel_options(options: Mapping[str, Any]) -> None:
    for name in ("foreach", "capturable", "differentiable", "fused"):
        if options.get(name):
            raise ValueError(f"AdamW8bit has no {name} implementation. Drop {name}=True.")


def _blocks_of(parameter: torch.Tensor, group: Mapping[str, Any]) -> Blocks | None:
    if parameter.ndim < 2:
        return None
    return Blocks(parameter.shape, checked_sharding(parameter), group["block_size"])


def _local_moments(
    parameter: torch.Tensor, state: dict[str, Any], group: Mapping[str, Any], blocks: Blocks | None
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The codes and the scales of each moment or, without blocks, its fp32 values."""
    names = list(_MOMENTS)[: 3 if group["amsgrad"] else 2]
    like = StateMetadata.like(parameter, torch.float32)
    device = parameter.device
    if blocks is None:
        return [local_state(state, name, like, device) for name in names], []
    codes, scales = [], []
    for name in names:
        code_dtype, scale_dtype = _MOMENTS[name]
        metadata = StateMetadata(blocks.scales_shape, scale_dtype, blocks.scales_sharding)
        codes.append(local_state(state, f"{name}_codes", like._replace(dtype=code_dtype), device))
        scales.append(local_state(state, f"{name}_scales", metadata, device))
    return codes, scales


@dataclass
class _Hidden:
    """Torch casts the tensors that it finds in loaded state, and leaves other objects alone."""

    value: Any


def _hide_tensors(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    if not all("block_size" in group for group in saved["param_groups"]):
        raise ValueError(
            "This state was not saved by mfsdp's AdamW8bit. Load it into the optimizer that "
            "saved it, or start AdamW8bit afresh."
        )
    for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(ours["params"], theirs["params"], strict=False):
            for value in saved["state"].get(key, {}).values():
                check_loaded(value, parameter)
    return {**saved, "state": {key: _Hidden(state) for key, state in saved["state"].items()}}


def _reveal_tensors(optimizer: Optimizer) -> None:
    states: dict[Any, Any] = optimizer.state
    states.update({key: dict(hidden.value) for key, hidden in states.items()})
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if state := states.get(parameter):
                for key, value in state.items():
                    if isinstance(value, torch.Tensor):
                        state[key] = value.to("cpu" if key == "step" else parameter.device)
                with torch.no_grad():  # checks the state, and cuts it like its parameter
                    _local_moments(parameter, state, group, _blocks_of(parameter, group))
