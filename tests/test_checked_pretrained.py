"""Hugging Face folders whose weights transformers alone would load wrongly."""

import json

import pytest
import torch
import train
from mfsdp_comm.testing import ranks
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")

from mfsdp_fsdp2.integrations import huggingface  # noqa: E402
from mfsdp_fsdp2.integrations.pretrained import from_pretrained  # noqa: E402
from tiny_transformers import build, byte_tokenizer, lora  # noqa: E402

CAUSAL = transformers.AutoModelForCausalLM
LAYER = "model.layers.1.mlp.up_proj"
FP8 = torch.ones(24, 16).to(torch.float8_e4m3fn)
SCALED = {"weight": FP8, "weight_scale_inv": torch.full((1, 1), 0.5)}
QUANTIZED = {
    "fp8": SCALED,
    "no scale": {"weight": FP8},
    "int8": {"weight": FP8.to(torch.int8)},
    "cast codes": {"weight": FP8.float(), "weight_scale": torch.ones(1)},
    "gptq": {"weight": None, "qweight": torch.ones(2, 24).int(), "scales": torch.ones(1, 24)},
    "packed": {"weight": torch.ones(192, 1).byte(), "weight.absmax": torch.ones(6)},
}


def store(folder, changes, kind="llama", layer=LAYER, **config):
    build(kind).save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    assert f"{layer}.weight" in state
    state |= {f"{layer}.{name}": tensor for name, tensor in changes.items()}
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return state


@pytest.mark.parametrize("changes", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_files_without_a_quantizer_are_refused(tmp_path, changes):
    store(tmp_path, changes)
    with pytest.raises(ValueError, match="dequantize"):
        from_pretrained(CAUSAL, tmp_path)


def test_codes_are_found_however_the_folder_holds_them(tmp_path):
    def assert_refused(folder, **options):
        with pytest.raises(ValueError, match="dequantize"):
            from_pretrained(CAUSAL, folder, **options)

    store(tmp_path / "a", SCALED, quantization_config={"quant_method": "unheard-of"})
    assert_refused(tmp_path, subfolder="a")
    store(tmp_path, {"weight": FP8}, "mixtral", "model.layers.0.block_sparse_moe.experts.1.w1")
    assert_refused(tmp_path)

    state = store(tmp_path, SCALED)
    (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(state, "part.safetensors")}
    (tmp_path / "model.safetensors.index.small.json").write_text(json.dumps(index))
    assert_refused(tmp_path, variant="small")
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path)


def test_a_config_may_repeat_a_key(tmp_path):
    store(tmp_path, {}, use_cache=False)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"use_cache": true,', 1))
    assert not from_pretrained(CAUSAL, tmp_path).config.use_cache


def test_an_adapters_base_is_checked(tmp_path):
    model = build()
    model.add_adapter(lora())
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    store(tmp_path / "base", {})
    assert from_pretrained(CAUSAL, tmp_path / "adapter").peft_config
    store(tmp_path / "base", SCALED)
    with pytest.raises(ValueError, match="dequantize"):
        from_pretrained(CAUSAL, tmp_path / "adapter")


def test_weights_that_transformers_dequantizes_load(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [24, 16], "dequantize": True}
    store(tmp_path, SCALED, quantization_config=settings)

    assert from_pretrained(CAUSAL, tmp_path).get_submodule(LAYER).weight.eq(0.5).all()


def test_overflow_is_refused_and_other_conversions_load(tmp_path):
    state = store(tmp_path, {"weight": torch.full((24, 16), 1e5)})
    with pytest.raises(ValueError, match=r"up_proj\.weight.*float16 cannot hold"):
        from_pretrained(CAUSAL, tmp_path, dtype=torch.float16)
    loaded = from_pretrained(CAUSAL, tmp_path, dtype=torch.bfloat16).state_dict()
    assert all(torch.equal(loaded[name], tensor.bfloat16()) for name, tensor in state.items())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_past_the_limits_is_refused_by_name(tmp_path, name):
    build().config.save_pretrained(tmp_path)
    (tmp_path / name).write_text("[" * 100_000)
    with pytest.raises(ValueError, match=f"{name}: .*nested too deeply"):
        from_pretrained(CAUSAL, tmp_path)


def refused_by_load_sharded(folder):
    with pytest.raises(ValueError, match="dequantize"):
        huggingface.load_sharded(folder)


def test_load_sharded_and_the_demo_refuse_them(tmp_path, monkeypatch):
    store(tmp_path, SCALED)
    byte_tokenizer().save_pretrained(tmp_path)
    ranks(2).run(refused_by_load_sharded, tmp_path, timeout=180)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train.launch, "torchrun", lambda *_: pytest.fail("Ranks were started"))
    with pytest.raises(SystemExit, match=r"Error: .*dequantize"):
        train.main(["--model", str(tmp_path), "--data", __file__, "--context", "8"])
