"""The command's options as one value, so that the search can vary them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._placement import BlockAtomic, Placement, RowAtomic, TensorAtomic

STRATEGIES = ("zero3", "zero2", "zero1")
OPTIMIZERS = ("adamw", "adamw8bit", "muon", "momentum", "sgd")
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp32": 4, "bf16": 2, "fp16": 2}
ALL_LINEAR = "all-linear"
# Left for what no tensor accounts for: the CUDA context, NCCL's buffers and fragmentation.
RESERVE_PERCENT = 10


@dataclass(frozen=True)
class Options:
    """How the model is trained. Each field has the name of its flag."""

    world_size: int
    device_gib: float | None = None
    gpus_per_node: int = 8
    network_gbit: float = 400

    seq_len: int | None = None
    micro_batch: int = 1
    accumulate: int = 1
    checkpointing: bool = False
    implementation: str | None = None
    active_experts: int | None = None

    master_dtype: str = "float32"
    compute_dtype: str = "bfloat16"
    reduce_dtype: str = "bfloat16"
    optimizer: str = "adamw"
    lora_rank: int | None = None
    lora_targets: str = ALL_LINEAR
    frozen_dtype: str = "bfloat16"

    strategy: str = "zero3"
    replicas: int = 1
    spread_optimizer: bool = False
    tensor_parallel: int = 1
    expert_parallel: int = 1
    block_size: int | None = None
    whole_tensors: bool = False
    cut_experts: bool = False
    max_lanes: int | None = None
    shard_embedding: bool = False
    cpu_offload: bool = False

    def contradiction(self) -> str | None:
        """Why these options cannot run together, if they cannot."""
        if self.block_size and self.whole_tensors:
            return "Pass --block-size or --whole-tensors, not both."
        if self.cut_experts and self.whole_tensors:
            return "Pass --cut-experts or --whole-tensors, not both."
        if self.world_size % self.tensor_parallel:
            return f"--tensor-parallel {self.tensor_parallel} must divide the world size."
        if self.data_ranks % self.replicas:
            return (
                f"{self.data_ranks} data-parallel ranks do not divide into {self.replicas} "
                "replicas. The world size counts the ranks of all replicas."
            )
        if self.shards % self.expert_parallel:
            return (
                f"--expert-parallel {self.expert_parallel} must divide the {self.shards} "
                "data-parallel ranks of a replica."
            )
        if self.spread_optimizer and self.replicas == 1:
            return "Spreading the optimizer over replicas needs at least 2 replicas."
        return None

    @property
    def data_ranks(self) -> int:
        return self.world_size // self.tensor_parallel

    @property
    def shards(self) -> int:
        return self.data_ranks // self.replicas

    @property
    def spread(self) -> int:
        """Into how many parts each shard is cut again."""
        return self.replicas if self.spread_optimizer else 1

    @property
    def placement(self) -> Placement:
        if self.whole_tensors:
            return TensorAtomic()
        return BlockAtomic(self.block_size) if self.block_size else RowAtomic()

    @property
    def tokens(self) -> int:
        """In one forward on one rank."""
        return (self.seq_len or 0) * self.micro_batch

    @property
    def master_bytes(self) -> int:
        return DTYPE_BYTES[self.master_dtype]

    @property
    def compute_bytes(self) -> int:
        return DTYPE_BYTES[self.compute_dtype]

    @property
    def reduce_bytes(self) -> int:
        return DTYPE_BYTES[self.reduce_dtype]

    @property
    def device_bytes(self) -> int | None:
        return None if self.device_gib is None else round(self.device_gib * 2**30)

    @property
    def usable_bytes(self) -> int | None:
        """The reserve is taken only from a peak, since a total without activations is no peak."""
        if self.device_bytes is None or not self.seq_len:
            return self.device_bytes
        return self.device_bytes * (100 - RESERVE_PERCENT) // 100


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(changes: Mapping[str, Any]) -> str:
    """The flags that set these fields."""
    return " ".join(flag(k) if v is True else f"{flag(k)} {v}" for k, v in changes.items())
