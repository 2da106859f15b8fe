"""Reads and checks everything that a run needs, before any rank depends on another."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import torch

from . import checkpoint
from .llama import ByteLlama
from .options import InputError, Options
from .text import Batches, read_text

if TYPE_CHECKING:
    from .huggingface import Pretrained


@dataclass(frozen=True)
class Job:
    options: Options
    family: "ByteLlama | Pretrained"
    batches: Batches
    prompt: list[int]
    identity: checkpoint.Identity
    steps_done: int
    notes: tuple[str, ...]


def prepare(options: Options) -> Job:
    check_devices(options)
    check_backend(options.backend)
    text = read_text(options.data, options.encoding) if options.data else "".join(topics.values())
    family = ByteLlama() if options.model is None else load_pretrained(options)
    tokens = family.encode(text)
    batches = Batches(tokens, options.batch_size, options.context, options.seed)
    identity = {
        "--model": family.identity,
        "--data": f"text {hashlib.sha256(text.encode()).hexdigest()[:8]}",
        "--batch-size": options.batch_size,
        "--context": options.context,
        "--seed": options.seed,
        "--optimizer": options.optimizer,
    }
    folder = options.checkpoint
    steps_done, notes = checkpoint.find(folder, identity) if folder else checkpoint.Saved()
    if steps_done > options.steps:
        raise InputError(
            f"The checkpoint in {options.checkpoint} is already at step {steps_done}. "
            "Raise --steps, or give --checkpoint another folder."
        )
    if options.kill_at:
        check_kill(options, steps_done)
    for folder in filter(None, [options.checkpoint, options.export]):
        check_writable(folder)
    return Job(options, family, batches, tokens[:12].tolist(), identity, steps_done, notes)


def load_pretrained(options: Options) -> "Pretrained":
    if not find_spec("transformers"):
        raise InputError("--model needs transformers. Run: pip install transformers")
    from .huggingface import Pretrained

    return Pretrained(options.model, options.context)


def check_devices(options: Options) -> None:
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", options.ranks))
    found = torch.get_device_module(options.device).device_count()
    if options.device != "cpu" and found < needed:
        raise InputError(
            f"Each of the {needed} ranks needs a GPU, but torch sees {found} of type "
            f"{options.device}. Lower --ranks, or use --device cpu."
        )


def check_backend(name: str | None) -> None:
    choices = ["auto", *sorted(entry_points(group="mfsdp.backends").names)]
    if name is not None and name not in choices:
        raise InputError(f"No backend is called {name!r}. Choose from {', '.join(choices)}.")


def check_kill(options: Options, steps_done: int) -> None:
    if not find_spec("mfsdp_reshard"):
        raise InputError("--kill-at needs mfsdp-reshard. Install it as you did mfsdp-fsdp2.")
    if options.kill_at <= steps_done:
        raise InputError(
            f"The checkpoint in {options.checkpoint} is already at step {steps_done}. "
            "Raise --kill-at, or give --checkpoint another folder."
        )


def check_writable(folder: Path) -> None:
    """Find out now, not when the training is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Name another.") from None
