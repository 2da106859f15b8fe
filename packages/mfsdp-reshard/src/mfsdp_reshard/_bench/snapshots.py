"""Snapshots beside a plain copy and torch's checkpoints. See Note [Cases on two hosts]."""

import contextlib
import os
import secrets
import shutil
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from mfsdp_comm.bench_support import Job
from torch import nn
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh

from .. import _compat as compat
from .._snapshots import Snapshots
from .timing import Rivals, clock

try:
    from mfsdp_fsdp2 import fully_shard
except ImportError:
    raise click.UsageError("--case snapshots trains a model. Install mfsdp-fsdp2.") from None

BYTES_PER_SECOND = None

_MEMORY = Path("/dev/shm")
# With AdamW's two moments, 512 MiB.
_LAYERS, _WIDTH, _TOKENS = 32, 1182, 128
_STEPS = 10
_CADENCES = {"no snapshots": 0, "every step": 1, "every tenth": 10}


@dataclass(frozen=True)
class Result:
    state_bytes: int
    milliseconds: dict[str, float]
    step_milliseconds: dict[str, float]
    """By how often the step is followed by a snapshot."""


class _Training:
    def __init__(self, width: int, device: torch.device) -> None:
        torch.manual_seed(0)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        layers = [nn.Linear(width, width, bias=False, device=device) for _ in range(_LAYERS)]
        self.model = nn.Sequential(*layers)
        for layer in layers:
            nn.init.normal_(layer.weight, std=width**-0.5)
            fully_shard(layer, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        self.steps, self._batch = 0, torch.randn(_TOKENS, width, device=device)

    def step(self) -> None:
        self.model(self._batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def shards(self) -> list[torch.Tensor]:
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        tensors = [*self.model.state_dict().values(), *(each for each in moments if each.ndim)]
        return compat.local_tensors(tensors)


def measure(job: Job, repeats: int, shrink: int) -> Result:
    training = _Training(_WIDTH // shrink, job.device)
    training.step()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    with _scratch_folder() as folder:
        snapshots = Snapshots(folder / f"snapshots-{job.rank}")
        times = _time_saves(training, snapshots, folder / "checkpoint", repeats, job.device)
        times |= _time_loads(training, snapshots, folder / "checkpoint", repeats, job.device)
        steps = _time_steps(training, snapshots, max(1, repeats // 5), job.device)
    nbytes = 3 * sum(each.numel() * each.element_size() for each in training.model.parameters())
    return Result(nbytes, times, steps)


def table(result: Result) -> str:
    times, steps = result.milliseconds, result.step_milliseconds
    lines = [f"Snapshots of {result.state_bytes / 2**20:.0f} MiB", f"  {'':24}{'ms':>9}"]
    for base, names in (
        ("plain copy", ["plain copy", "save", "dcp.async_save", "save and wait"]),
        ("restore", ["restore", "dcp.load", "dcp.load from disk"]),
    ):
        lines += [f"  {n:24}{times[n]:9.1f}  {times[n] / times[base]:5.2f} x {base}" for n in names]
    for name, ms in steps.items():
        added = ms / steps["no snapshots"] - 1
        lines.append(f"  {f'step, {name}':24}{ms:9.1f}" + f"  {added:+.1%}" * bool(_CADENCES[name]))
    return "\n".join(lines)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    name = [f"mfsdp-bench-{secrets.token_hex(8)}"]
    dist.broadcast_object_list(name, device=torch.device("cpu"))
    (folder := _MEMORY / name[0]).mkdir(0o700, exist_ok=True)
    try:
        yield folder
        _barrier()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _time_saves(
    training: _Training, snapshots: Snapshots, checkpoint: Path, repeats: int, device: torch.device
) -> dict[str, float]:
    """How long each call blocks. What it leaves to the background ends before the next begins."""
    shards = training.shards()
    futures: list[Any] = []
    # Its collectives run in the background, so it needs a group of its own.
    group = dist.new_group(backend="gloo")
    pinned = device.type != "cpu"
    copies = [torch.empty(each.shape, device="cpu", pin_memory=pinned) for each in shards]

    def save() -> None:
        snapshots.save(training.steps, training.state)

    def save_and_wait() -> None:
        save()
        snapshots.wait()

    def settle() -> None:
        snapshots.wait()
        while futures:
            futures.pop().result()

    def checkpoint_in_background() -> None:
        writer = FileSystemWriter(checkpoint, overwrite=True)
        futures.append(async_save(training.state, storage_writer=writer, process_group=group))

    rivals = {
        "plain copy": lambda: compat.copy_each(copies, shards, non_blocking=True),
        "save": save,
        "dcp.async_save": checkpoint_in_background,
        "save and wait": save_and_wait,
    }
    return _race(rivals, repeats, device, settle)


def _time_loads(
    training: _Training, snapshots: Snapshots, checkpoint: Path, repeats: int, device: torch.device
) -> dict[str, float]:
    """Like the snapshots, `checkpoint` is in memory."""
    _spread(checkpoint)
    on_disk = tempfile.TemporaryDirectory()
    expected = [each.clone() for each in training.shards()]

    def prepare() -> None:
        """Check what the last rival loaded, and wipe it."""
        shards = training.shards()
        if not all(torch.equal(*pair) for pair in zip(shards, expected, strict=True)):
            raise click.ClickException("The restored state differs from the saved one.")
        for each in shards:
            each.zero_()
        _drop_from_page_cache(Path(on_disk.name))

    rivals = {
        "restore": lambda: snapshots.restore(training.state),
        "dcp.load": lambda: load(training.state, checkpoint_id=checkpoint),
        "dcp.load from disk": lambda: load(training.state, checkpoint_id=on_disk.name),
    }
    with on_disk:
        shutil.copytree(checkpoint, on_disk.name, dirs_exist_ok=True)
        prepare()
        times = _race(rivals, repeats, device, prepare)
    snapshots.restore(training.state)
    return times


def _time_steps(
    training: _Training, snapshots: Snapshots, repeats: int, device: torch.device
) -> dict[str, float]:
    def train(cadence: int) -> None:
        for number in range(_STEPS):
            if cadence and number % cadence == 0:
                snapshots.save(training.steps, training.state)
            training.step()
        snapshots.wait()

    for _ in range(2):  # A run's first two saves make its files.
        training.step()
        snapshots.save(training.steps, training.state)
    snapshots.wait()
    rivals = {name: partial(train, cadence) for name, cadence in _CADENCES.items()}
    times = _race(rivals, repeats, device, lambda: None, untimed=0)
    return {name: ms / _STEPS for name, ms in times.items()}


def _race(
    rivals: Rivals, repeats: int, device: torch.device, after: Callable[[], None], untimed: int = 1
) -> dict[str, float]:
    """As `timing.race`, with untimed work `after` each rival."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(untimed + repeats):
        for name, rival in rivals.items():
            times[name].append(clock(rival, device))
            after()
    return {name: statistics.median(each[untimed:]) for name, each in times.items()}


def _spread(checkpoint: Path) -> None:
    """`dcp.load` wants a shared folder. Real hosts get all of the files instead."""
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, sorted(path.name for path in checkpoint.iterdir()))
    for name in sorted(set().union(*names) - set(names[0]).intersection(*names)):
        owner = next(rank for rank, each in enumerate(names) if name in each)
        content: list[Any] = [
            (checkpoint / name).read_bytes() if dist.get_rank() == owner else None
        ]
        dist.broadcast_object_list(content, owner, device=torch.device("cpu"))
        (checkpoint / name).write_bytes(content[0])
    _barrier()


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _barrier() -> None:
    dist.all_reduce(torch.zeros(1, device="cpu"))
