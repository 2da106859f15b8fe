"""Train a language model on a text, with its weights sharded over several ranks.

    python examples/train.py
    python examples/train.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data notes.txt
    python examples/train.py --kill-at 40

This is an ordinary FSDP2 script that takes `fully_shard` from mfsdp_fsdp2. It starts itself under
torchrun, or runs under yours. With --device cuda, each rank takes a GPU. That path has run only on
a simulated one.
"""

import os
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from demo import checkpoint, launch, report, restart
from demo.job import Job, prepare
from demo.options import InputError, Options, parse_options
from mfsdp_fsdp2 import MXFP8, BlockFP8, fully_shard
from mfsdp_fsdp2.optim import AdamW8bit, MuonWithAdamW
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.optim import Optimizer

WARM_UP_STEPS = 5
FORMATS = {"mxfp8": MXFP8(), "fp8": BlockFP8()}


def train(job: Job, device: torch.device) -> list[float]:
    """Run on every rank. Returns the loss of each step that this call took."""
    options = job.options
    torch.manual_seed(options.seed)  # Every rank must build the same model.
    model = job.family.build_model().train()
    if options.unsharded:
        model.to(device)
    else:
        shard(model, device, options)
    # After sharding, which replaces the parameters.
    optimizer = make_optimizer(model, options)
    if job.steps_done:
        checkpoint.load(options.checkpoint, job.steps_done, model, optimizer)
    report.show_plan(job, model, device)
    recovery = restart.Recovery(job, model, optimizer) if options.kill_at else None
    steps_done = recovery.restore() if recovery else job.steps_done

    losses = []
    for step in report.steps_with_progress(job, steps_done):
        if recovery:
            recovery.kill_if_due(step)
        start = time.perf_counter()
        losses.append(take_step(job, step, model, optimizer, device))
        report.show_step(job, step, losses[-1], time.perf_counter() - start)
        if options.checkpoint and (step % options.save_every == 0 or step == options.steps):
            checkpoint.save(options.checkpoint, step, model, optimizer, job.identity)
            report.say(f"Saved step {step} in {options.checkpoint}")
        if recovery:
            recovery.save(step)

    if recovery:
        recovery.finish()
    report.show_memory(device)
    if options.export:
        job.family.export(model, options.export)
        report.say(f"Exported the model to {options.export}")
    report.show_sample(job, model, device)
    return losses


def shard(model: nn.Module, device: torch.device, options: Options) -> None:
    mesh, backend = init_device_mesh(device.type, (dist.get_world_size(),)), options.backend
    for block in find_blocks(model):
        fully_shard(block, mesh=mesh, backend=backend, quantize=FORMATS.get(options.quantize))
    # The root takes what is left, which keeps a head and its tied embedding together.
    fully_shard(model, mesh=mesh, backend=backend)


def make_optimizer(model: nn.Module, options: Options) -> Optimizer:
    if options.optimizer == "muon":
        return MuonWithAdamW(model, options.lr, adamw_lr=options.lr, adjust_lr_fn="match_rms_adamw")
    if options.optimizer == "adamw8bit":
        return AdamW8bit(model.parameters(), lr=options.lr)
    return torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)


def take_step(
    job: Job, step: int, model: nn.Module, optimizer: Optimizer, device: torch.device
) -> float:
    """Return the loss over all ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Data, dropout and learning rate follow from the step's number, so a resumed run is exact.
    tokens = job.batches.for_step(step).chunk(ranks)[rank].to(device)
    torch.manual_seed(hash((job.options.seed, step, rank)))
    for group in optimizer.param_groups:
        group["lr"] = job.options.lr * min(1, step / WARM_UP_STEPS)

    logits = job.family.logits(model, tokens[:, :-1])
    loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()

    mean = loss.detach() / ranks
    dist.all_reduce(mean)
    return mean.item()


def find_blocks(model: nn.Module) -> nn.ModuleList:
    """A transformer keeps its blocks in its largest module list."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=report.count_parameters, default=nn.ModuleList())


def main(arguments: list[str]) -> None:
    options = parse_options(arguments)
    try:
        job = prepare(options)
        if "RANK" not in os.environ:
            # Bad input should cost one line, not a traceback from every rank.
            job.family.check_weights()
            restarts = 1 if options.kill_at else 0
            with restart.snapshot_folder() if options.kill_at else nullcontext():
                launch.torchrun(__file__, arguments, options.ranks, restarts)
            return
        with launch.process_group(options.device) as device:
            train(job, device)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main(sys.argv[1:])
