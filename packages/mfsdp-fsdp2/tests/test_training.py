"""Losses, gradients and weights equal an unsharded run's."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BACKENDS,
    BF16,
    WIDTH,
    Net,
    Twins,
    assert_same,
    awkward_widths,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
)
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, summary
from mfsdp_fsdp2._device import mesh as engine_mesh
from mfsdp_fsdp2._state.unit import unit_of
from mfsdp_fsdp2.optim import muon_cost
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic
from torch import nn

PLACEMENTS = [RowAtomic(), BlockAtomic(5), TensorAtomic()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("placement", PLACEMENTS, ids=repr)
@on_ranks(1, 2, 3)
def test_training_equals_unsharded(backend, placement):
    twins = Twins(lambda: Net(3), backend=BACKENDS[backend], placement=placement).train()
    for name, actual, expected in twins.pairs():
        assert_same(actual, expected, name)


@on_ranks()
def test_cpu_ranks_on_one_host_use_shared_memory():
    assert summary(shard_blocks(Net())).backend == "shm"


@on_ranks(3)
def test_blocks_of_rows_are_never_cut():
    layer = fully_shard(nn.Linear(WIDTH, 103), placement={"weight": BlockAtomic(10)})
    rows = [None] * 3
    dist.all_gather_object(rows, len(layer.weight.to_local()))
    assert sum(rows) == 103 and min(rows) > 0
    assert rows[0] % 10 == rows[1] % 10 == 0


@on_ranks(3)
def test_whole_tensors_rotate_between_owners():
    layers = [nn.Linear(64, 64, bias=False) for _ in range(6)]
    for layer in layers:
        fully_shard(layer, placement=TensorAtomic())
    held = sorted(layer.weight.to_local().numel() for layer in layers)
    assert set(held) == {0, 64 * 64}
    assert 1 <= held.count(64 * 64) <= 3


@pytest.mark.parametrize("backend", ["torch", "shm", "late"])
@on_ranks(3)
def test_a_group_with_two_lanes(backend):
    options = {"placement": BlockAtomic(128), "backend": BACKENDS[backend]}
    twins = Twins(awkward_widths, fully_shard, **options).train(2)
    assert len(unit_of(twins.model).groups[0].layout.lanes) == 2
    single = fully_shard(awkward_widths(), max_lanes=1, **options)
    assert len(unit_of(single).groups[0].layout.lanes) == 1


@on_ranks()
def test_owners_follow_the_cost_function():
    def held(**options):
        shapes = [(64, 64), (2048, 2), (1024, 2), (1024, 2)]
        model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes))
        fully_shard(model, placement=TensorAtomic(), **options)
        return [bool(each.to_local().numel()) for each in model.parameters()]

    square, *thin = held(owner_cost=muon_cost)
    assert thin == [not square] * 3
    with pytest.raises(ValueError, match="owner_cost needs"):
        fully_shard(nn.Linear(2, 2), owner_cost=muon_cost)


OPTIMIZERS = [
    (name, {kind: True} if kind else {"foreach": False})
    for name in ("SGD", "AdamW", "Adagrad")
    for kind in (None, "foreach", "fused")
] + [
    (name, {"foreach": foreach})
    for name in ("RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta", "ASGD", "Rprop", "Adafactor")
    for foreach in (False, True)
]


@pytest.mark.parametrize("name, options", OPTIMIZERS, ids=str)
@on_ranks(3)
def test_torch_optimizers(name, options):
    def optimizer(parameters):
        return getattr(torch.optim, name)(parameters, lr=0.01, **options)

    twins = Twins(lambda: Net(1), optimizer=optimizer)
    twins.tolerance = {"atol": 1e-4, "rtol": 1e-4}  # these divide by small gradients
    twins.train()


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("order", [2.0, 1.0, float("inf")])
@on_ranks(3)
def test_gradient_clipping(foreach, order):
    twins = Twins(lambda: Net(1))
    twins.backward()
    actual, expected = (
        nn.utils.clip_grad_norm_(each.parameters(), 0.01, order, True, foreach) for each in twins
    )
    assert expected > 0.01
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same(actual.full_tensor(), expected)
    twins.step()


@on_ranks()
def test_clipping_by_value():
    twins = Twins()
    twins.backward()
    for each in twins:
        nn.utils.clip_grad_value_(each.parameters(), 0.01)
    twins.step()


@on_ranks()
def test_grad_scaler_skips_the_step_on_every_rank():
    twins = Twins()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(twins.model(torch.ones(1, WIDTH)).sum()).backward()
    twins.model.head.weight.grad[0, 0] = float("inf")  # held by one rank only
    scaler.step(twins.optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0
    twins.assert_weights()


@pytest.mark.parametrize("backend", ["torch", "shm", "late"])
@on_ranks(1, 2, 3)
def test_mixed_precision(backend):
    twins = Twins(mp_policy=BF16, backend=BACKENDS[backend])
    twins.tolerance = {}  # from equal masters, bf16 gives equal bits
    twins.backward()
    twins.backward()
    twins.assert_gradients()
    assert {each.grad.dtype for each in twins.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(3)
def test_reduction_in_the_compute_dtype(dtype):
    twins = Twins(mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    twins.tolerance = {"atol": 1e-2, "rtol": 2e-2}
    twins.train(1)


@on_ranks()
def test_fp16_gradients_do_not_overflow_in_the_sum():
    layer = fully_shard(nn.Linear(WIDTH, 2), mp_policy=MixedPrecisionPolicy(torch.float16))
    layer(torch.full((1, WIDTH), 40000.0)).sum().backward()
    assert_same(layer.weight.grad, torch.full((2, WIDTH), 40000.0))


@on_ranks()
def test_input_and_output_casts():
    seen = []
    policy = MixedPrecisionPolicy(torch.bfloat16, None, torch.float64, cast_forward_inputs=False)
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    assert fully_shard(layer, mp_policy=policy)(torch.ones(1)).dtype == torch.float64
    assert seen == [torch.float32]


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
@on_ranks(1, 2, 3)
def test_accumulation(strategy, sync):
    twins = Twins(strategy=strategy, backend=LateBackend)
    for _ in range(2):
        for microbatch in range(4):
            if not sync:
                twins.model.set_requires_gradient_sync(microbatch == 3)
            twins.backward()
        twins.step()


@pytest.mark.parametrize("options", [{"strategy": "zero1"}, {}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks()
def test_unreduced_gradients_can_be_read_or_cleared(options, set_to_none):
    twins = Twins(**options)
    twins.model.set_requires_gradient_sync(False)
    twins.backward()
    twins.zero_grad(set_to_none=set_to_none)
    twins.backward()
    for each in twins:
        each.blocks[1].up.weight.grad = None
    twins.backward()
    twins.step()


@pytest.mark.parametrize("backend", ["torch", "shm", "late"])
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
@on_ranks(4)
def test_hsdp(strategy, spread, backend):
    with pytest.MonkeyPatch.context() as patch:
        if backend == "late":  # on the replicate axis too
            late = lambda main, group: engine_mesh.shared_backend(LateBackend, group)  # noqa: E731
            patch.setattr(engine_mesh, "_side_backend", late)
        options = {"strategy": strategy, "spread_optimizer": spread, "backend": BACKENDS[backend]}
        twins = Twins(lambda: Net(3), mesh=mesh_2d(), **options)
    for defer in (False, True):
        for microbatch in range(3):
            twins.model.set_requires_all_reduce(not defer or microbatch == 2)
            twins.backward()
        twins.step()
    held = torch.tensor(sum(each.to_local().numel() for each in twins.model.parameters()))
    dist.all_reduce(held)
    assert held == (1 if spread else 2) * sum(each.numel() for each in twins.plain.parameters())


@pytest.mark.parametrize("reshard", [True, False, 1, 2, 4])
@on_ranks(4)
def test_reshard_after_forward(reshard):
    Twins(lambda: Net(5), reshard_after_forward=reshard).train(2).evaluate()


@on_ranks()
def test_cpu_offload():
    Twins(offload_policy=CPUOffloadPolicy(), mp_policy=BF16).train()


@on_ranks(1, 3)
def test_meta_construction_equals_construction_with_the_same_seed():
    def initialize(model):
        torch.manual_seed(1)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def shard_on_meta(model):
        shard_blocks(model.to("meta")).to_empty(device="cpu")

    twins = Twins(shard=shard_on_meta)
    for each in twins:
        initialize(each)
    twins.assert_weights()
    twins.train()


@on_ranks()
def test_sharding_inside_a_meta_device_context():
    with torch.device("meta"):
        model = shard_blocks(Net())
    model.to_empty(device="cpu")
    model.load_state_dict(seeded().state_dict())
    assert_same(model(torch.ones(1, WIDTH)), seeded()(torch.ones(1, WIDTH)))


@pytest.mark.parametrize("backend", ["shm", "late"])
@on_ranks()
def test_the_order_of_units_may_change(backend):
    twins = Twins(backend=BACKENDS[backend])
    for order in ([0, 1, 2, 3], [3, 1, 0], [2, 2, 0, 2], [], [0, 1, 2, 3]):
        twins.train(1, lambda model, x, rank, order=order: model(x, order).square().mean())
