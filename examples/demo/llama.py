"""The built-in model: a small Llama that reads bytes, so it needs no download."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, FFN_WIDTH, HEAD_SIZE, LAYERS = 128, 352, 32, 4


class ByteLlama:
    """Offers the training script the same methods as `huggingface.Pretrained`."""

    name = identity = "the built-in Llama"

    def encode(self, text: str) -> torch.Tensor:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def check_weights(self) -> None:
        """They are drawn at random, so nothing can be wrong with them."""

    def build_model(self) -> nn.Module:
        return Llama()

    def logits(self, model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        exponents = torch.arange(0, HEAD_SIZE, 2, device=tokens.device) / HEAD_SIZE
        angles = torch.outer(positions, 10_000**-exponents)
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, angles.cos(), angles.sin())
        return self.head(self.norm(hidden))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.ffn_norm = nn.RMSNorm(WIDTH)
        self.gate_and_up = nn.Linear(WIDTH, 2 * FFN_WIDTH, bias=False)
        self.down = nn.Linear(FFN_WIDTH, WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.query_key_value(self.attention_norm(hidden)).unflatten(-1, (-1, HEAD_SIZE))
        query, key, value = heads.transpose(1, 2).chunk(3, dim=1)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.ffn_norm(hidden)).chunk(2, dim=-1)
        return hidden + self.down(functional.silu(gate) * up)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
