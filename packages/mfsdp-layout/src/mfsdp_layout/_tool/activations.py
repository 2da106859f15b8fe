"""What autograd keeps for each token, and how much is computed for it.

This follows a decoder with fused attention, which keeps no matrix of scores. The "transformers"
implementation differs from the "plain" one in that its RMS norms and its loss work in fp32.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._readers.models import ROOT
from . import roles
from .options import Options
from .parameters import Model, Parameter, Unit

_FP32 = 4
_OTHER_TOWER = re.compile(r"vision|visual|audio")
_LISTED_EXPERT = re.compile(r"experts\.([0-9]+)\.")
_ACTIVE_KEYS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class Block(NamedTuple):
    """For one token."""

    kept: int = 0  # bytes, from forward to backward
    checkpoint: int = 0  # bytes of its input, which is all that checkpointing keeps
    temporary: int = 0  # bytes that its backward needs on top
    multiplied: int = 0  # elements of the matrices that it passes
    attended: int = 0  # the width of its queries
    routed: int = 0  # elements that go to experts


class Activations(NamedTuple):
    """For one token."""

    blocks: dict[str, Block]
    head: Block  # the last norm and the head. Its temporary is the gradient of the logits.
    loss: int  # bytes, at the start of backward

    def held(self, tokens: int, checkpointing: bool) -> int:
        """The most that is held at once, which is at the start of backward or soon after."""
        blocks = self.blocks.values()
        kept = sum(each.checkpoint if checkpointing else each.kept for each in blocks)
        running = max(each.temporary + checkpointing * each.kept for each in blocks)
        return tokens * (kept + max(self.head.kept + self.loss, running))


def count_activations(model: Model, options: Options) -> Activations:
    embedding = model.embedding
    text = [name for name in model.blocks if not _OTHER_TOWER.search(name)]
    parameters = [each for name in text for each in model.units[name]]
    if embedding is None or not any(each.role and each.role.is_output for each in parameters):
        raise ValueError(
            "--seq-len needs a language model whose layers have the usual names, such as "
            "embed_tokens, layers.0, o_proj and down_proj. Drop it to plan without activations."
        )
    counter = _Counter(model, options, embedding.width, _active_experts(model, options))
    alike = {unit: counter.block(unit) for unit in {model.units[name] for name in text}}
    size, width, vocabulary = options.compute_bytes, embedding.width, embedding.vocabulary
    head = Block(
        kept=sum(counter.norms(model.units[ROOT])) + (0 if options.lora_rank else width * size),
        temporary=vocabulary * size,
        multiplied=vocabulary * width,
    )
    # The log-probabilities, their gradient and the logits' gradient are alive together.
    loss = 3 * (_FP32 if counter.upcasts else size)
    if model.config.get("final_logit_softcapping"):
        loss += size  # the result of its tanh
    return Activations({name: alike[model.units[name]] for name in text}, head, loss * vocabulary)


def _active_experts(model: Model, options: Options) -> int:
    """How many experts each token passes."""
    parameters = [each for unit in model.units.values() for each in unit]
    counts = [each.shape[0] * options.expert_parallel for each in parameters if each.is_expert]
    counts += [int(found[1]) + 1 for e in parameters if (found := _LISTED_EXPERT.search(e.name))]
    given = [options.active_experts, *map(model.config.get, _ACTIVE_KEYS)]
    active = next((each for each in given if each is not None), None)
    if not counts:
        if options.active_experts:
            raise ValueError("This model has no experts. Drop --active-experts.")
        return 0
    if type(active) is not int or not 0 < active <= max(counts):
        raise ValueError(
            f"Pass --active-experts, from 1 to {max(counts)}: how many experts each token passes "
            '("num_experts_per_tok" in config.json).'
        )
    return active


class _Counter:
    def __init__(self, model: Model, options: Options, width: int, active_experts: int) -> None:
        default = "transformers" if model.config else "plain"
        self.upcasts = (options.implementation or default) == "transformers"
        self._scales_in_fp32 = str(model.config.get("model_type")).startswith(("gemma", "gpt_oss"))
        self._size, self._width, self._active = options.compute_bytes, width, active_experts

    def block(self, unit: Unit) -> Block:
        adapted = {each.name.partition(".lora_A")[0] for each in unit if ".lora_A" in each.name}
        attention, dense, routed = (_Sublayer() for _ in range(3))
        for each in unit:
            listed = _LISTED_EXPERT.search(each.name)
            if each.role is None or (listed and int(listed[1])):  # The first stands for all.
                continue
            sublayer = dense if each.role.is_feed_forward else attention
            learns = not each.is_frozen or roles.module_of(each.name) in adapted
            (routed if each.is_expert or listed else sublayer).add(each, learns)
        width, active = self._width, self._active if routed.inner else 0
        kept = attention.projected + attention.inner + attention.keeps_input * width
        # Latent attention joins its keys from two parts, into a tensor like the queries.
        kept += sum(_inner(each) for each in unit if each.name.endswith("q_b_proj.weight"))
        # Each expert's result is kept too, for the gradient of its share in the sum.
        kept += dense.feed_forward(width) + active * (routed.feed_forward(width) + width)
        # The gradients of a gated product's two factors, and of the hidden states.
        temporary = 2 * max(dense.inner, active * routed.inner) + (1 + active) * width
        return Block(
            kept=kept * self._size + sum(self.norms(unit)),
            checkpoint=width * self._size,
            temporary=temporary * self._size,
            multiplied=attention.numel + dense.numel + active * routed.numel,
            attended=attention.inner,
            routed=active * width,
        )

    def norms(self, unit: Unit) -> Iterator[int]:
        by_name = {each.name: each for each in unit}
        for each in unit:
            if not roles.is_norm(each.name, each.shape) or _OTHER_TOWER.search(each.name):
                continue
            # A norm of one head's width runs over all the heads of its projection.
            heads = by_name.get(each.name.replace("_norm.", "_proj."), each)
            width = _inner(heads) if heads.role else each.shape[0]
            if not self.upcasts or f"{roles.module_of(each.name)}.bias" in by_name:
                yield width * self._size  # One kernel, which keeps only its input.
            else:
                normed = _FP32 if self._scales_in_fp32 else self._size
                yield width * (_FP32 + (0 if each.is_frozen else normed))


class _Sublayer:
    """The widths of attention, of an MLP or of one expert."""

    def __init__(self) -> None:
        self.projected = self.inner = self.numel = 0
        # A matrix keeps its input only if it, or an adapter beside it, is trained.
        self.keeps_input = self.keeps_inner = False

    def add(self, parameter: Parameter, learns: bool) -> None:
        self.numel += math.prod(parameter.shape[-2:])
        if parameter.role and parameter.role.is_output:
            self.inner += _inner(parameter)
            self.keeps_inner |= learns
        else:
            self.projected += _inner(parameter)
            self.keeps_input |= learns

    def feed_forward(self, width: int) -> int:
        """A gate's activation is kept for the product, and the product for the last matrix."""
        is_gated = self.projected >= 2 * self.inner
        return (
            self.projected + (is_gated + self.keeps_inner) * self.inner + self.keeps_input * width
        )


def _inner(parameter: Parameter) -> int:
    assert parameter.role is not None
    return parameter.shape[parameter.role.inner_dim]
