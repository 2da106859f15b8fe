"""Fine-tune a Hugging Face model with LoRA and Trainer, its weights sharded over all ranks.

torchrun --standalone --nproc-per-node 2 examples/huggingface_lora.py MODEL TEXT_FILE FOLDER
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from mfsdp_fsdp2.integrations import huggingface

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a causal language model on the Hub, or its folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file to learn")
    parser.add_argument("folder", help="where checkpoints and the adapter go")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(options.text.read_text("utf-8"), verbose=False))
    if len(tokens) < CONTEXT:
        parser.error(f"{options.text} has {len(tokens)} tokens, and needs at least {CONTEXT}.")
    examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]

    # These come first: they start the process group and choose each rank's device.
    args = transformers.TrainingArguments(
        options.folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        learning_rate=3e-4,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = huggingface.load_sharded(options.model, dtype=torch.float32, peft_config=lora)
    # The examples are equally long, and the usual collator needs a padding token all the same.
    stack = transformers.default_data_collator
    trainer = huggingface.Trainer(
        model, args, data_collator=stack, train_dataset=examples, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
