"""Scenes for the page on weight sync."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from mfsdp_fsdp2 import fully_shard
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from . import Pages

pages = Pages("docs/weight-sync.md")
pages.run_elsewhere("trainer-host:29600", "weight_sync/test_sync_two_jobs.py")

ROWS = {"q_proj": 8, "k_proj": 4, "v_proj": 4, "gate_proj": 4, "up_proj": 4}


def layers(rows):
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict((name, nn.Linear(8, n, bias=False)) for name, n in rows.items())
    )


@pages.scene("a Phi-3", size=4)
def llama_and_phi3():
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1, 2])
    trainer, server = (
        fully_shard(layers(ROWS), mesh=mesh),
        layers({"qkv_proj": 16, "gate_up_proj": 8}),
    )

    @torch.no_grad()
    def train_step():
        for weight in trainer.parameters():
            weight.mul_(2)

    names = yield {"rank": rank, "trainer": trainer, "server": server, "train_step": train_step}
    assert names["sync"].version == 3
    actual, start = (torch.cat(list(each.parameters())) for each in (server, layers(ROWS)))
    assert rank < 3 or torch.equal(actual, 8 * start)


@pages.scene("TensorParallel(", size=4)
def vllm_slices():
    rank, rows = dist.get_rank(), ROWS | {"o_proj": 8, "down_proj": 8, "embed_tokens": 7}
    source = layers(rows).state_dict()
    shapes = {"qkv_proj": (6, 8), "gate_up_proj": (2, 8), "embed_tokens": (2, 8)}
    shapes |= {"o_proj": (8, 2), "down_proj": (8, 2)}
    destination = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    names = yield {"source": source, "destination": destination, "tp_rank": rank, "tp_size": 4}
    names["sync"].run(source, destination)
    assert torch.equal(
        destination["qkv_proj.weight"][4:], source["v_proj.weight"].chunk(2)[rank // 2]
    )
