"""Fine-tune a model with TRL. Nothing here knows of mfsdp: the launch command switches to it.

accelerate launch --config_file fsdp2.yaml -m mfsdp_fsdp2 run examples/trl_sft.py MODEL TEXT FOLDER
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl


def load(name: str, qlora: str | None) -> transformers.PreTrainedModel:
    options = {"dtype": torch.bfloat16 if qlora else torch.float32, "use_kernels": False}
    if qlora == "bitsandbytes":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_quant_storage=torch.bfloat16,  # accelerate does not shard integers
        )
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def quantize_with_torchao(model: torch.nn.Module) -> None:
    """Launch with `--fsdp_cpu_ram_efficient_loading false`: accelerate cannot broadcast NF4."""
    from torchao.quantization import to_nf4

    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            weight = to_nf4(layer.base_layer.weight, block_size=64, scaler_block_size=32)
            layer.base_layer.weight = torch.nn.Parameter(weight, requires_grad=False)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a causal language model on the Hub, or its folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file; each paragraph is an example")
    parser.add_argument("folder", help="where the result goes")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--qlora", choices=["bitsandbytes", "torchao"], help="train on NF4 weights")
    options = parser.parse_args(arguments)

    paragraphs = [" ".join(each.split()) for each in options.text.read_text("utf-8").split("\n\n")]
    args = trl.SFTConfig(
        options.folder,
        max_steps=options.steps,
        max_length=32,
        per_device_train_batch_size=2,
        learning_rate=3e-4 if options.qlora else 2e-5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    transformers.set_seed(args.seed)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = trl.SFTTrainer(
        load(options.model, options.qlora),
        args,
        train_dataset=datasets.Dataset.from_dict({"text": list(filter(None, paragraphs))}),
        peft_config=lora if options.qlora else None,
    )
    if options.qlora == "torchao":
        quantize_with_torchao(trainer.model)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
