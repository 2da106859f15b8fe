"""The parameters that transformers 5 builds from a Hugging Face `config.json`."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from .._integers import Shape, as_int

Parameters = Iterator[tuple[str, Shape]]

MAX_LAYERS = 10_000

# What each family takes for a key that the file leaves out.
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_moe": {"num_key_value_heads": 16, "qkv_bias": True},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
    "gemma": {"num_key_value_heads": 16, **_GEMMA},
    "gemma2": {"num_key_value_heads": 4, **_GEMMA},
    "gemma3_text": {"num_key_value_heads": 4, **_GEMMA},
    "gemma3": {"tie_word_embeddings": True},
}
FAMILIES = tuple(_DEFAULTS)
# Gemma 3's published files leave out even these, inside `text_config` and `vision_config`.
_GEMMA3_TEXT = {
    **_DEFAULTS["gemma3_text"],
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "vision_use_head": True,
}


class _Config:
    """Checked access to the keys of one model's configuration."""

    def __init__(self, family: str, values: Any, defaults: Mapping[str, Any]) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"The {family} configuration must be a JSON object.")
        self.family = family
        self.values = {**defaults, **values}

    def size(self, key: str, fallback: int | None = None, minimum: int = 1) -> int:
        value = self.values.get(key)
        if value is None and fallback is None:
            raise ValueError(f'A {self.family} configuration needs "{key}".')
        return as_int(fallback if value is None else value, f'"{key}"', minimum)

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if not isinstance(value, bool | None):
            raise ValueError(f'"{key}" must be true or false, not {reprlib.repr(value)}.')
        return bool(value)

    def layers(self) -> range:
        count = self.size("num_hidden_layers", minimum=0)
        if count > MAX_LAYERS:
            raise ValueError(f'"num_hidden_layers" is {count:,}; the limit is {MAX_LAYERS:,}.')
        return range(count)


def shapes_from_config(document: dict[str, Any]) -> dict[str, Shape]:
    """The parameters of a causal language model of `FAMILIES`, with tied weights once."""
    family = document["model_type"]
    config = text = _Config(family, document, _DEFAULTS[family])
    if family == "gemma3":
        text = _Config("gemma3_text", document.get("text_config"), _GEMMA3_TEXT)
        vision = _Config("vision", document.get("vision_config") or {}, _SIGLIP)
        shapes = dict(_gemma3_vision(vision, text.size("hidden_size")))
        shapes.update(_under("model.language_model", _decoder(text)))
    else:
        shapes = dict(_under("model", _decoder(text)))
    if not config.flag("tie_word_embeddings"):
        shapes["lm_head.weight"] = (text.size("vocab_size"), text.size("hidden_size"))
    return shapes


def ties_embeddings(document: dict[str, Any]) -> bool:
    defaults = _DEFAULTS.get(str(document.get("model_type")), {})
    return _Config("model", document, defaults).flag("tie_word_embeddings")


def _under(prefix: str, parameters: Parameters) -> Parameters:
    return ((f"{prefix}.{name}", shape) for name, shape in parameters)


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Parameters:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _decoder(config: _Config) -> Parameters:
    hidden = config.size("hidden_size")
    norms = ["input", "post_attention"]
    if config.family in ("gemma2", "gemma3_text"):
        norms += ["pre_feedforward", "post_feedforward"]
    yield "embed_tokens.weight", (config.size("vocab_size"), hidden)
    for layer in config.layers():
        yield from _under(f"layers.{layer}.self_attn", _attention(config, hidden))
        yield from _under(f"layers.{layer}.mlp", _feed_forward(config, hidden, layer))
        for norm in norms:
            yield f"layers.{layer}.{norm}_layernorm.weight", (hidden,)
    yield "norm.weight", (hidden,)


def _attention(config: _Config, hidden: int) -> Parameters:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden // heads)
    kv_width = config.size("num_key_value_heads", heads) * head_dim
    if config.family.startswith(("qwen2", "mistral", "mixtral")):
        out_bias = False
        bias = config.flag("qkv_bias") if config.family == "qwen2_moe" else config.family == "qwen2"
    else:
        bias = out_bias = config.flag("attention_bias")
    yield from _linear("q_proj", hidden, heads * head_dim, bias)
    yield from _linear("k_proj", hidden, kv_width, bias)
    yield from _linear("v_proj", hidden, kv_width, bias)
    yield from _linear("o_proj", heads * head_dim, hidden, out_bias)
    if config.family.startswith(("qwen3", "gemma3")):
        yield "q_norm.weight", (head_dim,)
        yield "k_norm.weight", (head_dim,)


def _feed_forward(config: _Config, hidden: int, layer: int) -> Parameters:
    experts = _expert_count(config, layer)
    if not experts:
        bias = config.family == "llama" and config.flag("mlp_bias")
        yield from _gated_mlp(hidden, config.size("intermediate_size"), bias)
        return
    key = "intermediate_size" if config.family == "mixtral" else "moe_intermediate_size"
    yield "gate.weight", (experts, hidden)
    yield "experts.gate_up_proj", (experts, 2 * config.size(key), hidden)
    yield "experts.down_proj", (experts, hidden, config.size(key))
    if config.family == "qwen2_moe":
        width = config.size("shared_expert_intermediate_size", minimum=0)
        yield from _under("shared_expert", _gated_mlp(hidden, width, bias=False))
        yield from _linear("shared_expert_gate", hidden, 1)


def _expert_count(config: _Config, layer: int) -> int:
    if config.family not in ("mixtral", "qwen2_moe", "qwen3_moe"):
        return 0
    key = "num_local_experts" if "num_local_experts" in config.values else "num_experts"
    if config.family == "mixtral":
        return config.size(key)
    dense_layers = config.values.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or len(dense_layers) > MAX_LAYERS:
        raise ValueError('"mlp_only_layers" must be a list of layer numbers.')
    if layer in dense_layers or (layer + 1) % config.size("decoder_sparse_step", 1):
        return 0
    return config.size(key, minimum=0)


def _gated_mlp(hidden: int, width: int, bias: bool) -> Parameters:
    yield from _linear("gate_proj", hidden, width, bias)
    yield from _linear("up_proj", hidden, width, bias)
    yield from _linear("down_proj", width, hidden, bias)


def _gemma3_vision(vision: _Config, text_hidden: int) -> Parameters:
    hidden = vision.size("hidden_size")
    yield from _under("model.vision_tower", _siglip(vision, hidden))
    yield "model.multi_modal_projector.mm_input_projection_weight", (hidden, text_hidden)
    yield "model.multi_modal_projector.mm_soft_emb_norm.weight", (hidden,)


def _siglip(config: _Config, hidden: int) -> Parameters:
    patch, width = config.size("patch_size"), config.size("intermediate_size")
    positions = (config.size("image_size") // patch) ** 2
    yield "embeddings.patch_embedding.weight", (hidden, config.size("num_channels"), patch, patch)
    yield "embeddings.patch_embedding.bias", (hidden,)
    yield "embeddings.position_embedding.weight", (positions, hidden)
    for layer in config.layers():
        yield from _under(f"encoder.layers.{layer}", _siglip_layer(hidden, width))
    yield from _layer_norm("post_layernorm", hidden)
    if config.flag("vision_use_head"):
        yield from _under("head", _siglip_head(hidden, width))


def _siglip_layer(hidden: int, width: int) -> Parameters:
    yield from _layer_norm("layer_norm1", hidden)
    for projection in "k", "v", "q", "out":
        yield from _linear(f"self_attn.{projection}_proj", hidden, hidden, bias=True)
    yield from _layer_norm("layer_norm2", hidden)
    yield from _siglip_mlp(hidden, width)


def _siglip_head(hidden: int, width: int) -> Parameters:
    yield "probe", (1, 1, hidden)
    yield "attention.in_proj_weight", (3 * hidden, hidden)
    yield "attention.in_proj_bias", (3 * hidden,)
    yield from _linear("attention.out_proj", hidden, hidden, bias=True)
    yield from _layer_norm("layernorm", hidden)
    yield from _siglip_mlp(hidden, width)


def _siglip_mlp(hidden: int, width: int) -> Parameters:
    yield from _linear("mlp.fc1", hidden, width, bias=True)
    yield from _linear("mlp.fc2", width, hidden, bias=True)


def _layer_norm(name: str, hidden: int) -> Parameters:
    yield f"{name}.weight", (hidden,)
    yield f"{name}.bias", (hidden,)
