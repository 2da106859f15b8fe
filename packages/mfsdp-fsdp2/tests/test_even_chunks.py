"""`EvenChunks`: FSDP2's own shards, as stock DTensors."""

import copy
import importlib.util
import io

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
    adam,
    assert_same,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
    stock_blocks,
)
from mfsdp_fsdp2 import (
    MXFP8,
    BlockFP8,
    CPUOffloadPolicy,
    full_parameters,
    fully_shard,
    load_safetensors,
    optim,
    save_safetensors,
    unshard_model,
)
from mfsdp_layout import EvenChunks, RowAtomic
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

EVEN = {"placement": EvenChunks()}


def last_dimension(parameter):
    return Shard(parameter.ndim - 1)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_like_stock(ours, stock):
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert type(mine) is DTensor
        assert (mine.device_mesh, mine.placements) == (theirs.device_mesh, theirs.placements)
        assert torch.equal(mine.to_local(), theirs.to_local())


@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks(2, 3, 4)
def test_shards_are_fsdp2s_and_training_is_right(backend):
    def build():
        return Net(2, lambda: Block(hidden=5))  # on 4 ranks, the last has no rows

    twins = Twins(build, backend=backend, **EVEN)
    assert_like_stock(twins.model, stock_blocks(seeded(build)))
    twins.train().backward()
    assert all(type(each.grad) is DTensor for each in twins.model.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "zero1"},
        {"strategy": "zero2"},
        {"reshard_after_forward": 2},
        {"mp_policy": BF16},
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        {"shard_placement_fn": last_dimension},
        {"memory_budget": None, "optimizer": adam},
    ],
    ids=lambda options: "-".join(options),
)
@on_ranks(4)
def test_options_with_accumulation(options):
    for mesh in (None, mesh_2d()):
        twins = Twins(lambda: Net(2), mesh=mesh, **options, **EVEN)
        for _ in range(2):
            twins.backward()
            twins.backward()
            norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in twins]
            assert_same(*norms, **twins.tolerance)
            twins.step()
        twins.evaluate()


@on_ranks()
def test_a_gradient_that_waits_for_its_reduction_is_reduced_by_any_read():
    twins = Twins(lambda: Net(1), strategy="zero1", **EVEN)
    reads = [DTensor.full_tensor, copy.deepcopy, saved_and_loaded, lambda grad: 0 * weight + grad]
    weight = twins.model.first.weight  # as under FSDP2, only a gradient at offset 0 can be copied
    for read in reads:
        twins.backward()
        assert "not computed yet" in repr(weight.grad)
        assert_same(read(weight.grad), twins.plain.first.weight.grad)
        assert type(weight.grad) is DTensor
        twins.step()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@on_ranks()
def test_weights_that_stay_gathered_follow_an_edit(tmp_path):
    twins = Twins(lambda: Net(1), strategy="zero2", **EVEN).train(1)
    dcp.save(seeded(lambda: Net(1), 1).state_dict(), checkpoint_id=tmp_path)
    kept = {model: model.head.weight.data for model in twins}
    for edit in [
        lambda model: kept[model].mul_(0.5),
        lambda model: model.head.weight.mul_(2),
        lambda model: model.head.weight.data.mul_(0.5),
        lambda model: local(model.head.weight).data.mul_(2),
        lambda model: local(model.head.weight.detach()).mul_(0.5),
        lambda model: getattr(w := model.state_dict()["head.weight"], "_local_tensor", w).mul_(2),
        lambda model: torch._foreach_mul_([model.head.weight], 0.5),
        lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
        lambda model: dcp.load(model.state_dict(), checkpoint_id=tmp_path),
    ]:
        twins.backward()
        with torch.no_grad():
            edit(twins.model), edit(twins.plain)
    twins.train(1)


@on_ranks()
def test_an_average_is_swapped_in_between_evaluations():
    twins = Twins(lambda: Net(1), reshard_after_forward=False, **EVEN)
    for _ in range(3):
        twins.evaluate()
        with torch.no_grad():
            for model in twins:
                torch._foreach_mul_(list(model.parameters()), 0.5)


@on_ranks(4)
def test_beside_tensor_parallelism():
    mesh = mesh_2d(("dp", "tp"))

    def parallel(shard, **options):
        def apply(model):
            for block in model.blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
            return shard(model, mesh=mesh["dp"], **options)

        return apply

    ours = parallel(shard_blocks, **EVEN)
    twins = Twins(lambda: Net(2), ours, group=mesh.get_group("dp"))
    assert_like_stock(twins.model, parallel(stock_blocks)(seeded(lambda: Net(2))))
    twins.train()
    assert_same(unshard_model(twins.model)(batch()), twins.plain(batch()))


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="newer torch only")
@on_ranks(4)
def test_several_shard_dimensions_are_flattened_as_in_fsdp2():
    mesh = mesh_2d(("a", "b"))
    options = {"mesh": mesh, "dp_mesh_dims": fsdp.DataParallelMeshDims(shard=("a", "b"))}
    ours, stock = (distribute_module(seeded(lambda: nn.Linear(3, 6)), mesh) for _ in range(2))
    assert_like_stock(fully_shard(ours, **options, **EVEN), fsdp.fully_shard(stock, **options))


@on_ranks(4)
def test_spread_optimizer_needs_rows_that_divide():
    options = {"mesh": mesh_2d(), "spread_optimizer": True, **EVEN}
    twins = Twins(Block, fully_shard, adam, **options).train()
    assert_same(twins.model.up.weight, twins.plain.up.weight)
    with pytest.raises(ValueError, match=r"'weight' has 7.*RowAtomic"):
        fully_shard(nn.Linear(4, 7), **options)


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.filterwarnings("error:mfsdp gathers")
@pytest.mark.parametrize("kind", [{"foreach": True}, {"fused": True}], ids=str)
@on_ranks(3)
def test_both_kinds_of_shard_in_one_optimizer(kind):
    placement = {"up.weight": EvenChunks(), "scale": EvenChunks(), "down.bias": EvenChunks()}
    twins = Twins(Scaled, fully_shard, lambda p: adam(p, **kind), placement=placement)
    assert [type(each) is DTensor for each in twins.model.parameters()].count(True) == 2
    for _ in range(3):
        twins.backward()
        assert_same(*[nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in twins])
        twins.step()


@on_ranks()
def test_the_environment_sets_the_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MFSDP_PLACEMENT", "even")
        model = fully_shard(nn.Linear(4, 4), placement={"bias": RowAtomic()})
        assert type(model.weight) is DTensor and type(model.bias) is not DTensor
        patch.setenv("MFSDP_PLACEMENT", "even" if dist.get_rank() else "Even")
        with pytest.raises(ValueError, match=r"'Even'\. Set it to 'rows' or 'even'"):
            fully_shard(nn.Linear(4, 4))
        patch.setenv("MFSDP_PLACEMENT", "even" if dist.get_rank() else "rows")
        with pytest.raises(ValueError, match="EvenChunks"):
            fully_shard(nn.Linear(4, 4))


@on_ranks()
def test_a_parameter_is_not_sharded_twice():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = fully_shard(first, **EVEN).double().weight
    with pytest.raises(ValueError, match="already belongs to another fully_shard call"):
        fully_shard(second, **EVEN)


@pytest.mark.parametrize("to_even", [False, True])
@on_ranks(3)
def test_checkpoints_move_between_placements(to_even, tmp_path):
    old, new = (Twins(lambda: Net(1), optimizer=adam, **o) for o in [{}, EVEN][:: to_even or -1])
    old.train(2)
    model, optimizer = get_state_dict(old.model, old.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    model, optimizer = get_state_dict(new.model, new.optimizer)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    set_state_dict(new.model, new.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    new.plain, new.plain_optimizer = old.plain, old.plain_optimizer
    new.train(2)


@on_ranks(3)
def test_loading_exporting_and_editing(tmp_path):
    twins = Twins(lambda: Net(1), **EVEN).train(1)
    torch.save(list(twins.model.parameters()), io.BytesIO())
    save_safetensors(twins.model, tmp_path)
    with torch.device("meta"):
        models = [shard_blocks(Net(1), **EVEN) for _ in range(3)]
    load_safetensors(models[0], tmp_path)
    models[1].load_state_dict(twins.plain.state_dict(), assign=True)
    models[2].load_state_dict(copy.deepcopy(twins.model.state_dict()), assign=True)
    for model in models:
        assert type(model.head.weight) is DTensor
        with full_parameters(model):
            model.head.bias.data.add_(1)
        assert_same(model(batch()), twins.plain(batch()) + 1)


@pytest.mark.parametrize("name", ["AdamW8bit", "Muon"])
@on_ranks(3)
def test_our_optimizers(name):
    def make(parameters):
        return getattr(optim, name)([each for each in parameters if each.ndim == 2], lr=0.01)

    even, rows = (Twins(lambda: Net(1), optimizer=make, **options) for options in (EVEN, {}))
    for twins in (even, rows):
        for step in range(3):
            square_loss(twins.model, batch(step * 3 + twins.rank), 0).backward()
            twins.optimizer.step()
            twins.model.zero_grad()
    assert not torch.equal(even.model.head.weight.full_tensor(), even.plain.head.weight)
    for ours, expected in zip(even.model.parameters(), rows.model.parameters(), strict=True):
        assert_same(ours, expected, atol=1e-3, rtol=0)


@on_ranks()
def test_quantized_gathers_need_chunks_of_whole_blocks():
    for format, rows in [(MXFP8(), 7), (BlockFP8(), 256)]:
        even, usual = (
            fully_shard(seeded(lambda n=rows: nn.Linear(WIDTH, n)), quantize=format, **options)
            for options in (EVEN, {})
        )
        assert torch.equal(even(batch()), usual(batch()))
    with pytest.raises(ValueError, match="would cut the blocks of 'weight'"):
        fully_shard(nn.Linear(WIDTH, 128), quantize=BlockFP8(), **EVEN)


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
@pytest.mark.parametrize("name", ["_AdamW", "AdamW8bit", "AdamW4bit", "AdamWFp8"])
@on_ranks()
def test_torchaos_optimizers(name):
    import torchao.optim

    def build():
        return nn.Sequential(nn.Linear(WIDTH, 512), nn.Tanh(), nn.Linear(512, WIDTH))

    twins = Twins(build, fully_shard, lambda p: getattr(torchao.optim, name)(p, eps=1e-3), **EVEN)
    with torch.compiler.set_stance("force_eager"):  # compiling its step would take a minute
        twins.train()


@on_ranks()
def test_a_compiled_step():
    twins = Twins(Block, fully_shard, **EVEN)
    step = twins.optimizer.step
    twins.optimizer.step = torch.compile(lambda: step(), backend="aot_eager")
    twins.train(2)
    torch.compiler.reset()


@on_ranks(3)
def test_an_average_of_local_shards_in_other_units():
    twins = Twins(lambda: Net(2), **EVEN)
    average, expected = fully_shard(seeded(lambda: Net(2)), **EVEN), seeded(lambda: Net(2))
    for _ in range(2):
        twins.train(1)
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), twins.model.parameters(), strict=True):
                mean.to_local().lerp_(weight.to_local(), 0.5)
            for mean, weight in zip(expected.parameters(), twins.plain.parameters(), strict=True):
                mean.lerp_(weight, 0.5)
            assert_same(average(batch()), expected(batch()))
            average.reshard()
