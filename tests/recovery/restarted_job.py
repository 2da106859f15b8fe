"""Runs the training script in docs/restarts.md, and checks what its attempts did.

An *attempt* is one start of all the ranks. Each rank appends its events to the job's journal.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

import manual
import pytest
import torch
import torch.distributed as dist
from mfsdp_fsdp2 import fully_shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

MICRO_BATCHES, MICRO_BATCH_SIZE = 12, 2
BATCH = MICRO_BATCHES * MICRO_BATCH_SIZE


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Dropout(0.3), nn.Linear(13, 8))


def samples(first, count):
    generators = (torch.Generator().manual_seed(index) for index in range(first, first + count))
    return torch.stack([torch.randn(8, generator=each) for each in generators])


def compute_loss(model, inputs):
    return (model(inputs) - inputs.flip(1)).square().mean()


def unbroken_losses(steps):
    """By step, from a plain loop."""
    model, losses = plain_model(), defaultdict(float)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 0.1 + 0.9 * (step - 1) / 20)
        for first in range((step - 1) * BATCH, step * BATCH, MICRO_BATCH_SIZE):
            torch.manual_seed(first)
            loss = compute_loss(model, samples(first, MICRO_BATCH_SIZE)) / MICRO_BATCHES
            loss.backward()
            losses[step] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


class Rank:
    """One rank of an attempt, whose environment is as torchrun sets it."""

    def __init__(self, root, host, attempt):
        self.root, self.host, self.attempt = root, host, attempt
        self._journal = os.open(root / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, event, *values):
        size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        line = json.dumps([self.attempt, size, rank, event, values])
        os.write(self._journal, f"{line}\n".encode())

    def train(self, steps, *, checkpoint_every=1000, seconds=120, replicas=1):
        def build_model():
            shape = (replicas, dist.get_world_size() // replicas)[replicas == 1 :]
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
            model = plain_model()
            fully_shard(model[0], mesh=mesh)
            return fully_shard(model, mesh=mesh)

        names = {
            "TIMEOUT": timedelta(seconds=seconds),
            "MICRO_BATCHES": MICRO_BATCHES,
            "MICRO_BATCH_SIZE": MICRO_BATCH_SIZE,
            "STEPS": steps,
            "CHECKPOINT_EVERY": checkpoint_every,
            "build_model": build_model,
            "read_samples": self.read_samples,
            "compute_loss": compute_loss,
            "log": self.log,
        }
        folders = {"/dev/shm/my-job": self.host, "/shared/my-job": "checkpoints"}
        folders = {shown: str(self.root / name) for shown, name in folders.items()}
        manual.find("docs/restarts.md", "def resume").run(names, **folders)

    def read_samples(self, first, count):
        self.note("samples", *range(first, first + count))
        return samples(first, count)

    def log(self, step, loss):
        self.note("loss", step, loss)


@dataclass
class Attempt:
    size: int
    losses: list = field(default_factory=list)  # Each rank's (step, loss), for each step.
    samples: dict = field(default_factory=lambda: defaultdict(list))  # By steps taken before.
    others: list = field(default_factory=list)  # (event, values)

    @property
    def steps(self):
        return sorted({step for step, _ in self.losses})

    def noted(self, event):
        return [values for name, values in self.others if name == event]


def read_journal(root):
    """The attempts so far, in order."""
    attempts, taken = {}, defaultdict(int)
    text = (root / "journal").read_text() if (root / "journal").exists() else ""
    for line in text.split("\n")[:-1]:
        name, size, rank, event, values = json.loads(line)
        attempt = attempts.setdefault(name, Attempt(size))
        if event == "samples":
            attempt.samples[taken[name, rank]] += values
        elif event == "loss":
            attempt.losses.append(values)
            taken[name, rank] += 1
        else:
            attempt.others.append((event, values))
    return list(attempts.values())


def check_against_an_unbroken_run(attempts, steps):
    """Returns how many steps each attempt took again, counting one that had only begun."""
    expected, begun, redone = unbroken_losses(steps), 0, []
    for attempt in (each for each in attempts if each.samples):
        first = min(attempt.samples[0]) // BATCH + 1
        assert attempt.steps == list(range(first, first + len(attempt.steps)))
        for step, loss in attempt.losses:
            assert loss == pytest.approx(expected[step], rel=1e-5), f"step {step}"
            assert sorted(attempt.samples[step - first]) == list(
                range((step - 1) * BATCH, step * BATCH)
            )
        redone.append(begun - first + 1)
        begun = max(begun, first + max(attempt.samples))
    assert {step for each in attempts for step in each.steps} == set(range(1, steps + 1))
    return redone
