"""The models and clusters. This imports no torch, so that the command starts at once."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Shape:
    width: int
    ffn: int
    kv_width: int
    vocabulary: int
    layers: int


@dataclass(frozen=True)
class Case:
    mesh: tuple[int, ...]  # (shard,) or (replicate, shard)
    nic: float  # bytes a second for each GPU
    shape: Shape
    tokens: int  # on each rank
    recompute: bool = False
    offload: bool = False
    # The rest is for mfsdp alone.
    root_options: dict = field(default_factory=dict)
    mxfp8_blocks: bool = False
    adamw8bit: bool = False


LLAMA_8B = Shape(width=4096, ffn=14336, kv_width=1024, vocabulary=128256, layers=32)
LLAMA_70B = Shape(width=8192, ffn=28672, kv_width=1024, vocabulary=128256, layers=80)
QWEN_7B = Shape(width=3584, ffn=18944, kv_width=512, vocabulary=152064, layers=28)
NIC_400G, NIC_100G = 45e9, 11e9

CASES = {
    "8b-node": Case((8,), NIC_400G, LLAMA_8B, 8192),
    "8b-node-short": Case((8,), NIC_400G, LLAMA_8B, 1024),
    "8b-hsdp": Case((8, 8), NIC_100G, LLAMA_8B, 4096),
    "8b-64-slow": Case((64,), NIC_100G, LLAMA_8B, 4096),
    "7b-512": Case((512,), NIC_400G, QWEN_7B, 4096),
    "70b-256": Case((256,), NIC_400G, LLAMA_70B, 4096, recompute=True),
    "8b-offload": Case((8,), NIC_400G, LLAMA_8B, 4096, offload=True),
    "8b-64-slow-budget": Case(
        (64,), NIC_100G, LLAMA_8B, 4096, root_options={"memory_budget": 8 << 30}
    ),
    "8b-node-mxfp8": Case((8,), NIC_400G, LLAMA_8B, 8192, mxfp8_blocks=True),
    "8b-64-slow-mxfp8": Case((64,), NIC_100G, LLAMA_8B, 4096, mxfp8_blocks=True),
    "8b-node-adamw8bit": Case((8,), NIC_400G, LLAMA_8B, 8192, adamw8bit=True),
}
ENGINES = ("floor", "fsdp2", "mfsdp")
