"""What the benchmark trains: model sizes, and the tokens that each rank sees."""

from dataclasses import dataclass

import torch
from mfsdp_comm.bench_support import llama_8b

# Step 0 is not timed. It only creates state, which a short sequence does as well as a long one.
FIRST_STEP_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    """A Llama-shaped model, and the length of the one sequence that a rank takes per step."""

    name: str
    hidden: int
    ffn: int
    layers: int
    vocabulary: int
    tokens: int
    queries_per_key: int = 1
    head_size: int = 64
    bf16: bool = False  # For compute and gathers. Shards and reductions stay in fp32.
    learning_rate: float = 3e-4
    device: str = "cpu"  # A device type.

    def batch(self, step: int, rank: int) -> torch.Tensor:
        """Return token ids of shape (1, tokens + 1), the same for every engine.

        They follow Zipf's law. With something to learn the loss falls quickly, so an engine that
        updates weights wrongly soon parts from the others.
        """
        generator = torch.Generator().manual_seed(step << 16 | rank)
        frequencies = 1 / torch.arange(1, self.vocabulary + 1)
        length = self.tokens if step else min(self.tokens, FIRST_STEP_TOKENS)
        tokens = torch.multinomial(frequencies[None], length + 1, True, generator=generator)
        return tokens.to(self.device)

    @property
    def root_numel(self) -> int:
        """Of the embedding and the head. This and the next leave out the norms."""
        return 2 * self.vocabulary * self.hidden

    @property
    def blocks_numel(self) -> int:
        attention = 2 * self.hidden * (self.hidden + self.hidden // self.queries_per_key)
        return self.layers * (attention + 3 * self.hidden * self.ffn)

    def estimate_bytes(self, shards: int, optimizer_states: int = 2) -> float:
        """A rank's memory, on the low side: it leaves out the engine's buffers."""
        itemsize = 2 if self.bf16 else 4
        root = self.root_numel
        state = 4 * (2 + optimizer_states) * (root + self.blocks_numel) / shards
        saved_per_token = self.layers * (6 * self.hidden + 4 * self.ffn) * itemsize
        logits_per_token = 2 * 4 * self.vocabulary  # In fp32, with their gradient.
        return state + root * itemsize + self.tokens * (saved_per_token + logits_per_token)


LLAMA_8B = Workload(
    llama_8b.NAME,
    hidden=llama_8b.HIDDEN,
    ffn=llama_8b.FFN,
    layers=llama_8b.LAYERS,
    vocabulary=llama_8b.VOCABULARY,
    tokens=4096,
    queries_per_key=llama_8b.QUERIES_PER_KEY,
    head_size=llama_8b.HEAD_SIZE,
    bf16=True,
    # With no warm-up, a higher rate would blow up the engines' differences in rounding.
    learning_rate=1e-5,
)
SMALL_WORKLOADS = (
    Workload("comm-bound", hidden=512, ffn=1376, layers=8, vocabulary=8192, tokens=64),
    Workload("compute-bound", hidden=512, ffn=1376, layers=8, vocabulary=8192, tokens=512),
    Workload("many-small", hidden=64, ffn=176, layers=48, vocabulary=512, tokens=64),
)
WORKLOADS = {workload.name: workload for workload in (*SMALL_WORKLOADS, LLAMA_8B)}
