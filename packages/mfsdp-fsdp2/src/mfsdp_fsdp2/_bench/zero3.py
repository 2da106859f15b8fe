"""DeepSpeed's ZeRO-3 as a peer on CPUs. Only its ranks import DeepSpeed, which is optional."""

import importlib
import importlib.util
import os
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm.bench_support import Cluster

from .llama import Block
from .workloads import Workload

# About one block of the widest CPU workload. DeepSpeed's default buckets suit far larger models:
# here they are no faster, and would count against its memory.
_BUCKET_NUMEL = 3_200_000
_CONFIGURATION = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,  # No other engine clips.
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": _BUCKET_NUMEL,
        "stage3_prefetch_bucket_size": _BUCKET_NUMEL,
        # Shard every parameter and gather a block at a time, as the other engines do. By default
        # small parameters are gathered one by one, which more than doubles many-small's step.
        "stage3_param_persistence_threshold": 0,
        "leaf_module": {"classes": [f"{Block.__module__}.{Block.__name__}"]},
    },
}


def is_comparable(workload: Workload, cluster: Cluster) -> bool:
    return workload.device == "cpu" and not workload.bf16 and not cluster.is_fake


def is_installed(cluster: Cluster) -> bool:
    """On every host, since all must run the same engines."""
    return all(cluster.gather([importlib.util.find_spec("deepspeed") is not None]))


def initialize(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    """Return DeepSpeed's engine for `model`, on the default process group."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ.setdefault("LOCAL_RANK", str(dist.get_rank()))
    # DeepSpeed calls two collectives by their old names, and torch would warn at every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout, where our JSON goes.
        deepspeed = importlib.import_module("deepspeed")
        # It would compile this all-reduce at start-up, and only inference uses it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=_CONFIGURATION)
    return engine
