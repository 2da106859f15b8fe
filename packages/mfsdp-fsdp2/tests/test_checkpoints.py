"""Checkpoints are plain torch.distributed.checkpoint, and safetensors go in and out by rows."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp_harness import (
    BF16,
    WIDTH,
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
)
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import _safetensors, load_safetensors, save_safetensors
from mfsdp_layout import BlockAtomic, TensorAtomic
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard


class Scaled(Net):
    def __init__(self, scalar=True):
        super().__init__(2)
        self.scale = nn.Parameter(torch.tensor(1.5) if scalar else torch.tensor([1.5]))
        self.register_buffer("offset", torch.randn(7))

    def forward(self, x):
        return super().forward(x) * self.scale + self.offset


def stock(model):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module).set_force_sum_reduction_for_comms(True)


ENGINES = {
    "rows": shard_blocks,
    "blocks": lambda model: shard_blocks(model, placement=BlockAtomic(8)),
    "tensors": lambda model: shard_blocks(model, placement=TensorAtomic()),
    "last dimension": lambda model: shard_blocks(model, shard_placement_fn=lambda _: Shard(-1)),
    "hsdp": lambda model: shard_blocks(model, mesh=mesh_2d()),
    "spread": lambda model: shard_blocks(model, mesh=mesh_2d(), spread_optimizer=True),
    "stock": stock,
    "unsharded": lambda model: None,
}


def state_of(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def restore(model, optimizer, state, **options):
    set_model_state_dict(model, state["model"], options=StateDictOptions(**options))
    set_optimizer_state_dict(
        model, optimizer, state["optimizer"], options=StateDictOptions(**options)
    )


def train_and_save(engine, scalar, folder):
    twins = Twins(lambda: Scaled(scalar), ENGINES[engine], adam).train(2)
    dcp.save(state_of(twins.model, twins.optimizer), checkpoint_id=folder)
    return twins.plain.state_dict(), twins.plain_optimizer.state_dict()


def load_and_train(engine, scalar, folder, expected):
    twins = Twins(lambda: Scaled(scalar), ENGINES[engine], adam)
    state = state_of(twins.model, twins.optimizer)
    dcp.load(state, checkpoint_id=folder)
    restore(twins.model, twins.optimizer, state)
    twins.plain.load_state_dict(expected[0])
    twins.plain_optimizer.load_state_dict(expected[1])
    twins.assert_weights()
    twins.train(2)


@pytest.mark.parametrize(
    "saver, saved_on, loader, loaded_on",
    [
        ("rows", 2, "blocks", 3),
        ("tensors", 3, "last dimension", 2),
        ("last dimension", 3, "hsdp", 4),
        ("spread", 4, "rows", 1),
        ("hsdp", 4, "spread", 4),
        ("rows", 3, "stock", 2),
        ("stock", 2, "rows", 3),
        ("blocks", 2, "unsharded", 1),
        ("unsharded", 1, "rows", 2),
    ],
)
def test_a_checkpoint_resumes_anywhere(saver, saved_on, loader, loaded_on, tmp_path):
    scalar = "stock" not in (saver, loader)  # FSDP2 refuses scalars
    expected = ranks(saved_on).run(train_and_save, saver, scalar, tmp_path)[0]
    ranks(loaded_on).run(load_and_train, loader, scalar, tmp_path, expected)


@pytest.mark.parametrize("stager", [False, True])
@on_ranks()
def test_async_save_stores_the_values_at_the_call(stager, tmp_path):
    twins = Twins(Scaled, optimizer=adam).train(1)
    expected = copy.deepcopy((twins.plain.state_dict(), twins.plain_optimizer.state_dict()))
    options = {"process_group": dist.new_group(backend="gloo")}
    if stager:
        options["async_stager"] = DefaultStager(StagingOptions(False, False, False, False))
    saving = dcp.async_save(
        state_of(twins.model, twins.optimizer), checkpoint_id=tmp_path, **options
    )
    twins.train(2)
    saving.result()
    load_and_train("blocks", True, tmp_path, expected)


@pytest.mark.parametrize("options", [{"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_loading_in_place_reaches_the_next_forward(options, tmp_path):
    other = seeded(seed=5)
    dcp.save(other.state_dict(), checkpoint_id=tmp_path)
    twins = Twins(**options).train(1)
    twins.evaluate(torch.enable_grad)
    dcp.load(twins.model.state_dict(), checkpoint_id=tmp_path)
    twins.plain.load_state_dict(other.state_dict())
    twins.evaluate()


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("engine", ["blocks", "spread"])
@on_ranks(4)
def test_full_state_dicts(engine, broadcast):
    trained = Twins(Scaled, ENGINES[engine], adam).train(1)
    state = state_of(trained.model, trained.optimizer, full_state_dict=True, cpu_offload=broadcast)
    for name, tensor in state["model"].items():
        assert type(tensor) is torch.Tensor
        assert_same(tensor, trained.plain.state_dict()[name], name)
    twins = Twins(Scaled, ENGINES[engine], adam)
    restore(
        twins.model, twins.optimizer, state, full_state_dict=True, broadcast_from_rank0=broadcast
    )
    twins.plain.load_state_dict(trained.plain.state_dict())
    twins.plain_optimizer.load_state_dict(trained.plain_optimizer.state_dict())
    twins.train(2)
    weight = twins.model.head.weight
    assert twins.optimizer.state[weight]["exp_avg"].placements == weight.placements


@pytest.mark.parametrize("source", ["plain", "ours", "stock", "rank 0", "checkpoint"])
@on_ranks(3)
def test_assigning_a_state_dict_to_a_meta_model(source, tmp_path):
    def shard(model):
        other = seeded()
        ENGINES[{"ours": "blocks", "stock": "stock"}.get(source, "unsharded")](other)
        shard_blocks(model.to("meta"))
        if source == "rank 0":
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            state = {} if dist.get_rank() else other.state_dict()
            set_model_state_dict(model, state, options=options)
        elif source == "checkpoint":
            dcp.save(other.state_dict(), checkpoint_id=tmp_path)
            dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
            model.load_state_dict(state, assign=True)
        else:
            model.load_state_dict(other.state_dict(), assign=True)

    Twins(shard=shard).train(2)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="The file holds a DeviceMesh of torch 2.13")
@on_ranks()
def test_a_rank_file_from_the_first_release_still_loads():
    state = torch.load(Path(__file__).parent / "data" / f"torch-save-v1-rank{dist.get_rank()}.pt")
    layer = shard_blocks(Net(0))
    layer.head.load_state_dict(state)
    assert_same(layer.head.weight, torch.arange(7.0 * WIDTH).view(7, WIDTH))


# Safetensors


class TiedAndScaled(Scaled):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.first.weight


def on_meta(engine="rows"):
    with torch.device("meta"):
        model = TiedAndScaled()
    ENGINES[engine](model)
    return model


def export(engine, folder):
    model = seeded(TiedAndScaled)
    ENGINES[engine](model)
    save_safetensors(model, folder)


def check_import(engine, folder):
    model, expected = on_meta(engine), seeded(TiedAndScaled)
    assert load_safetensors(model, folder) == []
    assert model.again.weight is model.first.weight
    assert_same(square_loss(model, batch(), 0), square_loss(expected, batch(), 0))


def test_safetensors_round_trip(tmp_path):
    ranks(1).run(export, "rows", tmp_path)
    ranks(3).run(export, "blocks", tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert set(files) == set(index["weight_map"].values()) and len(files) >= 3
    expected = seeded(TiedAndScaled).state_dict()
    del expected["again.weight"]
    torch.testing.assert_close({k: files[f][k] for k, f in index["weight_map"].items()}, expected)
    ranks(2).run(check_import, "last dimension", tmp_path)
    ranks(4).run(check_import, "spread", tmp_path)


def write(folder, tensors):
    if dist.get_rank() == 0:
        save_file(
            {name: tensor.clone() for name, tensor in tensors.items()}, folder / "m.safetensors"
        )
    dist.barrier()


@on_ranks()
def test_each_rank_reads_only_its_rows(tmp_path):
    write(tmp_path, seeded().state_dict())
    read = []

    class Counting:
        def __init__(self, opened):
            self.opened = opened

        def get_slice(self, name):
            return Counting(self.opened.get_slice(name))

        def __getitem__(self, box):
            read.append(self.opened[box].numel())
            return self.opened[box]

    model, original = shard_blocks(Net().to("meta")), _safetensors.load._read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_safetensors.load, "_read_into", lambda t, f, n: original(t, Counting(f), n))
        load_safetensors(model, tmp_path / "m.safetensors")
    assert sum(read) == sum(each.to_local().numel() for each in model.parameters())


@on_ranks()
def test_bad_safetensors_are_refused_on_every_rank_before_anything_changes(tmp_path):
    twins, other = Twins(), seeded(seed=1).state_dict()
    write(tmp_path, {**other, "head.bias": torch.zeros(8)})
    with pytest.raises(ValueError, match=r"'head.bias' has shape \(8,\)"):
        load_safetensors(twins.model, tmp_path)
    del other["head.bias"]
    write(tmp_path, other)
    with pytest.raises(ValueError, match=r"lacks 1 tensors \['head.bias'\]"):
        load_safetensors(twins.model, tmp_path)
    with pytest.raises(RuntimeError, match=r"rank 1: .*absent does not exist"):
        load_safetensors(twins.model, tmp_path / ("absent" * dist.get_rank()), strict=False)
    cut = tmp_path / f"cut{dist.get_rank()}"
    cut.write_bytes((tmp_path / "m.safetensors").read_bytes()[:-10])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_safetensors(twins.model, cut)
    with pytest.raises((OSError, RuntimeError), match="cut0"):
        save_safetensors(twins.model, tmp_path / "cut0")
    twins.assert_weights()
    assert load_safetensors(twins.model, tmp_path, strict=False) == ["head.bias"]
    assert_same(twins.model.head.weight, other["head.weight"])
