"""On a GPU, every read and reuse of a buffer would be ordered after the write before it."""

import pytest
import torch
from fsdp_harness import BF16, Net, batch, mesh_2d, on_ranks, sgd, shard_blocks, square_loss
from mfsdp_fsdp2 import summary
from mfsdp_fsdp2._engine import mesh, streams
from recording_streams import Device, Stream, StreamedBackend


def races_in_training(patch, **options):
    device, seam = Device(), streams.streams_for(torch.device("cpu"))
    patch.setattr(seam, "_module", device)
    patch.setattr(seam, "_sides", {})
    patch.setattr(StreamedBackend, "recorder", device)
    patch.setattr(
        mesh, "_side_backend", lambda _, group: mesh.shared_backend(StreamedBackend, group)
    )
    model = shard_blocks(Net(4), backend=StreamedBackend, **options)
    optimizer = sgd(model.parameters())
    with device:
        for order in (None, [2, 0, 1]):  # the second step mispredicts
            for last in (False, True):
                model.set_requires_all_reduce(last)
                square_loss(lambda x, order=order: model(x, order), batch(), 0).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert set(seam._sides) == {"gather", "reduce"}
    assert summary(model).wait_seconds == pytest.approx(device.current_stream().stalls / 1000)
    return device.races


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"strategy": "zero1"}], ids=str)
@on_ranks()
def test_fsdp_has_no_races(options):
    with pytest.MonkeyPatch.context() as patch:
        assert races_in_training(patch, **options) == []


@pytest.mark.parametrize("spread", [False, True])
@on_ranks(4)
def test_hsdp_has_no_races(spread):
    with pytest.MonkeyPatch.context() as patch:
        assert races_in_training(patch, mesh=mesh_2d(), spread_optimizer=spread) == []


def no_wait(self):
    return self._transition.result


REMOVED = {
    "side streams do not wait for compute": (Stream, "wait_stream", lambda self, other: None),
    "compute does not wait for gathers": (streams.InFlight, "wait", no_wait),
    "compute does not wait for reductions": (streams.InFlight, "wait_readable", no_wait),
}


@pytest.mark.parametrize("removed", REMOVED)
@on_ranks()
def test_removing_a_wait_is_noticed(removed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*REMOVED[removed])
        assert races_in_training(patch)
