"""A Llama with SmolLM2-135M's shapes, so that a benchmark can take real optimizer steps."""

import torch
from torch import nn
from torch.nn import functional

LAYERS, VOCABULARY = 30, 49152
WEIGHT_STD = 0.02
_WIDTH, _INNER, _HEAD, _KV_HEADS = 576, 1536, 64, 3


class SmolLM(nn.Module):
    """Its output layer is tied to its embedding. Matrices are drawn from N(0, `WEIGHT_STD`²)."""

    def __init__(self, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocabulary, _WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))
        self.norm = nn.RMSNorm(_WIDTH)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=WEIGHT_STD)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        x = self.embed_tokens(tokens[:-1])
        for layer in self.layers:
            x = layer(x)
        logits = functional.linear(self.norm(x), self.embed_tokens.weight)
        return functional.cross_entropy(logits, tokens[1:])


class _Layer(nn.Module):
    """It has no rotary embedding, which has no weights."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.q_proj, self.o_proj = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (
            nn.Linear(_WIDTH, _KV_HEADS * _HEAD, bias=False) for _ in range(2)
        )
        self.gate_proj, self.up_proj = (nn.Linear(_WIDTH, _INNER, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(_INNER, _WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.input_layernorm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, _HEAD)).transpose(0, 1)
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(mixed.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.gate_proj(normed)) * self.up_proj(normed)
        output: torch.Tensor = x + self.down_proj(gated)
        return output
