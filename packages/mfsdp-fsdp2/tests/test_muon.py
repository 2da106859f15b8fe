"""Muon on sharded parameters, against torch.optim.Muon on an unsharded model."""

import contextlib
import copy
import functools
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from fsdp_harness import (
    WIDTH,
    Net,
    assert_same,
    assert_same_rows,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import _compat as compat
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2._cli import main
from mfsdp_fsdp2.optim import Muon, MuonWithAdamW, _muon_plan
from mfsdp_fsdp2.optim._muon_matrix import MatrixStep
from mfsdp_layout import BlockAtomic, TensorAtomic
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.profiler import ProfilerActivity, profile

# Updates are about 1e-3, and one element rounded differently moves them by 1e-5 or more.
EXACT = {"rtol": 0, "atol": 2e-7}
SHAPES = [(65, 24), (7, 33), (24, 24), (24, 24), (1, 9), (9, 1), (40, 13)]


class Matrices(nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.all = nn.ParameterList(torch.randn(shape) / 8 for shape in shapes)


def matrices(model):
    return [each for each in model.parameters() if each.ndim == 2]


def give_gradients(model, seed, skip=()):
    generator = torch.Generator().manual_seed(seed)
    for index, each in enumerate(model.parameters()):
        gradient = torch.randn(each.shape, generator=generator).to(each.dtype)
        if type(each) is DTensor:
            mesh, placements = each.device_mesh, each.placements
            gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
        each.grad = None if index in skip else torch.empty_like(each).copy_(gradient)


def assert_equals_torch(model, build=Matrices, skips=((), (0, 3), ()), **options):
    plain = seeded(build)
    ours = Muon(matrices(model), lr=0.02, **options)
    theirs = torch.optim.Muon(matrices(plain), lr=0.02, **options)
    for seed, skip in enumerate(skips):
        for each, optimizer in ((model, ours), (plain, theirs)):
            give_gradients(each, seed, skip)
            optimizer.step()
    for actual, expected in zip(matrices(model), matrices(plain), strict=True):
        assert_same_rows(actual, expected, "weight", **EXACT)
        momentum = ours.state[actual]["momentum_buffer"]
        assert_same_rows(momentum, theirs.state[expected]["momentum_buffer"], "momentum", **EXACT)
    return ours


@contextlib.contextmanager
def collectives():
    """Afterwards, the list holds every call that reached a process group."""
    names = []
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        yield names
    names += [event.name for event in recorded.events() if event.name.startswith("c10d::")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "weight_decay": 0.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (3.0, -3.2, 1.2)},
    ],
    ids=["defaults", "plain-momentum", "other-iteration"],
)
@on_ranks(1, 2, 3)
def test_equals_torch_under_every_placement(options):
    assert_equals_torch(seeded(Matrices), **options)
    for placement in (None, BlockAtomic(8), TensorAtomic()):
        assert_equals_torch(fully_shard(seeded(Matrices), placement=placement), **options)


@on_ranks(3)
def test_equals_torch_with_columns_sharded_and_parameters_ignored():
    model = seeded(Matrices)
    fully_shard(model, shard_placement_fn=lambda _: Shard(1), ignored_params={model.all[2]})
    assert_equals_torch(model)


@on_ranks(2)
def test_equals_torch_in_bf16():
    def build():
        return Matrices().bfloat16()

    assert_equals_torch(fully_shard(seeded(build)), build, skips=[()], weight_decay=0.0)


@on_ranks(3)
def test_equals_torch_under_stock_fsdp2():
    model = fsdp.fully_shard(seeded(Matrices), mesh=init_device_mesh("cpu", (3,)))
    assert_equals_torch(model)


@on_ranks(4)
def test_equals_torch_on_two_dimensional_meshes():
    for options in ({}, {"spread_optimizer": True}, {"placement": TensorAtomic()}):
        assert_equals_torch(fully_shard(seeded(Matrices), mesh=mesh_2d(), **options))


@on_ranks(4)
def test_equals_torch_with_uneven_tensor_parallelism():
    mesh = mesh_2d(("dp", "tp"))
    model = seeded(Matrices)
    for index, placement in enumerate([Shard(0), Shard(1), Replicate(), Shard(1), Shard(1)]):
        model.all[index] = nn.Parameter(
            distribute_tensor(model.all[index].detach(), mesh["tp"], [placement])
        )
    assert_equals_torch(fully_shard(model, mesh=mesh["dp"]))


@pytest.mark.parametrize("size, options", [(3, {}), (4, {"mesh": mesh_2d})], ids=["1-D", "hsdp"])
def test_each_matrix_is_orthogonalized_once_by_balanced_owners(size, options):
    costs = ranks(size).run(orthogonalized_costs, options)
    expected = [_muon_plan.cost(each.shape) for each in matrices(Net(12))]
    assert sorted(cost for theirs in costs for cost in theirs) == sorted(expected)
    assert max(map(sum, costs)) - min(map(sum, costs)) <= max(expected)


def orthogonalized_costs(options):
    model = shard_blocks(seeded(lambda: Net(12)), **{key: get() for key, get in options.items()})
    give_gradients(model, 0)
    with mock.patch.object(compat, "newton_schulz", wraps=compat.newton_schulz) as spy:
        Muon(matrices(model)).step()
    return [_muon_plan.cost(call.args[0].shape) for call in spy.call_args_list]


@on_ranks(3)
def test_takes_two_collectives_and_none_for_whole_matrices():
    for placement, expected in ((None, ["c10d::alltoall_base_"] * 2), (TensorAtomic(), [])):
        model = shard_blocks(seeded(), placement=placement)
        optimizer = MuonWithAdamW(model)
        square_loss(model, batch(), 0).backward()
        with collectives() as names:
            optimizer.step()
        assert names == expected


@on_ranks(3)
def test_buckets_bound_the_messages_and_overlap_with_computation():
    def build():
        return Matrices([(24, 24)] * 12)

    events, exchange, orthogonalize = [], dist.all_to_all_single, MatrixStep.orthogonalize

    def start(received, sent, *args, **kwargs):
        assert max(received.nbytes, sent.nbytes) < 2 * 2 * 24 * 24
        work = exchange(received, sent, *args, **kwargs)
        events.append("(")
        return mock.Mock(wait=lambda: (events.append(")"), work.wait()))

    def compute(step, direction):
        events.append("*")
        return orthogonalize(step, direction)

    model = fsdp.fully_shard(seeded(build), mesh=init_device_mesh("cpu", (3,)))  # cuts them all
    with (
        mock.patch.object(_muon_plan, "BUCKET_NUMEL_PER_RANK", 24 * 24),
        mock.patch.object(dist, "all_to_all_single", start),
        mock.patch.object(MatrixStep, "orthogonalize", compute),
    ):
        assert_equals_torch(model, build, skips=[()])
    *before_each_matrix, _ = ("".join(events[:at]) for at, each in enumerate(events) if each == "*")
    assert (events.count("*"), events.count("("), events.count(")")) == (4, 8, 8)
    assert [text.count("(") - text.count(")") for text in before_each_matrix] == [1, 2, 2]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 4)), max_size=20),
)
def test_owners_are_balanced_to_within_one_matrix(size, specs):
    found = {
        key: _muon_plan.Matrix((rows, columns), {home % size: (range(rows), range(columns))}, [])
        for key, (rows, columns, home) in enumerate(specs)
    }
    with mock.patch.object(_muon_plan, "BUCKET_NUMEL_PER_RANK", 16):
        buckets = _muon_plan.plan_buckets(found, size)
    assert [key for bucket in buckets for key in bucket] == list(found)
    loads = [0] * size
    for bucket in buckets:
        assert sum(specs[key][0] * specs[key][1] for key in bucket) <= 16 * size
        for key, owner in bucket.items():
            loads[owner] += _muon_plan.cost(found[key].shape)
    largest = max((_muon_plan.cost(each.shape) for each in found.values()), default=0)
    assert max(loads) - min(loads) <= largest


@on_ranks(2)
def test_ranks_that_skip_different_gradients_are_told():
    def build():
        return Matrices([(24, 24)] * 3)

    model = fsdp.fully_shard(seeded(build), mesh=init_device_mesh("cpu", (2,)))
    give_gradients(model, 0, skip=[dist.get_rank()])
    with pytest.raises(RuntimeError, match="Ranks disagree on the matrices"):
        Muon(model.parameters()).step()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, WIDTH)
        self.blocks = Net(2).blocks
        self.head = nn.Linear(WIDTH, 11)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy(self.head(hidden), tokens.roll(1))


def names_in(optimizer):
    return [group["param_names"] for group in optimizer.param_groups]


@pytest.mark.parametrize("strategy", ["zero1", "zero3"])
@on_ranks(1, 2, 3)
def test_one_call_trains_like_torchs_muon_beside_its_adamw(strategy):
    model, plain = shard_blocks(seeded(Language), strategy=strategy), seeded(Language)
    ours = MuonWithAdamW(model, 0.02, momentum=0.9, adamw_lr=0.01, adamw_betas=(0.8, 0.9))
    hidden = matrices(plain.blocks)
    rest = [each for each in plain.parameters() if all(each is not other for other in hidden)]
    theirs = [
        torch.optim.Muon(hidden, 0.02, momentum=0.9),
        torch.optim.AdamW(rest, 0.01, (0.8, 0.9)),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, *theirs)]
    tokens = torch.arange(11).roll(dist.get_rank())

    def closure():
        ours.zero_grad()
        loss = model(tokens)
        loss.backward()
        return loss

    for _ in range(3):
        assert_same(ours.step(closure), plain(tokens))
        # Rounding to bf16 magnifies the last bits of a gradient, so the oracle takes ours.
        for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
            expected.grad = actual.grad.full_tensor()
        for each in (*theirs, *schedules):
            each.step()
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same_rows(actual, expected, "weight", rtol=0, atol=5e-7)


def test_the_head_is_found_or_asked_for():
    model = Language()
    hidden = [f"blocks.{index}.{name}.weight" for index in (0, 1) for name in ("up", "down")]
    assert names_in(MuonWithAdamW(model))[0] == hidden
    assert names_in(MuonWithAdamW(model, head=()))[0] == [*hidden, "head.weight"]
    chosen = [model.head.weight, model.blocks[1]]
    assert names_in(MuonWithAdamW(model, head=chosen))[0] == hidden[:2]
    model.pooler = nn.Linear(WIDTH, WIDTH)
    model.get_output_embeddings = lambda: model.head
    assert names_in(MuonWithAdamW(model))[0] == [*hidden, "pooler.weight"]
    del model.head, model.pooler, model.get_output_embeddings
    with pytest.raises(ValueError, match="Pass head="):
        MuonWithAdamW(model)


def test_a_copy_takes_more_groups_and_steps():
    optimizer = copy.deepcopy(MuonWithAdamW(Language(), adamw_lr=0.25, adamw_weight_decay=0))
    extra = nn.Parameter(torch.zeros(3))
    optimizer.add_param_group({"params": [("extra", extra)], "use_muon": False})
    extra.grad = torch.ones(3)
    optimizer.step()
    assert_same(extra, torch.full((3,), -0.25))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda model: Muon(model.named_parameters()), "'blocks.0.norm.weight'.*MuonWithAdamW"),
        (lambda model: Muon(matrices(model), ns_steps=100), "ns_steps"),
        (lambda model: Muon(matrices(model), ns_coefficients=(1, 2)), "ns_coefficients"),
        (lambda model: Muon([{"params": matrices(model), "adjust_lr_fn": "rms"}]), "adjust_lr"),
        (lambda model: MuonWithAdamW(model.parameters()), "the model itself"),
        (lambda model: MuonWithAdamW(model, head=nn.Linear(2, 2)), "not part of the model"),
        (lambda model: MuonWithAdamW(model, head="head"), "not part of the model"),
        (lambda model: MuonWithAdamW(model, head=model), "no hidden matrices"),
        (lambda model: MuonWithAdamW(model, adamw_betas=(0.9, 1)), "betas"),
        (lambda model: MuonWithAdamW(model, betas=(0.9, 0.9)), "betas"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(Language())


def test_resumes_at_another_world_size(tmp_path):
    ranks(2).run(train_in_halves, tmp_path, first=True)
    ranks(3).run(train_in_halves, tmp_path, first=False)


def train_in_halves(folder, first):
    model, plain = shard_blocks(seeded(Language, seed=0 if first else 1)), seeded(Language)
    build = functools.partial(MuonWithAdamW, lr=0.02)
    ours, theirs = build(model), build(plain)

    def train(each, optimizer, seeds):
        for seed in seeds:
            give_gradients(each, seed)
            optimizer.step()

    train(model, ours, [0, 1] if first else [])
    state = dict(zip(("model", "optim"), get_state_dict(model, ours), strict=True))
    if first:
        dcp.save(state, checkpoint_id=folder)
        return
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, ours, model_state_dict=state["model"], optim_state_dict=state["optim"])
    train(model, ours, [2, 3])
    train(plain, theirs, range(4))
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same_rows(actual, expected, "weight", rtol=0, atol=5e-7)


def test_the_benchmark_compares_engines_that_train_alike():
    small = ["--workload", "many-small", "--layers", "1", "--steps", "1", "--json"]
    result = CliRunner().invoke(main, ["bench-muon", *small], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    stock, *ours = json.loads(result.stdout)["workloads"][0]["engines"]
    assert [each["engine"] for each in ours] == ["mfsdp RowAtomic", "mfsdp TensorAtomic"]
    for each in ours:
        assert each["speedup_over_fsdp2"] == stock["step_ms"] / each["step_ms"]
        assert each["losses"][1] < each["losses"][0] - 0.05


@on_ranks(4)
def test_ranks_that_list_matrices_in_another_order_are_named():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 6, bias=False))
    fully_shard(model, mesh=mesh_2d())
    model(torch.ones(2, 4)).sum().backward()
    parameters = list(model.parameters())[:: -1 if dist.get_rank() == 3 else 1]
    with pytest.raises(ValueError, match=r"Muon's matrix 0: .* rank 3 has \(6, 8\)"):
        Muon(parameters).step()
