"""The model that every engine trains."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional

from .workloads import Workload


def build_llama(workload: Workload, shard: Callable[[nn.Module], object] | None = None) -> "Llama":
    """Build the workload's model, with the same weights on every rank and for every engine."""
    model = outline_llama(workload)
    if shard:
        shard_llama(model, shard)
    model.to_empty(device=workload.device)
    model.move_rotation(workload.device)
    generator = None
    if workload.device == "cpu":
        generator = torch.Generator().manual_seed(0)
    else:  # A CPU would take minutes to draw a large model.
        torch.manual_seed(0)
    for parameter in model.parameters():
        _initialize(parameter.detach(), generator)
    return model


def outline_llama(workload: Workload) -> "Llama":
    """On the meta device, so that a sharded engine never holds the whole model."""
    with torch.device("meta"):
        return Llama(workload)


def shard_llama(model: "Llama", shard: Callable[[nn.Module], object]) -> None:
    for module in (*model.blocks, model):
        shard(module)


def _initialize(weight: torch.Tensor, generator: torch.Generator | None) -> None:
    """Drawn whole, because stock DTensors draw other values than a plain tensor would."""
    values = torch.ones(weight.shape, device=weight.device)
    if weight.ndim > 1:
        bound = weight.shape[1] ** -0.5
        values.uniform_(-bound, bound, generator=generator)
    if type(weight) is DTensor:
        values = distribute_tensor(
            values, weight.device_mesh, weight.placements, src_data_rank=None
        )
    weight.copy_(values)


class Llama(nn.Module):
    """Maps token ids to the loss of predicting each from those before it."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.embedding = nn.Embedding(workload.vocabulary, workload.hidden)
        self.blocks = nn.ModuleList(Block(workload) for _ in range(workload.layers))
        self.norm = nn.RMSNorm(workload.hidden)
        self.head = nn.Linear(workload.hidden, workload.vocabulary, bias=False)
        head_size = workload.head_size
        frequencies = 10_000 ** -(torch.arange(0, head_size, 2, device="cpu") / head_size)
        angles = torch.outer(torch.arange(workload.tokens, device="cpu"), frequencies)
        self.rotation = torch.polar(torch.ones_like(angles), angles)[:, None]

    def move_rotation(self, device: str) -> None:
        """It is no buffer, so `to_empty` neither moves nor erases it."""
        self.rotation = self.rotation.to(device)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens[:, :-1])
        rotation = self.rotation[: hidden.shape[1]]
        for block in self.blocks:
            hidden = block(hidden, rotation)
        logits = self.head(self.norm(hidden)).float()
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        hidden, ffn = workload.hidden, workload.ffn
        self.head_size = workload.head_size
        self.attention_norm = nn.RMSNorm(hidden)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key = nn.Linear(hidden, hidden // workload.queries_per_key, bias=False)
        self.value = nn.Linear(hidden, hidden // workload.queries_per_key, bias=False)
        self.output = nn.Linear(hidden, hidden, bias=False)
        self.ffn_norm = nn.RMSNorm(hidden)
        self.gate = nn.Linear(hidden, ffn, bias=False)
        self.up = nn.Linear(hidden, ffn, bias=False)
        self.down = nn.Linear(ffn, hidden, bias=False)

    def forward(self, hidden: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.output(self.attend(self.attention_norm(hidden), rotation))
        normed = self.ffn_norm(hidden)
        gated = functional.silu(self.gate(normed)) * self.up(normed)
        result: torch.Tensor = hidden + self.down(gated)
        return result

    def attend(self, normed: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        heads = (-1, self.head_size)
        query = rotate(self.query(normed).unflatten(-1, heads), rotation).transpose(1, 2)
        key = rotate(self.key(normed).unflatten(-1, heads), rotation).transpose(1, 2)
        value = self.value(normed).unflatten(-1, heads).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=key.shape != query.shape
        )
        return mixed.transpose(1, 2).flatten(2)


def rotate(heads: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """Encode positions by turning each pair of features as a complex number."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(heads.dtype)
