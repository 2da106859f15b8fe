"""What the demo prints. Every rank calls these functions, and rank 0 speaks."""

import resource
import sys

import mfsdp_fsdp2
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from .job import Job

MOST_LOSS_LINES = 20
TEMPERATURE = 0.7


def say(text: str) -> None:
    if dist.get_rank() == 0:
        # A sample may hold characters that the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def describe(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device.type} ({name(device)})" if name else device.type


def show_plan(job: Job, model: nn.Module, device: torch.device) -> None:
    options = job.options
    how = "unsharded"
    if not options.unsharded:
        how = f"sharded over {options.ranks} ranks, backend {mfsdp_fsdp2.summary(model).backend}"
    size = f"{count_parameters(model):,} parameters"
    say(f"Training {job.family.name} ({size}) on {describe(device)}, {how}")
    for note in job.notes:
        say(note)
    if job.steps_done == options.steps:
        say(f"{options.checkpoint} is already at step {job.steps_done}. Raise --steps to go on.")
    elif job.steps_done:
        say(f"Resuming from step {job.steps_done} in {options.checkpoint}, the newest whole one")


def steps_with_progress(job: Job, steps_done: int) -> tqdm:
    """Count the remaining steps, with a bar when rank 0 writes to a terminal."""
    steps = range(steps_done + 1, job.options.steps + 1)
    hidden = None if dist.get_rank() == 0 else True
    return tqdm(steps, unit="step", leave=False, disable=hidden)


def show_step(job: Job, step: int, loss: float, seconds: float) -> None:
    options = job.options
    interval = max(1, (options.steps - job.steps_done) // MOST_LOSS_LINES)
    if step % interval == 0 or step in (job.steps_done + 1, options.steps):
        speed = options.batch_size * options.context / seconds
        say(f"step {step:>4}/{options.steps}  loss {loss:.6f}  {speed:,.0f} tokens/s")


def show_memory(device: torch.device) -> None:
    if device.type != "cpu":
        peak = torch.get_device_module(device).max_memory_allocated(device)
        kind = f"allocated on {device.type}"
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        kind = "resident, PyTorch itself included"
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, peak)
    say(f"Peak memory per rank ({kind}): " + ", ".join(f"{n / 2**20:,.0f} MiB" for n in peaks))


@torch.no_grad()
def show_sample(job: Job, model: nn.Module, device: torch.device) -> None:
    """Continue the text's opening. Every rank takes part, as each holds part of the weights."""
    model.eval()
    torch.manual_seed(job.options.seed)
    tokens = torch.tensor([job.prompt], device=device)
    for _ in range(job.options.sample):
        logits = job.family.logits(model, tokens[:, -job.options.context :])[:, -1]
        chosen = torch.multinomial(torch.softmax(logits / TEMPERATURE, dim=-1), 1)
        tokens = torch.cat([tokens, chosen], dim=1)
    say(f"Sample:\n{job.family.decode(tokens[0].tolist())}")
