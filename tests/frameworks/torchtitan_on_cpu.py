"""Makes TorchTitan, written for GPUs and torch 2.15, run on CPU. Import it first.

Nothing of mfsdp is replaced.
"""

import types
from dataclasses import dataclass

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.nn.functional as F

# Only mixture-of-experts pipelines use these.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, None)

from torchtitan.tools import utils  # noqa: E402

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
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.distributed import utils as dist_utils  # noqa: E402
from torchtitan.models.common.attention import InnerAttention  # noqa: E402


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


def precision_policy(*, param_dtype_override_fn, **fields):
    assert param_dtype_override_fn is None
    return torch.distributed.fsdp.MixedPrecisionPolicy(**fields)


def stock_fully_shard(module, *, mesh, dp_mesh_dims=None, **options):
    """Before 2.14, `dp_mesh_dims` needs DTensors. Gloo has no scaled sum."""
    if dp_mesh_dims is not None:
        mesh = mesh[(*dp_mesh_dims.replicate_names, *dp_mesh_dims.shard_names)]
    torch.distributed.fsdp.fully_shard(module, mesh=mesh, **options)
    for each in module if isinstance(module, list) else [module]:
        each.set_force_sum_reduction_for_comms(True)


fsdp.MixedPrecisionPolicy = precision_policy
fsdp.fully_shard = stock_fully_shard
dist_utils.set_pg_timeouts = lambda **arguments: None
# It ends with a two-second sleep.
trainer.time = types.SimpleNamespace(perf_counter=trainer.time.perf_counter, sleep=lambda _: None)
