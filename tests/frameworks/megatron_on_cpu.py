"""Makes Megatron-Core, which names CUDA throughout, run on CPU. Nothing of mfsdp is replaced."""

# ruff: noqa: E402

import contextlib
import queue
import types

import torch

# Before 0.21 Megatron names this as it is imported, though it never calls it. Torch 2.16 has none.
vars(torch.jit).setdefault("script", None)

from megatron.core import utils
from megatron.core.distributed import torch_fully_sharded_data_parallel as wrapper
from megatron.core.optimizer import clip_grads, optimizer
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import random
from megatron.core.transformer import utils as transformer_utils
from torch.distributed.device_mesh import DeviceMesh


class TorchOnCpu:
    """torch, as seen by a module that writes `device="cuda"`."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name in ("tensor", "zeros", "ones"):
            return lambda *args, device=None, **options: found(*args, **options)
        return found


wrapper.DeviceMesh = types.SimpleNamespace(
    from_group=lambda group, device_type: DeviceMesh.from_group(group, "cpu")
)
for module in (optimizer, clip_grads, utils, transformer_utils, schedules):
    module.torch = TorchOnCpu()
random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
random._get_cuda_rng_state = lambda *args, **options: torch.get_rng_state()
random._set_cuda_rng_state = lambda *args, **options: None
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.Tensor.cuda = lambda tensor: tensor
torch.compiler.set_stance("force_eager")  # Its fusions would need a C++ compiler.
# Only asynchronous saves need a queue that costs a process, and an import of torch, per rank.
with contextlib.suppress(ImportError):  # 0.20 dropped it
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()
