"""Post-accumulate hooks run once, on the complete gradient, and as early as that allows."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    Block,
    Net,
    Twins,
    assert_same_rows,
    mesh_2d,
    on_ranks,
    sgd,
    square_loss,
    tiny_direct_sums,
)
from torch.utils.checkpoint import checkpoint


def step_in_hooks(model):
    def step(parameter):
        optimizer = optimizers[id(parameter)]
        optimizer.step()
        optimizer.zero_grad()

    optimizers = {id(each): sgd([each]) for each in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)


def train_in_hooks(twins, loss=square_loss):
    step_in_hooks(twins.model)
    for _ in range(3):
        twins.backward(loss)
        twins.plain_optimizer.step()
        twins.plain_optimizer.zero_grad()
        twins.assert_gradients()
        twins.assert_weights()


def gradient_bytes_at_each_hook(twins):
    """The memory behind all gradients that a hook has seen, measured as each later hook runs."""
    storages, totals = {}, []

    def note(parameter):
        storage = parameter.grad._local_tensor.untyped_storage()
        storages[id(storage)] = storage
        totals.append(sum(each.nbytes() for each in storages.values()))

    for block in twins.model.blocks:
        block.up.weight.register_post_accumulate_grad_hook(note)
    step_in_hooks(twins.model)
    square_loss(twins.model, twins.batch(0), 0).backward()
    return totals


@pytest.mark.parametrize("strategy", ["zero3", "zero2"])
@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks(2)
def test_a_step_in_hooks_trains_as_a_step_afterwards(backend, strategy):
    with tiny_direct_sums():
        train_in_hooks(Twins(backend=backend, strategy=strategy))


@on_ranks(4)
def test_with_replicas():
    train_in_hooks(Twins(mesh=mesh_2d()))


@on_ranks()
def test_each_units_gradient_is_freed_before_the_next_ones_hooks():
    totals = gradient_bytes_at_each_hook(Twins(lambda: Net(6)))
    assert len(totals) == 6
    assert max(totals) == totals[0] > 0


@on_ranks()
def test_hooks_run_before_backward_reaches_the_first_block():
    twins, events = Twins(), []
    last = twins.model.blocks[-1].up.weight
    last.register_post_accumulate_grad_hook(lambda _: events.append("hook"))
    twins.model.blocks[0].up.register_full_backward_pre_hook(lambda *_: events.append("first"))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        twins.evaluate(mode)
        twins.train(1)
    assert events == ["hook", "first"] * 3


class Reentrant(Net):
    """Two nested backwards each give block 3 a gradient."""

    def forward(self, x):
        x = self.first(x)
        for index in (3, 0, 1, 2, 3):
            x = checkpoint(self.blocks[index], x, use_reentrant=True)
        return self.head(x)


class FirstUseCheckpointed(Net):
    """The nested backward begins only after block 3's plain use has been reduced."""

    def forward(self, x):
        x = checkpoint(self.blocks[3], self.first(x), use_reentrant=True)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Detachable(Block):
    def forward(self, x):
        if self.training:
            return super().forward(x)
        return x + torch.tanh(x @ self.up.weight.detach().t()) @ self.down.weight.detach().t()


def detached_and_plain(model, x, _):
    """The first forward gives the blocks no gradient, but its backward reads their weights."""
    return model.eval()(x).square().mean() + model.train()(x + 1).square().mean()


class OneRankSkipsALayer(Net):
    def forward(self, x, skips=False):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x if skips else self.head(x)


CASES = {
    "a block runs twice": (Net, lambda model, x, _: model(x, [3, 0, 1, 2, 3]).square().mean()),
    "two forwards": (Net, lambda model, x, _: (model(x) * model(x + 1)).mean()),
    "reentrant checkpoints": (Reentrant, square_loss),
    "a checkpoint before a plain use": (FirstUseCheckpointed, square_loss),
    "a forward on detached weights": (lambda: Net(4, Detachable), detached_and_plain),
    "one rank skips a layer": (
        OneRankSkipsALayer,
        lambda model, x, rank: model(x, rank == 0).square().mean(),
    ),
}


@pytest.mark.parametrize("case", CASES)
@on_ranks()
def test_hooks_wait_for_every_part_of_a_gradient(case):
    build, loss = CASES[case]
    train_in_hooks(Twins(build), loss)


@on_ranks()
def test_one_rank_may_add_and_remove_a_hook_alone():
    twins, seen = Twins().train(1), []
    if dist.get_rank() == 0:
        weight = twins.model.blocks[3].up.weight
        handle = weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    for _ in range(2):
        twins.backward()
        if dist.get_rank() == 0:
            assert_same_rows(seen.pop(), twins.plain.blocks[3].up.weight.grad, "up")
            assert not seen
        twins.step()
    if dist.get_rank() == 0:
        handle.remove()
    twins.train(2)


@on_ranks()
def test_a_hook_that_only_watches_leaves_accumulation_alone():
    twins, norms = Twins(), []
    for parameter in twins.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.norm()))
    twins.backward()
    twins.backward()
    assert len(norms) == 2 * len(list(twins.pairs())) and all(map(torch.isfinite, norms))
    twins.step()
