"""A rank's `torch.save` is used only where its rows belong."""

import io
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, assert_same, batch, mesh_2d, on_ranks, seeded
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2._tensor import unpickled
from mfsdp_fsdp2.optim import AdamW8bit
from mfsdp_layout import EvenChunks
from torch import nn

PLACEMENTS = {"rows": {}, "even": {"placement": EvenChunks()}}
OTHER_ROWS = "does not hold the rows of|this job does not have"
FIRST_RELEASE = pytest.mark.skipif(torch.__version__ < (2, 13), reason="A DeviceMesh of torch 2.13")


def layer(seed=0, rows=8):
    return seeded(lambda: nn.Linear(WIDTH, rows, bias=False), seed)


def file_of(rank, value):
    """What that rank saved."""
    torch.save(value, file := io.BytesIO())
    dist.all_gather_object(files := [None] * dist.get_world_size(), file.getvalue())
    return torch.load(io.BytesIO(files[rank]))


def refused(match=OTHER_ROWS):
    return pytest.raises(RuntimeError, match=match)


def first_release(rank):
    return torch.load(Path(__file__).parent / "data" / f"torch-save-v1-rank{rank}.pt")


@pytest.mark.parametrize("placement", PLACEMENTS)
@on_ranks()
def test_a_model_loads_only_its_own_ranks_file(placement):
    saved = fully_shard(layer(), **PLACEMENTS[placement])
    for options in PLACEMENTS.values():
        for assign in (False, True):
            model = fully_shard(layer(1), **options)
            others = file_of(1 - dist.get_rank(), saved.state_dict())
            with refused(f"saved by rank {1 - dist.get_rank()} .* rows of rank {dist.get_rank()}"):
                model.load_state_dict(others, assign=assign)
            assert_same(model.weight, layer(1).weight)
    model = fully_shard(layer(1), **PLACEMENTS[placement])
    model.load_state_dict(file_of(dist.get_rank(), saved.state_dict()), assign=True)
    assert_same(model(batch()), layer()(batch()))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW8bit])
@on_ranks()
def test_an_optimizer_loads_only_its_own_ranks_file(kind, placement):
    model = fully_shard(layer(rows=512), **PLACEMENTS[placement])
    optimizer, fresh = kind(model.parameters()), kind(model.parameters())
    model(batch()).sum().backward()
    optimizer.step()
    others = file_of(1 - dist.get_rank(), optimizer.state_dict())
    with refused():
        fresh.load_state_dict(others)
    assert not fresh.state
    fresh.load_state_dict(file_of(dist.get_rank(), optimizer.state_dict()))
    fresh.step()


@pytest.mark.parametrize("placement", PLACEMENTS)
@on_ranks()
def test_the_first_ranks_file_is_refused_on_all_ranks(placement):
    saved, model = (fully_shard(layer(seed), **PLACEMENTS[placement]) for seed in (0, 1))
    first = file_of(0, saved.state_dict())
    with refused("saved by rank 0 .* rows of rank 1"):
        model.load_state_dict(first)
    assert_same(model.weight, layer(1).weight)
    own = file_of(dist.get_rank(), saved.state_dict())
    model.load_state_dict(own if dist.get_rank() else first)
    assert_same(model.weight, layer().weight)


@on_ranks()
def test_ranks_may_take_turns_to_load():
    saved, model = (fully_shard(layer(seed)) for seed in (0, 1))
    own = file_of(dist.get_rank(), saved.state_dict())
    with mock.patch.object(unpickled, "_SECONDS_FOR_PEERS", 0.1):
        for rank in range(2):
            if rank == dist.get_rank():
                model.load_state_dict(own)
            dist.barrier()
    assert_same(model.weight, layer().weight)


USES = {
    "copy_": lambda p, t: p.copy_(t),
    "derived": lambda p, t: p.copy_(t.double().view(-1).view(8, WIDTH) * 2),
    "into plain": lambda p, t: torch.empty(p.shape).copy_(t),
    "data": lambda p, t: setattr(p, "data", t),
    "foreach": lambda p, t: torch._foreach_add_([p], [t]),
    "sum": lambda p, t: t.sum(),
    "row": lambda p, t: t[0] + 1,
    "full_tensor": lambda p, t: t.full_tensor(),
    "to_local": lambda p, t: t.to_local(),
}


@on_ranks()
def test_any_use_of_another_ranks_rows_is_refused():
    weight = fully_shard(layer()).weight.detach()
    others = file_of(1 - dist.get_rank(), {"weight": weight, "norm": weight.norm()})
    for use in USES.values():
        with refused():
            use(weight, others["weight"])
    assert_same(weight, layer().weight)
    assert_same(others["norm"], layer().weight.norm())
    own = file_of(dist.get_rank(), weight)
    for use in USES.values():
        use(weight, own)


@on_ranks(4)
def test_a_replica_has_the_same_rows_but_another_slice_of_the_mesh_may_not():
    twin = (dist.get_rank() + 2) % 4
    saved, model = (fully_shard(layer(seed), mesh=mesh_2d()) for seed in (0, 1))
    model.load_state_dict(file_of(twin, saved.state_dict()))
    assert_same(model.weight, layer().weight)

    stage = fully_shard(layer(dist.get_rank() // 2), mesh=mesh_2d()["shard"])
    others = file_of(twin, stage.state_dict())
    with refused():
        stage.load_state_dict(others)
    stage.load_state_dict(file_of(dist.get_rank(), stage.state_dict()))


def save(folder):
    torch.save(fully_shard(layer()).state_dict(), folder / str(dist.get_rank()))


def load_refused(folder, files):
    model = fully_shard(layer(1))
    with refused():
        model.load_state_dict(torch.load(folder / str(dist.get_rank() % files)))
    assert_same(model.weight, layer(1).weight)


@pytest.mark.parametrize("writers, readers", [(2, 4), (4, 2)])
def test_another_world_size_is_refused(writers, readers, tmp_path):
    ranks(writers).run(save, tmp_path)
    ranks(readers).run(load_refused, tmp_path, writers)


@FIRST_RELEASE
@on_ranks()
def test_files_of_the_first_release_are_checked():
    model = fully_shard(nn.Linear(WIDTH, 7))
    with refused():
        model.load_state_dict(first_release(1 - dist.get_rank()))


@FIRST_RELEASE
def test_a_process_on_its_own_can_join_the_rows():
    pieces = [first_release(rank)["weight"] for rank in range(2)]
    joined = torch.cat([each.to_local() for each in pieces])
    assert_same(joined, torch.arange(7.0 * WIDTH).view(7, WIDTH))
    with refused("a process with no process group"):
        pieces[0].full_tensor()
