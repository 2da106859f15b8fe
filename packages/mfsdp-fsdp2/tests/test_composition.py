"""Activation checkpointing, torch.compile, tensor parallelism and per-parameter meshes."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
)
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import full_parameters, fully_shard, summary, unshard_model
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp._fully_shard import _fsdp_common as common
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(
            create_selective_checkpoint_contexts,
            [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default],
        ),
    },
}


@pytest.mark.parametrize("where", ["inside", "outside", "around two"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@on_ranks()
def test_activation_checkpointing(kind, where):
    run = functools.partial(checkpoint, **CHECKPOINTS[kind])

    class Inside(Block):
        def forward(self, x):
            return run(super().forward, x)

    class Outside(Net):
        def forward(self, x):
            x, span = self.first(x), 1 if where == "outside" else 2
            for start in range(0, 6, span):
                x = run(nn.Sequential(*self.blocks[start : start + span]), x)
            return self.head(x)

    build = (lambda: Net(6, Inside)) if where == "inside" else (lambda: Outside(6))
    twins = Twins(build, backend=LateBackend)
    twins.evaluate(torch.enable_grad)  # under no_grad the plan has no slot for gradients
    planned = summary(twins.model).buffer_bytes
    assert summary(twins.train(2).model).buffer_bytes == planned


@on_ranks()
def test_the_checkpoint_wrapper_with_mixed_precision():
    def shard(model, **options):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = checkpoint_wrapper(block)
        shard_blocks(model, **options)

    Twins(shard=shard, mp_policy=BF16).train(2)


@pytest.mark.parametrize("how", ["in place", "wrapped", "whole model"])
@on_ranks()
def test_compiled_blocks_share_one_graph(how):
    torch._dynamo.reset()
    compiler = CompileCounterWithBackend("aot_eager")

    def shard(model):
        for index, block in enumerate(model.blocks):
            if how == "in place":
                block.compile(backend=compiler)
            elif how == "wrapped":
                model.blocks[index] = torch.compile(block, backend=compiler, fullgraph=True)
        shard_blocks(model, backend=LateBackend)
        if how == "whole model":
            model.compile(backend=compiler)

    twins = Twins(shard=shard)
    twins.backward()
    twins.train(2)
    assert compiler.frame_count == 1 if how != "whole model" else compiler.frame_count


def tensor_parallel(model, mesh, **options):
    plan = {
        "norm": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(input_layouts=Shard(0)),
        "down": RowwiseParallel(),
    }
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], plan)
        # The norm works on a slice of the batch, so its weight's gradient arrives Partial.
        block.norm.register_forward_pre_hook(
            lambda _, args: DTensor.from_local(args[0], mesh["tp"]).redistribute(None, [Shard(0)]),
            prepend=True,
        )
    return shard_blocks(model, mesh=mesh["dp"], **options)


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}], ids=str)
@on_ranks(4)
def test_tensor_parallelism(options):
    mesh = mesh_2d(("dp", "tp"))
    shard = functools.partial(tensor_parallel, mesh=mesh)
    twins = Twins(lambda: Net(2), shard, group=mesh.get_group("dp"), **options)
    twins.tolerance = {"atol": 1e-2, "rtol": 3e-2} if options else {}  # sums in another order
    twins.backward()
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in twins]
    assert_same(*norms, **twins.tolerance)
    twins.step()
    twins.train(1)
    for name, actual, expected in twins.pairs():
        assert_same(actual, expected, name, **twins.tolerance)


@on_ranks(4)
def test_state_under_tensor_parallelism(tmp_path):
    mesh, expected = mesh_2d(("dp", "tp")), seeded(lambda: Net(1), seed=3)
    model = tensor_parallel(Net(1), mesh)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else expected.state_dict(), options=options)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    plain = Net(1)
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(plain.state_dict(), expected.state_dict())
    with full_parameters(model):
        assert model.blocks[0].down.weight.placements == (Shard(1),)
    assert_same(unshard_model(model)(batch()), expected(batch()))


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="newer torch only")
@pytest.mark.parametrize(
    "dims",
    [{"shard": ("a", "b")}, {"shard": "b", "replicate": "a"}, {"replicate": ("a", "b")}],
    ids=str,
)
@on_ranks(4)
def test_dp_mesh_dims(dims):
    policy, mesh = fsdp.DataParallelMeshDims, mesh_2d(("a", "b"))

    def shard(model):
        distribute_module(model, mesh)
        model.register_forward_pre_hook(
            lambda _, args: DTensor.from_local(args[0], mesh, [Shard(0), Shard(0)])
        )
        shard_blocks(model, mesh=mesh, dp_mesh_dims=policy(**dims))
        model.register_forward_hook(lambda _, args, output: output.to_local())

    twins = Twins(lambda: Net(2, lambda: nn.Linear(WIDTH, WIDTH)), shard).train(2)
    assert_same(twins.model.head.weight, twins.plain.head.weight)
    with pytest.raises(ValueError, match="must be a DTensor on the given mesh"):
        fully_shard(Block(), mesh=mesh, dp_mesh_dims=policy(**dims))


@pytest.mark.skipif(not hasattr(common, "ShardPlacementResult"), reason="newer torch only")
@on_ranks(4)
def test_a_mesh_of_its_own_for_some_parameters():
    info = common.HSDPMeshInfo(mesh_2d(), shard_mesh_dim=1, replicate_mesh_dim=0)

    def choose(parameter):
        return common.ShardPlacementResult(Shard(1), info) if parameter.ndim == 2 else None

    twins = Twins(lambda: Net(2), shard_placement_fn=choose).train(2)
    assert twins.model.head.weight.device_mesh == mesh_2d()
    assert twins.model.head.bias.device_mesh.ndim == 1
