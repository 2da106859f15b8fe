"""--kill-at: a rank is killed, torchrun restarts the job, and it goes on from a snapshot.

Each rank plays a host, with a snapshot folder of its own. The killed one loses its folder too, so
its shards come back from the copy that another rank holds. docs/restarts.md does this on a cluster.
"""

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from . import checkpoint
from .job import Job
from .options import SNAPSHOT_FOLDER
from .report import say


@contextmanager
def snapshot_folder() -> Iterator[None]:
    """Around torchrun, since the folder must outlive the ranks."""
    with tempfile.TemporaryDirectory(prefix="mfsdp-demo-") as folder:
        os.environ[SNAPSHOT_FOLDER] = folder
        yield


class Recovery:
    def __init__(self, job: Job, model: nn.Module, optimizer: Optimizer) -> None:
        from mfsdp_reshard import Snapshots  # The rest of the demo runs without this package.

        self._job, self._state = job, {"model": model, "optimizer": optimizer}
        self._is_restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
        self._victim = dist.get_world_size() - 1
        os.environ["MFSDP_NODE"] = host = f"host-{dist.get_rank()}"
        folder = Path(os.environ[SNAPSHOT_FOLDER], host)
        if self._is_restarted and dist.get_rank() == self._victim:
            shutil.rmtree(folder, ignore_errors=True)
        self._snapshots = Snapshots(folder)

    def restore(self) -> int:
        """Load the newest of the snapshot and the checkpoint, and return its step."""
        job, step = self._job, self._snapshots.restore(self._state) or 0
        if step > job.steps_done:
            say(f"Restarted, and restored step {step} from the snapshots that survived")
            return step
        if self._is_restarted:
            say(f"Restarted, with no snapshot newer than step {job.steps_done}")
        if 0 < step < job.steps_done:  # It has replaced the newer checkpoint.
            checkpoint.load(job.options.checkpoint, job.steps_done, *self._state.values())
        return job.steps_done

    def save(self, step: int) -> None:
        self._snapshots.save(step, self._state)

    def finish(self) -> None:
        self._snapshots.remove()

    def kill_if_due(self, step: int) -> None:
        if step == self._job.options.kill_at and not self._is_restarted:
            say(f"Killing rank {self._victim} at step {step}. Its snapshots will be lost too.")
            dist.barrier()  # Or torchrun could end rank 0 before it has said so.
            if dist.get_rank() == self._victim:
                os.kill(os.getpid(), signal.SIGKILL)
