"""`transfer` on the parameters of mfsdp models, whose ranks hold uneven rows or none."""

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic
from mfsdp_reshard import transfer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 13), torch.nn.Tanh(), torch.nn.Linear(13, 2))
    model.scale = torch.nn.Parameter(torch.rand(()))
    return model


def between_models(old, new):
    mesh, plain, inputs = init_device_mesh("cpu", (3,)), build(0), torch.ones(2, 6)
    source = fully_shard(build(0), mesh=mesh, placement=old)
    destination = fully_shard(build(1), mesh=mesh, placement=new)
    parameters = dict(destination.named_parameters())
    with torch.no_grad():
        destination(inputs)  # The weights that this gathers must not be used again.
        destination.reshard()
        transfer(dict(source.named_parameters()), parameters)
        torch.testing.assert_close(destination(inputs), plain(inputs))

    whole = {name: torch.zeros_like(tensor) for name, tensor in plain.named_parameters()}
    transfer(parameters, whole if dist.get_rank() == 2 else {})
    if dist.get_rank() == 2:
        torch.testing.assert_close(whole, dict(plain.state_dict()), rtol=0, atol=0)
    stock = distribute_tensor(torch.zeros(13, 6), mesh, [Shard(1)])
    transfer({"w": parameters["0.weight"]}, {"w": stock})
    assert torch.equal(stock.full_tensor(), plain[0].weight)


@pytest.mark.parametrize(
    ("old", "new"), [(RowAtomic(), TensorAtomic()), (TensorAtomic(), BlockAtomic(4))], ids=str
)
def test_weights_reach_another_placement_plain_tensors_and_stock_dtensors(old, new):
    ranks(3).run(between_models, old, new)
