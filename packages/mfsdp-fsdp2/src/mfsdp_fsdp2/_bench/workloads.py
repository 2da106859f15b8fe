"""What the benchmark trains: model sizes, and the tokens that each rank sees."""

from dataclasses import dataclass

import torch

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

    def batch(self, step: int, rank: int) -> torch.Tensor:
        """Return token ids of shape (1, tokens + 1), the same for every engine.

        They follow Zipf's law. With something to learn the loss falls quickly, so an engine that
        updates weights wrongly soon parts from the others.
        """
        generator = torch.Generator().manual_seed(step << 16 | rank)
        frequencies = 1 / torch.arange(1, self.vocabulary + 1)
        length = self.tokens if step else min(self.tokens, FIRST_STEP_TOKENS)
        return torch.multinomial(frequencies[None], length + 1, True, generator=generator)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("comm-bound", hidden=512, ffn=1376, layers=8, vocabulary=8192, tokens=64),
        Workload("compute-bound", hidden=512, ffn=1376, layers=8, vocabulary=8192, tokens=512),
        Workload("many-small", hidden=64, ffn=176, layers=48, vocabulary=512, tokens=64),
    )
}
