"""Scenes for the pages on backends, resharding, performance and the architecture."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Twins, seeded, whole
from mfsdp_comm import open_backend
from mfsdp_comm.testing import CONTRACT_CHECKS
from mfsdp_fsdp2 import fully_shard, summary
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from . import Pages
from .training import assert_gradients_are_the_plain_models, plain_model

pages = Pages(
    "docs/architecture.md",
    "docs/backends.md",
    "docs/performance.md",
    "docs/resharding.md",
    "docs/writing-a-backend.md",
    "packages/mfsdp-comm/README.md",
    "packages/mfsdp-reshard/README.md",
)
pages.run_elsewhere("mfsdp_reshard.torchrec", "test_reshard_torchrec.py")
pages.run_elsewhere("init_process_group", "test_manual_commands.py")


@pages.scene("layout.rows(", size=0)
def tensors_end_to_end():
    names = yield {}
    rows = [[len(names["layout"].rows(name, rank)) for name in "ab"] for rank in range(2)]
    assert rows == [[4, 0], [1, 3]]


@pages.scene("fully_shard(model, backend=")
def naming_a_backend():
    model = plain_model()
    yield {"model": model}
    assert summary(model).backend == "shm"
    assert_gradients_are_the_plain_models(model)


@pages.scene("attach(model")
def attaching():
    model = plain_model()
    yield {"model": model}
    assert_gradients_are_the_plain_models(model)


@pages.scene("mfsdp_fsdp2 import summary")
def profiling():
    twins = Twins()
    names = yield {"model": twins.model, "train_step": lambda: twins.train(1)}
    assert any(event.name.startswith("mfsdp::wait for") for event in names["profile"].events())


@pages.scene("class AcmeBackend", size=1)
def custom_backend():
    names = yield {}
    with pytest.raises(RuntimeError, match="acme needs a GPU"):
        open_backend(names["AcmeBackend"])


@pages.scene("CONTRACT_CHECKS", size=0)
def contract():
    names = yield {}
    names["test_contract"](next(iter(CONTRACT_CHECKS)))


@pages.scene("trainer.state_dict()", size=4)
def trainer_and_server():
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1, 2])
    trainer, server = fully_shard(seeded(), mesh=mesh), seeded(seed=1)
    yield {"rank": rank, "trainer": trainer, "server": server}
    assert torch.equal(server.head.weight, seeded(seed=int(rank < 3)).head.weight)


@pages.scene("(source, destination)")
def transfers():
    mesh, full = DeviceMesh("cpu", [0, 1]), torch.arange(16.0).view(4, 4)
    source = {"w": distribute_tensor(full, mesh, [Shard(0)])}
    destination = {"w": distribute_tensor(torch.zeros(4, 4), mesh, [Shard(1)])}
    yield {"source": source, "destination": destination}
    assert torch.equal(whole(destination["w"]), full)


@pages.scene("reshard(model, optimizer", size=4)
def live_model():
    twins = Twins().train(1)
    yield {"model": twins.model, "optimizer": twins.optimizer}
    if dist.get_rank() < 2:
        twins.size = twins.divisor = 2
        twins.train(1)
