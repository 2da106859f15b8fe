"""Tells from names and shapes what each parameter of a language model does."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from .._integers import Shape

_EMBEDDING = re.compile(r"emb|(^|\.)wte\.")
_HEAD = re.compile(r"(^|\.)(lm_head|head|output|embed_out)\.weight$")
_NORM = re.compile(r"(norm\w*|(^|\.)ln\w*)\.weight$")
_FEED_FORWARD = re.compile(r"mlp|ffn|feed_forward|moe|expert|(^|\.)(gate|up|down|fc\d|w[123])[._]")
_OUTPUT = re.compile(
    r"(^|\.)(o|o_proj|out|out_proj|output|wo|c_proj|dense|down|down_proj|fc2|w2)(\.weight)?$"
)
# Routers, and the projections into latent attention.
_SHARED = re.compile(r"(mlp\.gate|moe\.gate|router|router\.gate|expert_gate|_a_proj\w*)\.weight$")


class Embedding(NamedTuple):
    name: str
    vocabulary: int
    width: int  # of the hidden states between blocks
    is_tied: bool


class Projection(NamedTuple):
    """A block's matrix, or a stack of them. It leads out of the hidden states, or back in."""

    is_feed_forward: bool
    is_output: bool  # whether it leads back in
    inner_dim: int  # the dimension that does not face the hidden states
    is_shared: bool  # whether tensor parallelism leaves it whole


def find_embedding(root: Mapping[str, Shape]) -> Embedding | None:
    matrices = {name: shape for name, shape in root.items() if len(shape) == 2 and all(shape)}
    tables = [name for name in matrices if _EMBEDDING.search(name) and not _HEAD.search(name)]
    if not tables:
        return None
    name = max(tables, key=lambda name: math.prod(matrices[name]))
    vocabulary, width = shape = matrices[name]
    is_tied = not any(each == shape for other, each in matrices.items() if other not in tables)
    return Embedding(name, vocabulary, width, is_tied)


def is_embedding_or_head(name: str) -> bool:
    """Of a matrix outside the blocks."""
    return bool(_EMBEDDING.search(name) or _HEAD.search(name))


def is_norm(name: str, shape: Shape) -> bool:
    return len(shape) == 1 and bool(_NORM.search(name))


def is_stack(name: str, shape: Shape) -> bool:
    """Whether a block's parameter holds a matrix for each expert."""
    return len(shape) == 3 and "conv" not in name


def is_linear(name: str, shape: Shape) -> bool:
    return len(shape) == 2 and name.endswith(".weight")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def projection(name: str, shape: Shape, width: int) -> Projection | None:
    """Matrices are (outputs, inputs), except in GPT-2 and gpt-oss. `width` tells which."""
    if not is_linear(name, shape) and not is_stack(name, shape):
        return None
    rows, columns = shape[-2:]
    is_feed_forward = len(shape) == 3 or bool(_FEED_FORWARD.search(name))
    is_output = bool(_OUTPUT.search(name)) or "4h_to_h" in name
    inner_is_last = rows == width if (rows == width) != (columns == width) else is_output
    inner_dim = len(shape) - (1 if inner_is_last else 2)
    is_shared = bool(_SHARED.search(name)) and shape[inner_dim] < width
    return Projection(is_feed_forward, is_output, inner_dim, is_shared)
