"""A zero-copy drop-in for PyTorch's `fully_shard`."""

# These are torch's own, so that a script can take everything from one import.
from mfsdp_comm import MXFP8, BlockFP8
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
)

from . import optim
from ._attach import attach
from ._full_parameters import full_parameters, unshard_model
from ._fully_shard import fully_shard
from ._module import register_fsdp_forward_method
from ._release import release_memory
from ._safetensors import load_safetensors, save_safetensors
from ._state.quantize import Quantize
from ._summary import summary
from ._switch import enable

__all__ = [
    "MXFP8",
    "BlockFP8",
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "Quantize",
    "attach",
    "enable",
    "full_parameters",
    "fully_shard",
    "load_safetensors",
    "optim",
    "register_fsdp_forward_method",
    "release_memory",
    "save_safetensors",
    "summary",
    "unshard_model",
]
