"""Whatever a script does with the gathered copies of its weights, the result stays unsharded's."""

import warnings

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
)
from mfsdp_fsdp2 import MXFP8, fully_shard
from mfsdp_layout import BlockAtomic
from torch import nn


@on_ranks()
def test_a_second_forward_while_frozen():
    def loss(model, x, rank):
        output = model(x)
        target = model.requires_grad_(False)(x + 1)
        model.requires_grad_(True)
        return (output - target).square().mean()

    Twins().train(2, loss)


@on_ranks()
def test_a_forward_without_backward_before_the_step():
    twins = Twins()
    twins.backward()
    twins.model(batch())
    twins.optimizer.step(), twins.plain_optimizer.step()
    with torch.no_grad():
        for each in twins:
            each.head.weight.clamp_(-0.2, 0.2)
    twins.assert_weights()


@on_ranks()
def test_a_frozen_model_shows_its_master_after_a_forward_in_grad_mode():
    teacher = shard_blocks(Net().requires_grad_(False), mp_policy=BF16)
    teacher(batch())
    assert {each.dtype for each in teacher.parameters()} == {torch.float32}


class MovesItsWeight(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.set_(self.up.weight.clone())
        return super().forward(x)


class EditsAfterUse(Block):
    def forward(self, x):
        output = super().forward(x)
        self.norm.weight.data.clamp_(max=2)
        return output


@pytest.mark.parametrize("block", [MovesItsWeight, EditsAfterUse])
@on_ranks()
def test_edits_during_forward(block):
    Twins(lambda: Net(block=block)).train()


@on_ranks()
def test_a_kept_view_of_a_weight_raises():
    model, kept = shard_blocks(Net()), []
    model.blocks[0].up.register_forward_pre_hook(
        lambda up, _: kept.extend([up.weight[1], up.weight.t(), up.weight.view(-1)])
    )
    model(batch())
    for view in kept:
        with pytest.raises(RuntimeError, match="after mfsdp released it"):
            view.sum()


@on_ranks()
def test_views_of_weights_compile_into_one_graph():
    class Viewing(Block):
        def forward(self, x):
            weight = self.up.weight
            return x @ weight[:WIDTH].t() + weight.view(-1)[:WIDTH] + weight.detach().T.mean()

    def shard(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, backend="aot_eager", fullgraph=True)
        shard_blocks(model)

    Twins(lambda: Net(2, Viewing), shard).train(2)


@pytest.mark.parametrize("how", ["never reshard", "unshard"])
@on_ranks()
def test_ranks_evaluate_different_numbers_of_batches_on_gathered_weights(how):
    twins = (Twins(strategy="zero2") if how == "never reshard" else Twins(shard=fully_shard)).train(
        1
    )
    if how == "unshard":
        twins.model.unshard()
    for _ in range(1 + 2 * dist.get_rank()):
        twins.evaluate()
    dist.barrier()
    twins.train(1)


@on_ranks()
def test_one_rank_evaluates_a_gathered_model_between_anothers_forward_and_backward():
    student, teacher = Twins().train(1), Twins(reshard_after_forward=False)
    teacher.evaluate()

    def loss(model, x, rank):
        value = model(x).square().mean()
        if model is student.model and rank == 0:
            teacher.evaluate()
        return value

    student.backward(loss)
    student.assert_gradients()


@on_ranks()
def test_an_optimizer_of_meta_parameters_still_steps_once_something_is_sharded():
    fully_shard(nn.Linear(2, 2))
    parameter = nn.Parameter(torch.empty(3, device="meta"))
    parameter.grad = torch.empty_like(parameter)
    optimizer = torch.optim.AdamW([parameter])
    optimizer.step()
    assert optimizer.state[parameter]["step"] == 1


@pytest.mark.parametrize("options", [{"strategy": "zero2"}, {"quantize": MXFP8()}], ids=str)
@on_ranks()
def test_writes_that_no_version_counter_sees_reach_the_next_forward(options):
    layer = fully_shard(nn.Linear(WIDTH, 4, bias=False), **options)
    with torch.no_grad():
        assert layer(batch()).any()
        layer.weight.to_local().numpy()[:] = 0
        assert not layer(batch()).any()


@on_ranks()
def test_a_gradient_penalty_followed_by_another_forward():
    def loss(model, x, rank):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean() + square_loss(model, x + 1, rank)

    Twins().train(2, loss)


@on_ranks()
def test_a_penalty_weighted_differently_on_each_rank():
    def loss(model, x, rank):
        penalty = model.blocks[0].up.weight.square().sum()
        return (square_loss(model, x, rank) + 0.1 * penalty) / (1 + rank)

    Twins().train(2, loss)


@on_ranks()
def test_a_sharded_scalar_beside_a_ranks_own_value():
    module = nn.Module()
    module.alpha = nn.Parameter(torch.tensor(0.5))
    own = torch.tensor(1.0 + dist.get_rank())
    with pytest.raises(RuntimeError, match="would not be averaged"):
        fully_shard(module).alpha * own
    assert (module.alpha.detach() * own).item() == own / 2


@on_ranks()
def test_converting_while_gradients_are_unreduced():
    twins = Twins(strategy="zero1")
    twins.backward()
    twins.model.to("cpu")
    twins.train(2)


@on_ranks()
def test_share_memory_is_refused_and_the_model_trains_on():
    twins = Twins()
    twins.backward()
    with pytest.raises(RuntimeError, match="cannot move to shared memory"):
        twins.model.share_memory()
    twins.step()
    twins.train(1)


class TriplingItsGradient(Block):
    def forward(self, x):
        self.handle = self.up.weight.register_hook(lambda gradient: gradient * 3)
        return super().forward(x)


@on_ranks()
def test_a_hook_registered_during_forward_runs_in_backward():
    def loss(model, x, rank):
        for block in model.blocks:
            if hasattr(block, "handle"):
                block.handle.remove()
        return square_loss(model, x, rank)

    Twins(lambda: Net(block=TriplingItsGradient)).train(2, loss)


@on_ranks()
def test_unusual_buffers():
    model = Net(1).to("meta")
    model.register_buffer("expanded", (torch.arange(4) + dist.get_rank()).expand(2, -1))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("drawn", torch.empty(4, device="meta"))
    shard_blocks(model).to_empty(device="cpu").load_state_dict(
        seeded(lambda: Net(1)).state_dict(), False
    )
    model.drawn.fill_(dist.get_rank())
    model(batch())
    assert_same(model.expanded, torch.arange(4).expand(2, -1))
    assert_same(model.drawn, torch.zeros(4))


@on_ranks()
def test_norms_and_biases_of_two_dimensions_are_not_quantized():
    norm = nn.LayerNorm((3, WIDTH))
    for each in norm.parameters():
        nn.init.normal_(each, generator=torch.Generator().manual_seed(0))
    expected = norm(batch())
    assert_same(fully_shard(norm, quantize=MXFP8())(batch()), expected)


@on_ranks(3)
def test_heavy_padding_is_reported():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fully_shard(nn.Linear(4096, 4096, False, "meta"), placement=BlockAtomic(4096))
    assert any("padded to 3.0 times" in str(each.message) for each in caught)
