"""PyTorch's DTensor functions, given the placements of a parameter with uneven rows."""

import inspect

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import assert_same, mesh_2d, on_ranks
from mfsdp_fsdp2 import fully_shard
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

WHOLE = torch.arange(6 * 64.0).view(6, 64)


def heads():
    """Weights whose rows are not FSDP2's: on a plain mesh, with replicas, and tensor-parallel."""
    for kind in ("plain", "replicas", "parallel"):
        model, mesh = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 6)), None
        if kind == "parallel":
            parallelize_module(model[1], mesh_2d(("dp", "tp"))["tp"], ColwiseParallel())
            mesh = mesh_2d(("dp", "tp"))["dp"]
        weight = fully_shard(model, mesh=mesh_2d() if kind == "replicas" else mesh)[1].weight
        yield weight.detach().copy_(WHOLE)


def assert_same_rows(tensor, weight):
    assert tensor.placements == weight.placements
    assert torch.equal(tensor.to_local(), weight.to_local())
    assert_same(tensor * 2 + tensor.sum(), WHOLE * 2 + WHOLE.sum())


@on_ranks(4)
def test_each_way_to_build_a_tensor_gives_the_parameters_rows():
    for weight in heads():
        mesh, placements, local = weight.device_mesh, weight.placements, weight.to_local()
        own = WHOLE + dist.get_rank()
        whole = DTensor.from_local(WHOLE, mesh, [Replicate()] * mesh.ndim)
        mean = DTensor.from_local(WHOLE, mesh, [Partial("avg")] * mesh.ndim)
        for tensor in [
            distribute_tensor(own, mesh, placements),
            distribute_tensor(WHOLE, device_mesh=mesh, placements=placements, src_data_rank=None),
            whole.redistribute(placements=placements),
            mean.redistribute(mesh, placements),
            whole.redistribute(mesh, [Shard(1)] * mesh.ndim).redistribute(mesh, placements),
            DTensor.from_local(local, mesh, placements),
            DTensor.from_local(local, mesh, placements, shape=WHOLE.shape, stride=WHOLE.stride()),
            DTensor(local, weight._spec, requires_grad=False),
            dtensor.ones(6, 64, device_mesh=mesh, placements=placements) * weight,
        ]:
            assert_same_rows(tensor, weight)
        assert torch.equal(own, WHOLE + dist.get_rank())
        assert_same(DTensor.from_local(local.sum(1), mesh, placements), WHOLE.sum(1))
        assert {placements: 1}[distribute_tensor(WHOLE, mesh, placements).placements] == 1


@on_ranks(4)
def test_gradients_flow_back():
    weight = next(heads())
    mesh, placements = weight.device_mesh, weight.placements
    local = weight.to_local().clone().requires_grad_()
    DTensor.from_local(local, mesh, placements).square().sum().backward()
    assert torch.equal(local.grad, local * 2)
    for placement in (Replicate(), Shard(1)):
        local = distribute_tensor(WHOLE, mesh, [placement]).to_local().clone().requires_grad_()
        stock = DTensor.from_local(local, mesh, [placement])
        stock.redistribute(placements=placements).square().sum().backward()
        assert torch.equal(local.grad, local * 2)


@on_ranks(4)
def test_random_factories():
    weight = next(heads())
    for name in ("rand", "randn"):
        torch.manual_seed(0)
        where = {"device_mesh": weight.device_mesh, "placements": weight.placements}
        drawn = getattr(dtensor, name)(6, 64, **where)
        torch.manual_seed(0)
        assert drawn.placements == weight.placements
        assert_same(drawn, getattr(torch, name)(6, 64))


@on_ranks(4)
def test_what_cannot_be_right_names_the_setting():
    weight, replicated, _ = heads()
    mesh, placements = weight.device_mesh, weight.placements
    taller = DTensor.from_local(torch.ones(8, 64), mesh, [Replicate()])
    for attempt in [
        lambda: placements[0].local_shard_size_and_offset(6, 4, dist.get_rank()),
        lambda: placements[0]._split_tensor(WHOLE, 4),
        lambda: taller.redistribute(placements=placements),
        lambda: DTensor.from_local(torch.ones(7, 64), mesh, placements),
        lambda: replicated.redistribute(placements=[Shard(1), replicated.placements[1]]),
    ]:
        with pytest.raises(ValueError, match=r"EvenChunks\(\).*MFSDP_PLACEMENT=even"):
            attempt()
    # As when an embedding is resized: no rows are implied, and the result says which it has.
    resized = distribute_tensor(torch.ones(8, 64), mesh, placements)
    assert type(resized.placements[0]) is Shard and resized.to_local().shape == (2, 64)


def test_signatures_are_kept():
    assert "src_data_rank" in inspect.signature(distribute_tensor).parameters
