"""Makes TorchTitan, which is written for GPUs, run on CPU. Import it first.

Only the device is replaced, with the kernels and collectives that a CPU lacks.
"""

import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
    synchronize=lambda: None,
)

from torchtitan import trainer  # noqa: E402
from torchtitan.models.common.attention import InnerAttention  # noqa: E402
from torchtitan.models.common.attention.cp_attention import UlyssesInnerAttention  # noqa: E402
from torchtitan.models.common.linear import GroupedLinear  # noqa: E402


class CausalAttention(InnerAttention):
    """TorchTitan's own kernels have no backward on CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **metadata):
        heads = [each.transpose(0, 1).unsqueeze(0) for each in (q_THK, k_THK, v_THV)]
        options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(*heads, **options)[0].transpose(0, 1)


class ContextParallelAttention(UlyssesInnerAttention, CausalAttention):
    """TorchTitan's exchange of tokens for heads, around that kernel."""

    @dataclass(kw_only=True, slots=True)
    class Config(UlyssesInnerAttention.Config, CausalAttention.Config):
        pass


def grouped_mm(self, *, input_RI, weight_EOI, offsets_E):
    """In float32, where the GPU's kernel needs bfloat16, whose rounding would hide small faults."""
    *groups, padding = input_RI.float().tensor_split(offsets_E.tolist())
    products = [rows @ weight.float().T for rows, weight in zip(groups, weight_EOI, strict=True)]
    return torch.cat([*products, padding.new_zeros(len(padding), weight_EOI.size(1))])


@torch.library.impl("aten::mm.dtype", "cpu")
def mm_into_wider_dtype(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


@torch.library.impl("aten::addmm.dtype_out", "cpu")
def addmm_into_wider_dtype(addend, left, right, out_dtype, *, out, **factors):
    return torch.addmm(addend, left.to(out_dtype), right.to(out_dtype), out=out, **factors)


def all_to_all(outputs, inputs, group):
    """Gloo exchanges uneven parts only within one tensor."""
    sizes = [list(map(len, parts)) for parts in (outputs, inputs)]
    received = torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def set_gradient_divide_factor(module, factor, stock=FSDPModule.set_gradient_divide_factor):
    """Gloo has no scaled sum."""
    stock(module, factor)
    module.set_force_sum_reduction_for_comms(True)


GroupedLinear._grouped_mm = grouped_mm
dist.all_to_all = all_to_all
FSDPModule.set_gradient_divide_factor = set_gradient_divide_factor
# It ends with a two-second sleep.
trainer.time = types.SimpleNamespace(perf_counter=trainer.time.perf_counter, sleep=lambda _: None)
