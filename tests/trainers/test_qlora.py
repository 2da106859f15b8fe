"""TRL's SFT on 4-bit weights from bitsandbytes and torchao, against unsharded runs."""

import peft
import torch
import transformers
from fsdp_harness import assert_same, on_ranks
from mfsdp_fsdp2.integrations import huggingface
from safetensors.torch import load_file
from test_trl import CONFIG, load, trained
from tiny_transformers import TOLERANCE, lora
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor, to_nf4
from trainer_jobs import assert_on_our_engine, assert_same_log, job, stored_model

WIDER = {"hidden_size": 32, "intermediate_size": 64}  # for whole blocks on each rank


def check(trainer, plain):
    """Returns one of the quantized weights."""
    assert_on_our_engine(trainer.model)
    assert_same_log(trainer.state.log_history, plain.state.log_history)
    for name, expected in plain.model.named_parameters():
        if expected.requires_grad:
            assert_same(trainer.model.get_parameter(name), expected, name, **TOLERANCE)
    weight = trainer.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    assert isinstance(weight, DTensor)
    return weight


def check_export(trainer, plain):
    ours, theirs = (
        load_file(f"{each.args.output_dir}/export/adapter_model.safetensors")
        for each in (trainer, plain)
    )
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert_same(ours[name], expected, name, **TOLERANCE)


@on_ranks()
def test_bitsandbytes_with_the_default_config(tmp_path):
    source, run = stored_model(tmp_path, **WIDER), tmp_path / "run"

    def quantized():
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_storage=torch.float32,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config, dtype=torch.float32
        )
        return peft.get_peft_model(model, lora())

    with job():
        plain = trained("SFT", quantized, tmp_path / "plain")
    for checkpoint in (None, str(run / "checkpoint-2")):
        with job(CONFIG, "--mixed_precision=no"):
            trainer = trained("SFT", quantized, run, checkpoint)
        assert check(trainer, plain).numel() == 32 * 64 // 8
        check_export(trainer, plain)


@on_ranks()
def test_torchaos_nf4_with_the_config_and_with_the_adapter(tmp_path):
    source, run = stored_model(tmp_path, **WIDER), tmp_path / "run"

    def quantized():
        model = peft.get_peft_model(load(source), lora())
        for name, layer in model.named_modules():
            if name.endswith(("_proj", "base_layer")) and isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(to_nf4(layer.weight, 16, 4), requires_grad=False)
        return model

    def unsharded():
        model = quantized()
        # DDP's first broadcast would quantize them a second time.
        frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, frozen)
        return model

    with job():
        plain = trained("SFT", unsharded, tmp_path / "plain")
    # Under FSDP2 too, NF4 cannot be broadcast, and a full state dictionary may crash gloo.
    changes = "--fsdp_cpu_ram_efficient_loading=false", "--fsdp_state_dict_type=SHARDED_STATE_DICT"
    with job(CONFIG, "--mixed_precision=no", *changes):
        trainer = trained("SFT", quantized, tmp_path / "configured")
    assert isinstance(check(trainer, plain)._local_tensor, NF4Tensor)
    for checkpoint in (None, str(run / "checkpoint-2")):
        with job():
            trainer = trained("SFT", lambda: huggingface.shard_model(quantized()), run, checkpoint)
        assert isinstance(check(trainer, plain)._local_tensor, NF4Tensor)
        check_export(trainer, plain)
