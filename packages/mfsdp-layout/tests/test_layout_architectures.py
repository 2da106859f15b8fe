"""The shapes read from a config.json are those that transformers builds from it."""

import json
import math

import pytest
from mfsdp_layout._readers.from_transformers import build_on_meta
from mfsdp_layout.models import read_model

transformers = pytest.importorskip("transformers")

# No two sizes are equal, so that one cannot stand in for another.
BASE = {
    "vocab_size": 300,
    "hidden_size": 384,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
CHANGED = {
    "num_key_value_heads": 2,
    "head_dim": 20,
    "attention_bias": True,
    "mlp_bias": True,
    "qkv_bias": False,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 56}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "mixtral": {"num_local_experts": 6},
    "qwen2": {},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 72},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
}
VISION = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 2, "patch_size": 14}
CONFIGS = {
    f"{family}-{label}": {"model_type": family, **BASE, **extra, **changes}
    for family, extra in FAMILIES.items()
    for label, changes in {
        "defaults": {},
        "changed": {**CHANGED, "tie_word_embeddings": not family.startswith("gemma")},
    }.items()
} | {
    "gemma3-defaults": {"model_type": "gemma3", "text_config": {}},
    "gemma3-changed": {
        "model_type": "gemma3",
        "tie_word_embeddings": False,
        "text_config": {**BASE, **CHANGED},
        "vision_config": {**VISION, "image_size": 896, "vision_use_head": False},
    },
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_shapes_match_transformers(config, tmp_path):
    import torch

    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}

    assert read_model(tmp_path).shapes == expected
    model.config.save_pretrained(tmp_path)
    assert read_model(tmp_path).shapes == expected


@pytest.mark.parametrize("shard_size, files", [("1GB", 1), ("200KB", 2)])
def test_checkpoints_that_transformers_saves_are_read(shard_size, files, tmp_path):
    sizes = BASE | {"hidden_size": 64, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(tmp_path, max_shard_size=shard_size)

    assert len(list(tmp_path.glob("*.safetensors"))) >= files
    assert read_model(tmp_path).shapes == {
        name: tuple(parameter.shape) for name, parameter in model.named_parameters()
    }


@pytest.mark.parametrize(
    "name, parameters", [("DeepseekV3Config", 671_026_404_352), ("GptOssConfig", 116_829_156_672)]
)
def test_transformers_gives_the_published_sizes_of_other_architectures(name, parameters):
    shapes = build_on_meta(json.loads(getattr(transformers, name)().to_json_string()))

    assert sum(map(math.prod, shapes.values())) == parameters


def test_code_that_comes_with_a_model_is_never_run():
    document = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    with pytest.raises(LookupError, match="does not know 'homemade'"):
        build_on_meta(document)
