"""A small training job for the tests of snapshots, which also runs unsharded as their oracle."""

import os
import shutil
import warnings
from pathlib import Path

import mfsdp_fsdp2
import mfsdp_layout
import torch
import torch.distributed as dist
from mfsdp_fsdp2.optim import AdamW8bit, MuonWithAdamW
from mfsdp_reshard import Snapshots
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
    "8bit": lambda model: AdamW8bit(model.parameters(), lr=0.01, block_size=8),
    "muon": lambda model: MuonWithAdamW(model, lr=0.01, head=model[-1]),
}


class Loader:
    """Every rank takes the whole batch, so that gradients do not depend on the number of ranks."""

    def __init__(self):
        self.position = 0

    def next(self):
        self.position += 1
        return torch.randn(6, 16, generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Job:
    """`layout` is "whole", "stock", "hsdp", "stock-hsdp", "mfsdp" or a placement's class."""

    def __init__(self, layout="mfsdp", optimizer="adamw", *, seed=0, width=24):
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 13), nn.Tanh(), nn.Linear(13, 3)
        )
        if layout != "whole":
            size = dist.get_world_size()
            shape = (2, size // 2) if "hsdp" in layout else (size,)
            names = ("replicate", "shard")[-len(shape) :]
            options = {"mesh": init_device_mesh("cpu", shape, mesh_dim_names=names)}
            if hasattr(mfsdp_layout, layout):
                options["placement"] = getattr(mfsdp_layout, layout)(*[4] * ("Block" in layout))
            shard = fsdp.fully_shard if "stock" in layout else mfsdp_fsdp2.fully_shard
            for module in (self.model[0], self.model[2], self.model):
                shard(module, **options)
        self.optimizer = OPTIMIZERS[optimizer](self.model)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)
        self.loader = Loader()
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "data": self.loader,
        }

    def train(self, steps, snapshots=None):
        for _ in range(steps):
            self.model(self.loader.next()).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            if snapshots is not None:
                snapshots.save(self.loader.position, self.state)
        return self

    def weights(self):
        return torch.cat([whole(each).flatten() for each in self.model.state_dict().values()])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach().clone()


def unbroken(steps, optimizer="adamw"):
    return Job("whole", optimizer).train(steps).weights()


def open_on(root, nodes, *, shared=False, **options):
    """Snapshots for a rank of the node `nodes[rank]`, whose folder is named after it."""
    node = os.environ["MFSDP_NODE"] = nodes[dist.get_rank()]
    return Snapshots(Path(root, "shared" if shared else node), **options)


def save(root, nodes, steps=2, layout="mfsdp", optimizer="adamw", **options):
    """Train from the start, with a snapshot after each step. Returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        snapshots = open_on(root, nodes, **options)
        Job(layout, optimizer).train(steps, snapshots)
        snapshots.wait()
    return [str(each.message) for each in caught if "snapshots" in str(each.message)]


def resume(root, nodes, until=4, layout="mfsdp", optimizer="adamw", saves=False, **options):
    """Restore into a job with other weights. Returns the step, the last weights and warnings."""
    job = Job(layout, optimizer, seed=1)
    snapshots = open_on(root, nodes, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = snapshots.restore(job.state)
    job.train(until - step, snapshots if saves else None)
    snapshots.wait()
    return step, job.weights(), " ".join(str(each.message) for each in caught)


def check(results, step, until=4, optimizer="adamw"):
    """That `resume` began at `step` and ended as an unbroken run. Returns the warnings."""
    for restored, weights, _ in results:
        assert restored == step
        torch.testing.assert_close(weights, unbroken(until, optimizer), rtol=0, atol=1e-6)
    return results[0][2]


def lose(root, nodes):
    for node in nodes:
        shutil.rmtree(Path(root, node))


def files(root, pattern="*"):
    return sorted(path for path in Path(root).rglob(pattern) if path.is_file())
