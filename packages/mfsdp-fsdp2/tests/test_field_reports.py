"""Scenarios reduced from public bug reports against FSDP2 and its peers."""

import dataclasses
import types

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
    mesh_2d,
    on_ranks,
    seeded,
    sgd,
    shard_blocks,
    square_loss,
)
from mfsdp_comm import shared_backend
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import fully_shard, summary
from torch import nn
from torch.utils.checkpoint import checkpoint

# Tied weights


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](self.embed(x.argmax(1) % 7))))


@pytest.mark.parametrize("as_list", [False, True])
@on_ranks(2, 3)
def test_tied_weights_in_one_unit(as_list):
    def shard(model):
        if as_list:
            fully_shard([model.embed, model.head])
        shard_blocks(model)

    twins = Twins(Tied, shard).train()
    assert twins.model.head.weight is twins.model.embed.weight


@on_ranks()
def test_tied_weights_in_two_units_are_refused():
    for second in (lambda model: model.head, lambda model: model):
        model = Tied()
        fully_shard(model.embed)
        with pytest.raises(ValueError, match=r"weight' is tied to 'weight'.*as a list"):
            fully_shard(second(model))


@on_ranks()
def test_tying_after_sharding():
    def untied():
        model = Tied()
        model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
        return model

    twins = Twins(untied)
    for each in twins:
        each.head.weight = each.embed.weight
    twins.make_optimizers()
    twins.train()
    twins.model.blocks[1].up.weight = twins.model.blocks[0].up.weight
    with pytest.raises(ValueError, match=r"'blocks.1.up.weight' is tied"):
        twins.model(batch())


# Parameters that are not always used


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, side):
        return x if side is None else (self.left, self.right)[side](x)


class Branching(Net):
    def __init__(self):
        super().__init__(3, Branches)

    def forward(self, x, sides, drop=None):
        x = self.first(x)
        for index, (block, side) in enumerate(zip(self.blocks, sides, strict=True)):
            output = block(x, side)
            x = x if index == drop else output
        return self.head(x)


@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks()
def test_ranks_use_different_parameters(backend):
    twins = Twins(Branching, backend=backend)
    for choose in (
        lambda rank: ([rank, 0, 1 - rank],),
        lambda rank: ([0, (None, 1)[rank], None],),  # a unit that does nothing on one rank
        lambda rank: ([0, 1, 0], rank),  # an output that one rank throws away
    ):
        twins.train(1, lambda model, x, rank, c=choose: model(x, *c(rank)).square().mean())


@on_ranks()
def test_a_skipped_layer_has_no_gradient_and_does_not_move():
    twins = Twins().train(1)
    twins.backward(lambda model, x, rank: model(x, [0, 2]).square().mean())
    assert twins.model.blocks[1].up.weight.grad is None
    twins.step()


@on_ranks()
def test_accumulating_without_sync_while_modules_are_skipped():
    twins = Twins(mp_policy=BF16)
    for sync, order in ((False, [0, 1]), (False, [0, 2]), (True, [0])):
        twins.model.set_requires_gradient_sync(sync)
        twins.backward(lambda model, x, rank, order=order: model(x, order).float().square().mean())
    twins.step()


# Kinds of parameter


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 32, dtype=torch.bfloat16)
        self.norm = nn.LayerNorm(32)
        self.wide = nn.Parameter(torch.randn(32, dtype=torch.float64))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.empty(0, 4))
        self.frozen = nn.Parameter(torch.randn(32), requires_grad=False)
        self.single = nn.Parameter(torch.ones(1))

    def forward(self, x):
        x = self.norm(self.linear(x.bfloat16()).float()) * self.wide.float() + self.frozen
        return x * self.scale * self.single + self.empty.sum()


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(1, 2, 3)
def test_mixed_dtypes_scalars_and_empty_shards_in_one_unit(kind):
    twins = Twins(Assorted, fully_shard, lambda each: torch.optim.Adam(each, 1e-2, **{kind: True}))
    twins.tolerance = {"atol": 2e-2, "rtol": 3e-2}  # bf16 gradients are summed in another order
    twins.train(2)
    assert twins.model.scale.item() == pytest.approx(twins.plain.scale.item(), abs=1e-3) != 1.5


class QuantizedWithAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        codes = torch.randint(0, 256, (64, WIDTH), dtype=torch.uint8)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.codes.scale = 1 / 256
        self.adapter = nn.Linear(WIDTH, 64)

    def forward(self, x):
        assert self.codes.dtype == torch.uint8
        return x @ (self.codes.to(x.dtype) * self.codes.scale).T + self.adapter(x)


@on_ranks()
def test_frozen_integer_weights_keep_their_bytes_and_attributes():
    twins = Twins(QuantizedWithAdapter, lambda m, **o: fully_shard(m, **o).cpu(), mp_policy=BF16)
    assert twins.train().model.codes.scale == 1 / 256


@on_ranks()
def test_sparse_gradients_arrive_dense():
    layer = fully_shard(nn.Embedding(8, WIDTH, sparse=True))
    layer(torch.tensor([dist.get_rank()])).sum().backward()
    assert_same(layer.weight.grad, (torch.arange(8) < 2)[:, None].expand(8, WIDTH) / 2)


# Freezing


@on_ranks()
def test_freezing_and_unfreezing_mid_run():
    twins = Twins(lambda: Net().requires_grad_(False), mp_policy=BF16)
    twins.evaluate(torch.enable_grad)
    for trains in (lambda name: True, lambda name: "2.up" in name, lambda name: "norm" not in name):
        for each in twins:
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(trains(name))
        twins.train(2)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Linear(1024, WIDTH))
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4, False), nn.Linear(4, WIDTH, False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks()
def test_gradient_memory_and_traffic_follow_the_trainable_parameters(when):
    def freeze(model):
        model.requires_grad_(False)
        for block in model.blocks:
            block.adapter.requires_grad_(True)
        return model

    def build():
        return freeze(Net(3, Adapted)) if when == "before" else Net(3, Adapted)

    twins = Twins(build, backend="torch")
    freeze(twins.model), freeze(twins.plain)
    backend, sent = shared_backend("torch"), []
    original = backend.reduce_scatter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            backend,
            "reduce_scatter",
            lambda s, f, **o: sent.append(f.numel()) or original(s, f, **o),
        )
        twins.train(1)
    trainable = 3 * 2 * 4 * WIDTH
    assert trainable <= sum(sent) <= 1.5 * trainable
    assert summary(twins.model).gradient_bytes <= 4 * trainable


# Inputs and outputs


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


WRAPPERS = {
    "dataclass": (Record, lambda x: x.value),
    "object": (lambda x: types.SimpleNamespace(value=x), lambda x: x.value),
    "nested": (lambda x: {"a": [None, (x, 1)]}, lambda x: x["a"][1][0]),
}


@pytest.mark.parametrize("kind", WRAPPERS)
@on_ranks()
def test_tensors_inside_containers(kind):
    wrap, unwrap = WRAPPERS[kind]

    class Boxed(Block):
        def forward(self, x):
            return wrap(super().forward(unwrap(x)))

    class Model(Net):
        def forward(self, x):
            x = wrap(self.first(x))
            for block in self.blocks:
                x = block(x)
            return self.head(unwrap(x))

    Twins(lambda: Model(block=Boxed), backend=LateBackend).train(2)


@on_ranks()
def test_editing_a_returned_view_in_place():
    class ReturnsView(Block):
        def forward(self, x):
            return super().forward(x).view(-1, WIDTH)

    class Model(Net):
        def forward(self, x):
            for block in self.blocks:
                output = block(x)
                output += x
                x = output
            return x

    Twins(lambda: Model(block=ReturnsView), backend=LateBackend).train(2)


@on_ranks()
def test_returning_a_view_of_a_weight():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, WIDTH))

        def forward(self, x):
            return self.table[: len(x)], self.table

    class Model(Net):
        def forward(self, x):
            parts = [block(x) for block in self.blocks]
            return self.head(sum(x * rows + table.mean() for rows, table in parts))

    Twins(lambda: Model(block=Positions), backend=LateBackend).train(2)


# Unusual sequences of calls


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks()
def test_two_forwards_through_a_checkpoint_with_a_sharded_child(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def shard(model):
        for block in model.blocks:
            fully_shard(block.up, backend=LateBackend)
        shard_blocks(model, backend=LateBackend)

    twins = Twins(lambda: Net(block=Checkpointed), shard)
    twins.train(2, lambda model, x, rank: (model(x) * model(x + 1)).mean())


@on_ranks()
def test_forwards_and_backwards_interleaved_as_in_a_pipeline():
    twins = Twins(backend=LateBackend)
    for model, ranks in ((twins.model, [twins.rank]), (twins.plain, range(2))):
        for rank in ranks:
            first, second, third = (square_loss(model, batch(rank + i), rank) for i in range(3))
            first.backward(retain_graph=True)
            third.backward()
            (first + second).backward()
    twins.step()


@on_ranks()
def test_a_gradient_penalty():
    def loss(model, x, rank):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    Twins(backend=LateBackend).train(2, loss)


@on_ranks()
def test_zero_grad_between_forward_and_backward():
    def loss(model, x, rank):
        value = square_loss(model, x, rank)
        if model is twins.model or rank == 0:
            nn.Sequential(model).zero_grad()
        return value

    twins = Twins()
    twins.backward()
    twins.train(1, loss)


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_the_first_forward_is_under_inference_mode(options):
    twins = Twins(**options)
    twins.evaluate(torch.inference_mode)
    twins.train(2).evaluate(torch.inference_mode)


def through_state_dict(model):
    for tensor in model.state_dict().values():
        tensor.mul_(0.5)


def through_one_row(model):
    model.head.weight.data[6] += 1
    model.blocks[0].up.weight.data[0] -= 1


def through_swapped_data(model):
    originals = [each.data for each in model.parameters()]
    for each in model.parameters():
        each.data = torch.zeros_like(each)
    model(batch())
    for each, original in zip(model.parameters(), originals, strict=True):
        each.data = original
    model.head.bias.data = model.head.bias.data + 1


def through_local_rows(model):
    for each in model.parameters():
        (each.to_local() if hasattr(each, "to_local") else each).add_(0.1)


def through_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector * 0.9, model.parameters())


EDITS = [
    through_state_dict,
    through_one_row,
    through_swapped_data,
    through_local_rows,
    through_a_vector,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_edits_after_an_evaluation_reach_the_next_forward(options, mode):
    twins = Twins(lambda: Net(2), **options)
    for edit in EDITS:
        twins.evaluate(mode)
        # Until backward, modules that stay gathered show copies in the compute dtype.
        if mode is torch.enable_grad and (edit in EDITS[2:] or "mp_policy" in options):
            for each in (twins.model, *twins.model.blocks):
                each.reshard()
        with torch.no_grad():
            edit(twins.model), edit(twins.plain)
        twins.evaluate()
        twins.assert_weights()
    twins.train(2).evaluate()


@on_ranks()
def test_weights_edited_during_forward_are_kept():
    class Clamping(Block):
        def forward(self, x):
            self.up.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    Twins(lambda: Net(block=Clamping)).train()


class Failing(Block):
    fails_in, error = None, MemoryError

    def forward(self, x):
        if self.fails_in == "forward":
            raise self.error
        hidden = self.up(x)
        if self.fails_in == "backward":
            hidden.register_hook(self.fail)
        return self.down(hidden)

    def fail(self, _):
        raise self.error


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("sync", [True, False])
@on_ranks()
def test_retrying_after_an_exception(sync, phase, error):
    twins = Twins(lambda: Net(block=Failing)).train(1)
    twins.model.set_requires_gradient_sync(sync)
    twins.backward()
    twins.model.blocks[1].fails_in, twins.model.blocks[1].error = phase, error
    with pytest.raises(error):
        square_loss(twins.model, batch(), 0).backward()
    twins.model.blocks[1].fails_in = None
    for each in twins:
        each.zero_grad()
    twins.backward()
    twins.train(2)


# Starting out


@on_ranks()
def test_an_optimizer_built_too_early_raises():
    model = Net()
    early = sgd(model.parameters())
    square_loss(shard_blocks(model), batch(), 0).backward()
    with pytest.raises(RuntimeError, match=r"'first.weight'.*Build the optimizer afterwards"):
        early.step()
    model(batch())
    with pytest.raises(RuntimeError, match="built while parameters were gathered"):
        sgd(model.parameters()).step()


@on_ranks()
def test_an_optimizer_built_after_an_evaluation_trains():
    twins = Twins()
    twins.evaluate()
    twins.make_optimizers()
    twins.train().evaluate()


@pytest.mark.parametrize("steps_before", [0, 1])
@on_ranks()
def test_an_adapter_added_after_sharding_raises_until_it_is_sharded(steps_before):
    twins = Twins().train(steps_before)
    for each in twins:
        each.blocks[1].up = nn.Sequential(each.blocks[1].up, seeded(lambda: nn.Linear(48, 48)))
    for parameter in twins.plain.blocks[1].up[1].parameters():
        parameter.register_hook(lambda gradient: gradient / 2)
    with pytest.raises(ValueError, match=r"'blocks.1.up.1.weight' was added after fully_shard"):
        twins.model(batch())
    fully_shard(twins.model.blocks[1].up[1])
    twins.make_optimizers()
    twins.train(2)


@pytest.mark.parametrize("built", ["real", "meta", "meta but on the first rank"])
@on_ranks(4)
def test_ranks_seeded_differently_do_not_diverge(built):
    def build():
        model = Net(1)
        model.register_buffer("features", torch.randn(4))
        return model

    model = seeded(build, dist.get_rank())
    if built == "meta" or (built != "real" and dist.get_rank()):
        model.to("meta")
    shard_blocks(model, mesh=mesh_2d())
    if built == "meta":
        for tensor in model.to_empty(device="cpu").state_dict().values():
            tensor.copy_(torch.randn(tensor.shape))
    outputs = [None] * 4
    dist.all_gather_object(outputs, (model(batch()).detach(), model.features))
    for output, features in outputs:
        assert_same(output, outputs[0][0] if built == "meta" else seeded(build)(batch()))
        assert built == "meta" or torch.equal(features, seeded(build).features)


@on_ranks()
def test_a_forward_before_the_values_exist_names_what_lacks_them():
    def build():
        model = Net(1)
        model.register_buffer("frequencies", torch.arange(4.0), persistent=False)
        return model

    model = shard_blocks(build().to("meta"))
    with pytest.raises(RuntimeError, match=r"'first.weight' is still on the meta device"):
        model(batch())
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match=r"'first.weight' has not been given values"):
        model(batch())
    model.load_state_dict(seeded(build).state_dict())
    if dist.get_rank() == 0:
        model.frequencies = torch.arange(4.0)
    with pytest.raises(RuntimeError, match=r"rank 1: Buffer 'frequencies' has not been given"):
        model(batch())
    model.frequencies.copy_(torch.arange(4.0))
    assert_same(model(batch()), seeded(build)(batch()))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64])
@on_ranks()
def test_a_transposed_buffer_without_values_is_named_too(dtype):
    values, model = torch.arange(6).view(2, 3).to(dtype).t(), Net(1)
    model.register_buffer("table", values, persistent=False)
    shard_blocks(model.to("meta")).to_empty(device="cpu")
    model.load_state_dict(Net(1).state_dict())
    with pytest.raises(RuntimeError, match="Buffer 'table' has not been given"):
        model(batch())
    model.table.copy_(values)
    model(batch())


@on_ranks()
def test_to_empty_keeps_buffers_that_already_have_values():
    model = Net(1).to("meta")
    model.register_buffer("frequencies", torch.arange(4.0), persistent=False)
    assert_same(shard_blocks(model).to_empty(device="cpu").frequencies, torch.arange(4.0))


@on_ranks()
def test_converting_dtypes_after_sharding():
    twins = Twins().train(1)
    for each in twins:
        each.double()
        each.blocks[0].norm.float()
        each.blocks[0].norm.register_forward_pre_hook(lambda _, args: args[0].float())
        each.blocks[0].norm.register_forward_hook(lambda _, args, output: output.double())
    twins.make_optimizers()
    twins.tolerance = {"atol": 1e-6, "rtol": 1e-5}
    twins.train(2, lambda model, x, rank: model(x.double()).square().mean())


@on_ranks()
def test_a_buffer_registered_during_the_first_forward():
    class Counting(Block):
        def forward(self, x):
            if not hasattr(self, "calls"):
                self.register_buffer("calls", torch.zeros(()))
            self.calls += 1
            return super().forward(x)

    model = shard_blocks(Net(block=Counting))
    for _ in range(3):
        square_loss(model, batch(), 0).backward()
    assert model.state_dict()["blocks.2.calls"] == 3


@on_ranks()
def test_clipping_and_stepping_with_ignored_parameters():
    def shard(model):
        model.head.bias.register_hook(lambda gradient: dist.all_reduce(gradient) or gradient / 2)
        shard_blocks(model, ignored_params={model.head.bias})

    twins = Twins(shard=shard, optimizer=lambda each: torch.optim.SGD(each, 0.1, foreach=True))
    assert type(twins.model.head.bias) is nn.Parameter
    for _ in range(2):
        twins.backward()
        assert_same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in twins))
        twins.step()


@on_ranks()
def test_gradient_hooks_on_parameters():
    twins, finished = Twins(), []
    for each in twins:
        each.blocks[0].up.weight.register_hook(lambda gradient: gradient * 3)
    twins.model.head.weight.register_post_accumulate_grad_hook(
        lambda parameter: finished.append(parameter.grad.clone())
    )
    twins.backward()
    assert_same(*finished, twins.plain.head.weight.grad)
    twins.step()


@on_ranks()
def test_a_moving_average_of_the_weights():
    twins = Twins()
    averages = [shard_blocks(seeded()), seeded()]
    for _ in range(2):
        twins.train(1)
        with torch.no_grad():
            for average, model in zip(averages, twins, strict=True):
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
            assert_same(*(average(batch()) for average in averages))


@on_ranks()
def test_a_teacher_called_inside_the_students_forward():
    teachers = [shard_blocks(seeded(seed=1).requires_grad_(False)), seeded(seed=1)]
    twins = Twins()
    for student, teacher in zip(twins, teachers, strict=True):
        student.blocks[1].register_forward_hook(
            lambda _, args, output, teacher=teacher: output * teacher(args[0]).mean()
        )
    twins.train(2)
