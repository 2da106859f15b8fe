"""The demo trains, saves and resumes, with the losses of its unsharded run."""

import re
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import train
from demo.job import prepare
from demo.options import parse_options

from .machine import placing
from .rank import Skip, output_of

SMALL = ["--batch-size", "4", "--context", "16", "--sample", "2"]


def command_line(rank):
    """As a user starts it, on two GPUs if there are two."""
    command = [sys.executable, train.__file__, "--device", rank.device_type, *SMALL]
    ranks = min(2, rank.gpu.device_count())
    saving = [*command, "--ranks", ranks, "--checkpoint", rank.folder / "state"]
    runs = [output_of([*saving, "--steps", steps]) for steps in (2, 4)]
    assert all(f" on {rank.device_type} (" in text for text in runs)
    assert "Resuming from step 2" in runs[1]
    losses = [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s", "".join(runs))]
    return compare(losses, unsharded_losses(rank)) | {"ranks": ranks}


def option(rank, flag, value):
    quantized = flag == "--quantize"
    expected = unsharded_losses(rank, *([] if quantized else [flag, value]))
    losses = resumed_losses(rank, flag, value)
    if quantized:
        assert losses != pytest.approx(expected, rel=1e-4), "The weights were not quantized."
    # Muon orthogonalizes in bf16, and rounding to 8 bits magnifies the smallest difference.
    tolerance = 1e-2 if quantized else 1e-4 if value == "adamw" else 1e-3
    return compare(losses, expected, tolerance) | placing(rank)


def vendor_backend(rank):
    name = "torch" if rank.simulated else "nccl"  # The latter needs NVIDIA's library.
    expected = unsharded_losses(rank)
    return compare(resumed_losses(rank, "--backend", name), expected) | {"backend": name}


def pretrained_model(rank):
    if not (find_spec("transformers") and find_spec("peft")):
        raise Skip("It needs transformers and peft, and this Python lacks one.")
    import transformers
    from tiny_transformers import byte_tokenizer

    model, export, text = (rank.folder / name for name in ("model", "export", "text"))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    text.write_text("".join(f"Day {day} brought {day**3} crows.\n" for day in range(11)))
    arguments = ["--model", model, "--data", text, "--lr", 0.01]
    expected = unsharded_losses(rank, *arguments)
    losses = resumed_losses(rank, *arguments, "--export", export)
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (model, export))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
    return compare(losses, expected)


def unsharded_losses(rank, *arguments):
    losses = run_demo(rank.join(alone=True), "--unsharded", "--steps", 4, *arguments)
    dist.destroy_process_group()
    return losses


def resumed_losses(rank, *arguments):
    device = rank.join()
    arguments = ["--ranks", rank.size, "--checkpoint", rank.folder / "state", *arguments]
    before = run_demo(device, *arguments, "--steps", 2)
    return before + run_demo(device, *arguments, "--steps", 4)


def run_demo(device, *arguments):
    options = parse_options([*SMALL, *map(str, arguments)])
    # Without --device, whose check would refuse ranks that share a GPU.
    return train.train(prepare(options), device)


def compare(losses, expected, tolerance=1e-4):
    assert losses == pytest.approx(expected, rel=tolerance), f"{losses}, but unsharded {expected}"
    rounded = [[round(loss, 6) for loss in each] for each in (losses, expected)]
    return dict(zip(["losses", "unsharded"], rounded, strict=True))
