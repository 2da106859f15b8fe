"""Scenes for the page on snapshots."""

import os
import shutil
from unittest import mock

import mfsdp_reshard
import torch
import torch.distributed as dist
from fsdp_harness import Twins
from mfsdp_reshard import Snapshots

from . import Pages

pages = Pages("docs/snapshots.md")


def on_own_node(folder, **options):
    node = os.environ["MFSDP_NODE"] = f"node{dist.get_rank()}"
    return Snapshots(node + folder, **options)


@pages.scene("train_step(step)")
def resuming():
    old, new, taken = Twins().train(2), Twins(), []
    old_scheduler, scheduler = (torch.optim.lr_scheduler.StepLR(t.optimizer, 9) for t in (old, new))
    state = {"model": old.model, "optimizer": old.optimizer, "scheduler": old_scheduler}
    on_own_node("/dev/shm/my-job").save(2, state)
    new.plain, new.plain_optimizer = old.plain, old.plain_optimizer
    with mock.patch.object(mfsdp_reshard, "Snapshots", on_own_node):
        yield {
            "model": new.model,
            "optimizer": new.optimizer,
            "scheduler": scheduler,
            "steps": 4,
            "train_step": lambda step: taken.append(step) or new.train(1),
        }
    assert taken == [3, 4]


@pages.scene("per_rank=")
def per_rank_state():
    model, snapshots = Twins().model, on_own_node("")
    rng = torch.Generator().manual_seed(dist.get_rank()).get_state()
    snapshots.save(1, {"model": model, "data": {"samples": 8, "rng": rng}})
    names = yield {"model": model, "snapshots": snapshots}
    assert names["state"]["data"]["samples"] == 8
    assert torch.equal(names["state"]["data"]["rng"], rng)


@pages.scene("load_checkpoint(state)")
def falling_back():
    snapshots, state = on_own_node("", copies=1), {"own": dist.get_rank()}
    snapshots.save(9, state)
    snapshots.wait()
    if dist.get_rank():
        shutil.rmtree("node1")
    names = yield {"snapshots": snapshots, "state": state, "load_checkpoint": lambda state: 5}
    assert names["done"] == 5
