"""A fault in `reshard` leaves the device's communicator, and so the model, usable."""

import pytest
import torch.distributed as dist
from device_harness import device_mesh, on_devices
from device_training import twins_on_device
from fsdp_harness import Net
from mfsdp_fsdp2.relayout import Relayout
from mfsdp_reshard import reshard
from mfsdp_reshard._mover import Mover
from reshard_faults import fail_at


class Job:
    def __init__(self):
        self.twins = twins_on_device(lambda: Net(1), strategy="zero1").train(1)
        self.twins.backward()

    @property
    def is_new(self):
        return self.twins.model.head.weight.device_mesh.ndim == 2

    def reshard(self):
        mesh = device_mesh(dist.get_world_size(), 1)
        reshard(self.twins.model, self.twins.optimizer, mesh, staging_bytes=4096)


@pytest.mark.parametrize(
    "stage, fault",
    [
        ((Relayout, "reduce_gradients", 1), "memory"),
        ((Relayout, "connect", 1), "memory"),
        ((Mover, "_land", 2), "SIGINT"),
        ((Relayout, "commit", 0), "memory"),
    ],
    ids=lambda each: each if isinstance(each, str) else each[1],
)
@on_devices(2)
def test_the_old_model_trains_on(stage, fault):
    job, last = Job(), dist.get_world_size() - 1
    if stage[0] is Mover and not last:  # a lone rank receives nothing
        stage = (Relayout, "allocate", 0)
    fail_at(job, stage, fault, [last])
    assert not job.is_new
    job.twins.train(1)
    job.reshard()
    job.twins.train(1)
