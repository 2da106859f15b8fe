"""A decoder with Llama's matrices and activations. A dry run needs no more of it than that."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 128


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.attention_norm = nn.LayerNorm(shape.width, bias=False)
        self.ffn_norm = nn.LayerNorm(shape.width, bias=False)
        self.query = linear(shape.width, shape.width)
        self.key = linear(shape.width, shape.kv_width)
        self.value = linear(shape.width, shape.kv_width)
        self.output = linear(shape.width, shape.width)
        self.gate = linear(shape.width, shape.ffn)
        self.up = linear(shape.width, shape.ffn)
        self.down = linear(shape.ffn, shape.width)

    def forward(self, x):
        normed = self.attention_norm(x)
        heads = [
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, shape, recompute):
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = linear(shape.width, shape.vocabulary)
        self.recompute = recompute

    def forward(self, tokens, mark):
        """`mark` is told the name of each part of forward and backward as it begins."""
        mark("forward embedding")
        x = _marked_in_backward(self.embedding(tokens), "embedding", mark)
        for index, block in enumerate(self.blocks):
            mark(f"forward block {index}")
            if self.recompute:
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x)
            x = _marked_in_backward(x, f"block {index}", mark)
        mark("forward head")
        return _marked_in_backward(self.head(x), "head", mark)


def _marked_in_backward(output: torch.Tensor, name, mark):
    output.register_hook(lambda _: mark(f"backward {name}"))
    return output
