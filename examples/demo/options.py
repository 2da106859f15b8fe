"""The command line."""

import argparse
import math
import os
from pathlib import Path

import torch

Options = argparse.Namespace

# Each pair is for training the built-in model, then for fine-tuning a --model.
DEFAULTS = {"steps": (100, 10), "batch_size": (16, 4), "lr": (3e-3, 5e-5), "sample": (200, 30)}
# The environment variable in which the launcher tells the ranks where to keep snapshots.
SNAPSHOT_FOLDER = "MFSDP_DEMO_SNAPSHOTS"


class InputError(Exception):
    """Something the user can put right. The message is one line, with the cause and the cure."""


def parse_options(arguments: list[str]) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments)
    for name, (from_scratch, fine_tuning) in DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, from_scratch if options.model is None else fine_tuning)
    # A reference run starts from the beginning, not from the run it is compared with.
    if options.model and not options.checkpoint and not options.unsharded:
        options.checkpoint = Path("checkpoints", Path(options.model).resolve().name)
    started = int(os.environ.get("WORLD_SIZE", 0))  # By torchrun.
    options.ranks = options.ranks or started or (1 if options.unsharded else 2)
    conflicts = {
        f"--ranks is {options.ranks}, but torchrun started {started}": (
            started not in (0, options.ranks)
        ),
        f"--batch-size {options.batch_size} must be a multiple of the {options.ranks} ranks": (
            options.batch_size % options.ranks
        ),
        "--unsharded takes one rank, no --backend and no --export": (
            options.unsharded and (options.ranks > 1 or options.backend or options.export)
        ),
        "--quantize needs a sharded run": options.unsharded and options.quantize,
        "--encoding needs --data": options.encoding and not options.data,
        "--export needs --model": options.export and not options.model,
        "--save-every needs --checkpoint": options.save_every and not options.checkpoint,
        "--kill-at needs a sharded run on two ranks or more, so that one survives": (
            options.kill_at and options.ranks < 2
        ),
        f"--kill-at {options.kill_at} is past the last step, {options.steps}": (
            options.kill_at and options.kill_at > options.steps
        ),
        "--kill-at starts its own torchrun. Run this script with python": (
            options.kill_at and started and SNAPSHOT_FOLDER not in os.environ
        ),
    }
    for message, found in conflicts.items():
        if found:
            parser.exit(2, f"Error: {message}.\n")
    options.save_every = options.save_every or 100
    return options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a small Llama from scratch, or fine-tune a Hugging Face model.",
        allow_abbrev=False,
    )

    def add(flag: str, kind: object, metavar: str, text: str, default: object = None) -> None:
        if pair := DEFAULTS.get(flag[2:].replace("-", "_")):
            text += " (default: {}, or {} with --model)".format(*pair)
        elif default is not None:
            text += f" (default: {default})"
        parser.add_argument(flag, type=kind, metavar=metavar, help=text, default=default)

    add("--model", str, "NAME", "a Hugging Face causal model, or a folder that holds one")
    add("--data", Path, "FILE", "the text to learn (default: Python's own documentation)")
    add("--encoding", str, "NAME", "the text's encoding, if it is not UTF-8, UTF-16 or UTF-32")
    add("--steps", positive_integer, "N", "the step to stop after, counting resumed ones")
    add("--batch-size", positive_integer, "N", "sequences per step, over all ranks")
    add("--context", positive_integer, "N", "tokens per sequence", 128)
    add("--lr", positive_number, "RATE", "the learning rate")
    add("--seed", int, "N", "seeds the initial weights, the data order and dropout", 0)
    add("--sample", positive_integer, "N", "tokens to generate at the end")
    add(
        "--checkpoint",
        Path,
        "FOLDER",
        "where to save and resume (default: nowhere, or checkpoints/NAME with --model)",
    )
    add("--save-every", positive_integer, "N", "steps between checkpoints (default: 100)")
    add("--export", Path, "FOLDER", "where to write the fine-tuned model for from_pretrained")
    add("--ranks", positive_integer, "N", "processes to start (default: 2)")
    add("--kill-at", positive_integer, "STEP", "kill a rank there, and go on from a snapshot")
    add("--backend", str, "NAME", "the communication backend, as in fully_shard")
    parser.add_argument(
        "--optimizer",
        choices=["adamw", "adamw8bit", "muon"],
        default="adamw",
        help="(default: adamw)",
    )
    parser.add_argument(
        "--quantize", choices=["mxfp8", "fp8"], help="gather the blocks' matrices in this format"
    )
    parser.add_argument("--device", choices=device_types(), default="cpu", help="(default: cpu)")
    parser.add_argument(
        "--unsharded", action="store_true", help="train in one process without mfsdp, to compare"
    )
    return parser


def device_types() -> list[str]:
    """CUDA is always offered, so that asking for it without a GPU gets a helpful error."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cuda")
    return sorted({"cpu", "cuda", accelerator.type})


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)
