"""FSDP2's private state as frameworks use it, and torch's other APIs beside ours."""

import copy
import functools
import warnings

import pytest
import torch
from fsdp_harness import (
    BF16,
    WIDTH,
    Net,
    Twins,
    assert_same,
    batch,
    mesh_2d,
    on_ranks,
    sgd,
    shard_blocks,
    whole,
)
from mfsdp_fsdp2 import fully_shard, unshard_model
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import _get_registry, replicate, replicate_with_fsdp
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def group_of(module):
    return _get_module_fsdp_state(module)._fsdp_param_group


@on_ranks()
def test_every_look_up_finds_the_state_until_the_model_is_plain_again():
    model = Net(2)
    fully_shard(list(model.blocks), mp_policy=BF16)
    fully_shard(model)
    block, state = model.blocks[0], model.blocks[1]._get_fsdp_state()
    assert fully_shard.state(block) is fsdp.fully_shard.state(block) is state
    assert _get_module_fsdp_state(block) is _module_state_mapping[block]() is state
    assert "fully_shard" in _get_registry(block)
    assert fully_shard.state(block.up) is None
    assert state._state_ctx.all_states == (fully_shard.state(model), state)
    assert state._mp_policy is BF16 and state._modules == tuple(model.blocks)
    assert state._is_root is None
    fully_shard.state(model)._lazy_init()
    assert [each._is_root for each in state._state_ctx.all_states] == [True, False]
    (group,) = state._fsdp_param_groups
    held = [each.sharded_param for each in group.fsdp_params]
    assert list(map(id, held)) == list(map(id, model.blocks.parameters()))
    assert group_of(fully_shard(nn.Tanh())) is None

    unshard_model(model)
    assert _get_module_fsdp_state(block) is _get_registry(block) is None
    assert fully_shard.state(copy.deepcopy(block)) is None
    assert fully_shard.state(shard_blocks(model)) is not None


@on_ranks()
def test_the_training_state_follows_the_passes():
    twins, seen = Twins(), []
    block, group = twins.model.blocks[1], group_of(twins.model.blocks[1])

    def note(*_):
        seen.append((group._training_state, group.is_unsharded))

    block.up.register_forward_hook(note)
    block.up.weight.register_hook(note)
    twins.train(1)
    note()
    states = TrainingState
    assert seen == [(states.FORWARD, True), (states.PRE_BACKWARD, True), (states.IDLE, False)]
    assert group._reshard_after_forward and not group_of(twins.model)._reshard_after_forward
    group._training_state = states.IDLE  # as verl does before it offloads
    with pytest.raises(NotImplementedError, match=r"set FSDPParamGroup\._training_state"):
        group._training_state = states.FORWARD


@on_ranks()
def test_written_options_take_effect():
    twins = Twins()
    state = fully_shard.state(twins.model)
    groups = [each._fsdp_param_group for each in state._state_ctx.all_states]
    reduced = []
    for group in groups:
        group.reduce_grads = group.reshard_after_backward = False
        group.gradient_divide_factor = 8
        group._all_reduce_hook = lambda shard: reduced.append(shard.mul_(2).numel())
    twins.divisor = 4
    twins.backward()
    twins.backward()
    assert not reduced and not groups[0].reshard_after_backward

    twins.model.set_requires_gradient_sync(True)
    assert all(group.reduce_grads for group in groups)
    for group in groups:
        group.post_backward()
    state._root_post_backward_final_callback()
    assert len(reduced) >= len(groups)
    twins.step()


@on_ranks()
def test_other_private_names_are_refused():
    state = fully_shard.state(fully_shard(nn.Linear(4, 4)))
    group = state._fsdp_param_group
    for owner, name in [
        (state, "_pre_backward"),  # a method of torch's class
        (state, "_states_to_forward_prefetch"),
        (state._state_ctx, "is_last_backward"),
        (state._comm_ctx, "all_gather_stream"),
        (group, "post_forward_mesh_info"),
        (group.fsdp_params[0], "_sharded_param_data"),
    ]:
        subject = rf"{type(owner).__name__}\.{name}, .*attach"
        for use, extra in [(hasattr, ()), (getattr, (None,)), (setattr, (None,)), (delattr, ())]:
            with pytest.raises(NotImplementedError, match=subject):
                use(owner, name, *extra)
    for owner, name in [(state, "_mp_policy"), (group, "post_backward")]:
        with pytest.raises(NotImplementedError, match=rf"set \w+\.{name}"):
            setattr(owner, name, BF16)


@pytest.mark.skipif(not hasattr(fsdp, "share_comm_ctx"), reason="This torch lacks it")
@on_ranks()
def test_share_comm_ctx():
    first, second = Twins(), Twins()
    states = [fully_shard.state(each.model) for each in (first, second)]
    assert states[0]._comm_ctx is not states[1]._comm_ctx
    fsdp.share_comm_ctx([first.model, second.model])
    assert states[0]._comm_ctx is states[1]._comm_ctx
    for twins in (first, second, first):
        twins.train(1)
    with pytest.raises(ValueError, match="cannot join"):
        fsdp.share_comm_ctx([shard_with_torch(nn.Linear(4, 4)), first.model])


# replicate, DDP and torch's fully_shard


def shard_with_torch(module):
    return fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def replicate_on_fsdp2(module):
    return replicate_with_fsdp.replicate(module, mesh=init_device_mesh("cpu", (2,)))


NEEDS_2_13 = pytest.mark.skipif(torch.__version__ < (2, 13), reason="It took a 2-D mesh before")
REPLICATES = [replicate, pytest.param(replicate_on_fsdp2, marks=NEEDS_2_13)]


def one_by_one(parameters):
    """foreach kernels take no mix of plain tensors and DTensors."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=False)


@pytest.mark.parametrize("apply", [*REPLICATES, shard_with_torch])
@on_ranks()
def test_a_child_that_torch_manages(apply):
    def shard(model):
        if apply is not shard_with_torch:
            fully_shard(model.blocks[0].up)
        apply(model.blocks[0])
        fully_shard(model.blocks[1])
        fully_shard(model)

    twins = Twins(functools.partial(Net, 2), shard, one_by_one).train()
    if apply is shard_with_torch:  # as a root, it would keep its weights gathered across the step
        twins.backward()
        twins.evaluate()
        twins.step()
        twins.train(1)
    if apply is not replicate:
        twins.model.set_requires_gradient_sync(False)
        twins.backward()
        assert twins.model.blocks[0].down.weight.grad is None
        twins.model.set_requires_gradient_sync(True)
        fully_shard.state(twins.model)._root_post_backward_final_callback()
        twins.step()


@on_ranks()
def test_a_child_in_ddp():
    def shard(model):
        model.first = DistributedDataParallel(model.first)
        shard_blocks(model)

    Twins(shard=shard, optimizer=one_by_one).train()


@pytest.mark.parametrize("apply", REPLICATES)
@on_ranks()
def test_replicating_the_root(apply):
    def shard(model):
        for block in model.blocks:
            fully_shard(block)
        apply(model)

    twins = Twins(shard=shard, optimizer=one_by_one).train()
    twins.model.set_requires_gradient_sync(False)
    twins.backward()
    twins.model.set_requires_gradient_sync(True)
    twins.train(1)


@on_ranks()
def test_mixes_that_cannot_work_are_refused():
    with pytest.raises(RuntimeError, match="already managed by `fully_shard`"):
        replicate(fully_shard(nn.Linear(4, 4)))
    for apply in (replicate, shard_with_torch):
        with pytest.raises(ValueError, match="already managed by DDP, replicate or torch's"):
            fully_shard(apply(nn.Linear(4, 4)))

    model = Net(1)
    fully_shard(model.blocks[0])
    with pytest.raises(NotImplementedError, match="shard the outer one with mfsdp too"):
        shard_with_torch(model)(batch())

    late, tied = Net(0), Net(0)
    replicate(fully_shard(late).first)
    tied.head = nn.Linear(WIDTH, WIDTH)
    tied.head.weight = replicate(tied.first).weight
    for model in (late, fully_shard(tied)):
        with pytest.raises(ValueError, match=r"'first\.weight' is managed both"):
            model(batch())


# functional_call


@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
@on_ranks()
def test_functional_call_with_sharded_parameters_and_a_dtensor_input(placement):
    twins, template = Twins(functools.partial(Net, 1)), Net(1)
    weights, mesh = dict(twins.model.named_parameters()), twins.model.head.weight.device_mesh
    for seed in range(2):
        plain_input = batch(seed).requires_grad_()
        x = distribute_tensor(batch(seed), mesh, [placement]).requires_grad_()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "mfsdp gathers whole tensors")
            actual = torch.func.functional_call(template, weights, x)
            target = distribute_tensor(batch(9)[:, :7], mesh, [placement])
            (actual - target).square().mean().backward()
        twins.divisor, expected = 1, twins.plain(plain_input)
        (expected - batch(9)[:, :7]).square().mean().backward()
        assert_same(actual, expected)
        assert_same(x.grad, plain_input.grad)
        twins.step()
        twins.divisor = twins.size
        twins.train(1)


@on_ranks(4)
def test_a_dtensor_on_another_mesh_is_still_a_ranks_own_data():
    mesh = mesh_2d(("dp", "tp"))
    weight = fully_shard(nn.Linear(WIDTH, WIDTH), mesh=mesh["dp"]).weight
    with pytest.raises(RuntimeError, match="would not be averaged"):
        nn.functional.linear(distribute_tensor(batch(), mesh["tp"], [Shard(0)]), weight)


# set_reduce_scatter_unused_params


class Idle(Net):
    def __init__(self):
        super().__init__(3)
        self.rare = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, everything):
        """The last block never runs."""
        return super().forward(self.rare(x) if everything else x, [0, 1] if everything else [0])


@pytest.mark.parametrize("strategy", ["zero3", "zero1"])
@on_ranks()
def test_idle_parameters_get_zeros_as_in_fsdp2(strategy):
    twins = Twins(Idle, strategy=strategy)
    twins.model.set_reduce_scatter_unused_params(True)
    for step in range(3):
        twins.backward(lambda model, x, rank, step=step: model(x, step == 0).square().mean())
        # FSDP2 skips a unit that it has never gathered.
        for name, parameter in twins.plain.named_parameters():
            if parameter.grad is None and not name.startswith("blocks.2"):
                parameter.grad = torch.zeros_like(parameter)
        twins.step()
    twins.model.set_reduce_scatter_unused_params(False)
    twins.train(1, lambda model, x, rank: model(x, False).square().mean())


@on_ranks()
def test_zeros_reach_each_post_accumulate_hook_once():
    model, calls = shard_blocks(Idle()), []
    model.set_reduce_scatter_unused_params(True)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
    for everything in (True, False):
        calls.clear()
        sgd(model.parameters()).zero_grad()
        model(batch(), everything).sum().backward()
        assert sorted(calls) == sorted(n for n, _ in model.named_parameters() if "s.2" not in n)
    assert not whole(model.rare.weight.grad).any()
