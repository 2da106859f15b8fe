"""Every argument and method of FSDP2, and the ways back to whole parameters."""

import copy
import inspect

import mfsdp_fsdp2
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
    shard_blocks,
    square_loss,
)
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import full_parameters, fully_shard, summary, unshard_model
from mfsdp_fsdp2._module import ShardedModule, unserved_methods
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Shard


def parameters_of(function):
    return [
        (each.name, each.kind, each.default)
        for each in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize("name", ["fully_shard", "register_fsdp_forward_method"])
def test_functions_take_torchs_arguments(name):
    theirs = parameters_of(getattr(fsdp, name))
    assert parameters_of(getattr(mfsdp_fsdp2, name))[: len(theirs)] == theirs


@pytest.mark.parametrize("name", [name for name in vars(fsdp.FSDPModule) if name[0] != "_"])
def test_methods_take_torchs_arguments(name):
    if name != "set_reduce_scatter_divide_factor":  # torch's forwards to its new name
        assert name in vars(ShardedModule)
    assert parameters_of(getattr(ShardedModule, name)) == parameters_of(
        getattr(fsdp.FSDPModule, name)
    )


def test_every_method_of_the_installed_torch_is_served():
    assert unserved_methods() == []


@on_ranks()
def test_a_method_of_a_later_torch_is_refused_by_name():
    class Layer(nn.Linear):
        pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fsdp.FSDPModule, "set_novelty", lambda self: None, raising=False)
        assert unserved_methods() == ["set_novelty"]
        with pytest.raises(NotImplementedError, match=r"FSDPModule\.set_novelty.*upgrade"):
            fully_shard(Layer(2, 2)).set_novelty()


@on_ranks()
def test_a_sharded_module_looks_like_torchs():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    assert fully_shard(model) is model
    assert isinstance(model, fsdp.FSDPModule) and isinstance(model, nn.Sequential)
    assert type(model).__name__ == "FSDPSequential" and type(model[:1]) is nn.Sequential
    assert all(each._is_fsdp_managed_module for each in model.modules())
    assert all(isinstance(each, DTensor) for each in model.parameters())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"reshard_after_forward": 3}, "divisor of the 2 ranks"),
        ({"reshard_after_forward": "yes"}, "must be a bool"),
        ({"strategy": "zero4"}, "must be one of"),
        ({"strategy": "zero2", "reshard_after_forward": True}, "contradicts"),
        ({"spread_optimizer": True}, "needs a mesh with a replicate"),
        ({"placement": 32}, "placement must be"),
        ({"placement": {"wieght": mfsdp_fsdp2.OffloadPolicy()}}, "placement must be"),
        ({"backend": "carrier pigeon"}, "carrier pigeon"),
        ({"mp_policy": torch.bfloat16}, "must be a MixedPrecisionPolicy"),
        ({"offload_policy": True}, "must be OffloadPolicy"),
    ],
    ids=str,
)
@on_ranks()
def test_bad_arguments_leave_the_module_as_it_was(options, message):
    layer = nn.Linear(WIDTH, WIDTH)
    with pytest.raises(ValueError, match=message):
        fully_shard(layer, **options)
    assert type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
    fully_shard(layer)


@on_ranks()
def test_bad_modules():
    model = fully_shard(Net())
    for module, options, message in (
        (model, {}, "already sharded"),
        (model.blocks[0], {}, "before their parents"),
        (Net().blocks, {}, "no forward"),
        ([], {}, "a module or a list"),
        (nn.LazyLinear(3), {}, "is lazy"),
        (Block(), {"shard_placement_fn": lambda _: Shard(1)}, "dimension 1 for 'norm.weight'"),
        (Block(), {"shard_placement_fn": lambda _: 0}, "must return a Shard"),
    ):
        with pytest.raises(ValueError, match=message):
            fully_shard(module, **options)
    with pytest.raises(RuntimeError, match="unshard_model"):
        copy.deepcopy(model)


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}], ids=str)
@on_ranks(3)
def test_sharding_along_another_dimension(options):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 4)
            self.bias = nn.Parameter(torch.randn(WIDTH))

        def forward(self, x):
            return (x @ self.weight.view(-1, WIDTH).T).view(-1, 2, WIDTH).mean(1) + self.bias

    twins = Twins(
        lambda: Net(block=Experts),
        optimizer=lambda each: torch.optim.SGD(each, 0.1, 0.9, fused=True),
        shard_placement_fn=lambda each: Shard(1) if each.ndim == 3 else None,
        backend=LateBackend,
        **options,
    )
    twins.backward()
    twins.train()
    assert twins.model.blocks[0].weight.placements[0].is_shard(1)


@on_ranks()
def test_a_list_unit_of_which_the_head_runs_later_in_chunks():
    class Model(Net):
        def forward(self, x):
            return self.blocks[1](self.blocks[0](self.first(x)))

    def shard(model):
        fully_shard(model.blocks[0])
        assert len(fully_shard([model.blocks[1], model.head])) == 2
        fully_shard(model)

    twins = Twins(lambda: Model(2), shard)
    for _ in range(2):
        for model, ranks in ((twins.model, [twins.rank]), (twins.plain, range(2))):
            for rank in ranks:
                hidden = model(batch(rank))
                detached = hidden.detach().requires_grad_()
                for chunk in detached.chunk(3):
                    model.head(chunk).square().mean().backward()
                hidden.backward(detached.grad)
        twins.step()


@on_ranks()
def test_the_roots_weights_stay_usable_between_forward_and_backward():
    Twins().train(2, lambda model, x, rank: (model(x) @ model.head.weight).square().mean())


@pytest.mark.parametrize("library", ["torch", "mfsdp"])
@on_ranks()
def test_registered_forward_methods(library):
    class Model(Net):
        def twice(self, x):
            return self(self.first(x)) + self(x)

    twins = Twins(Model)
    for each in twins:
        (fsdp if library == "torch" else mfsdp_fsdp2).register_fsdp_forward_method(each, "twice")
    twins.train(2, lambda model, x, rank: model.twice(x).square().mean())
    if library == "mfsdp":
        duplicate = copy.deepcopy(unshard_model(twins.model))
        nn.init.zeros_(duplicate.head.weight), nn.init.zeros_(duplicate.head.bias)
        assert not duplicate.twice(batch()).any()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks()
def test_unshard_and_reshard(async_op):
    twins = Twins(backend=LateBackend)
    block = twins.model.blocks[1]
    handle = block.unshard(async_op)
    assert (handle is None) != async_op
    if async_op:
        handle.wait()
    assert not isinstance(block.up.weight, DTensor)
    assert_same(block.up.weight, twins.plain.blocks[1].up.weight)
    with torch.no_grad():
        for each in twins:
            each.blocks[1].up.weight.mul_(2)
    block.reshard()
    assert isinstance(block.up.weight, DTensor)
    twins.assert_weights()
    for _ in range(2):
        block.unshard(async_op)
        twins.model.unshard(async_op)
        twins.train(1)


@on_ranks()
def test_explicit_prefetching():
    twins = Twins(lambda: Net(6), backend=LateBackend)
    blocks = list(twins.model.blocks)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 4])
        block.set_modules_to_backward_prefetch(blocks[max(index - 3, 0) : index][::-1])
    twins.model.set_reduce_scatter_max_input_buffers(3)
    grown = summary(twins.train(2).model).buffer_bytes
    assert summary(twins.train(2).model).buffer_bytes == grown
    with pytest.raises(ValueError, match="not a Linear"):
        blocks[0].set_modules_to_forward_prefetch([twins.model.head])


@on_ranks()
def test_changing_when_weights_are_released():
    twins = Twins(backend=LateBackend).train(1)
    twins.model.set_reshard_after_forward(False)
    twins.model.set_reshard_after_backward(False)
    twins.backward()
    twins.train(2).evaluate()
    twins.model.set_reshard_after_forward(True)
    twins.model.set_reshard_after_backward(True)
    twins.train(1)
    twins.model(batch())
    assert isinstance(twins.model.head.weight, DTensor)


@on_ranks()
def test_an_embedding_need_not_be_gathered_for_backward():
    def shard(model):
        fully_shard(model[0]).set_unshard_in_backward(False)
        fully_shard(model)

    twins = Twins(lambda: nn.Sequential(nn.Embedding(WIDTH, WIDTH), Block()), shard)
    twins.train(2, lambda model, x, rank: model(x.argmax(1)).square().mean())


@on_ranks()
def test_a_divide_factor_and_a_hook_on_the_reduced_gradients():
    twins = Twins(backend=LateBackend)
    for module in (twins.model, *twins.model.blocks):
        module.set_gradient_divide_factor(12.0)
        module.set_all_reduce_hook(lambda reduced: reduced.mul_(3))
    twins.divisor = 4
    twins.backward()
    twins.train(2)


class Custom:
    def __init__(self):
        self.calls, self.own = 0, set()

    def allocate(self, size, *, dtype, device):
        memory = torch.empty(size, dtype=dtype, device=device)
        self.own.add(memory.data_ptr())
        return memory

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        self.calls += 1
        assert output_tensor.data_ptr() in self.own
        if op is None:
            parts = list(output_tensor.chunk(group.size()))
            return dist.all_gather(parts, input_tensor.clone(), group, async_op=True)
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        return None


@on_ranks()
def test_custom_collectives():
    twins, gather, scatter = Twins().train(1), Custom(), Custom()
    twins.model.blocks[0].set_custom_all_gather(gather)
    twins.model.blocks[0].set_custom_reduce_scatter(scatter)
    twins.train(2)
    assert gather.calls >= 2 and scatter.calls == 2


@on_ranks()
def test_settings_that_cannot_change_results():
    twins = Twins()
    twins.model.set_is_last_backward(False)
    twins.model.set_force_sum_reduction_for_comms(True)
    twins.model.set_reduce_scatter_unused_params(False)
    twins.model.set_separate_reduce_scatter_group()
    twins.model.set_post_optim_event(torch.cpu.Event())
    with pytest.warns(UserWarning, match="backend="):
        twins.model.set_allocate_memory_from_process_group_for_comm(True)
    with pytest.warns(UserWarning, match="backend="):
        twins.model.set_symm_mem_for_comm()
    twins.train(2)


@on_ranks()
def test_reset_iter_state_discards_unreduced_gradients():
    twins = Twins()
    twins.model.set_requires_gradient_sync(False)
    square_loss(twins.model, batch(), 0).backward()
    twins.model(batch())
    twins.model.reset_iter_state()
    assert isinstance(twins.model.head.weight, DTensor)
    twins.train(1)


# Ways back


@on_ranks(4)
def test_full_parameters_are_whole_and_take_the_first_ranks_edits():
    twins = Twins(mesh=mesh_2d(), mp_policy=BF16, strategy="zero2").train(1)
    with full_parameters(twins.model):
        assert all(type(each) is nn.Parameter for each in twins.model.parameters())
        twins.assert_weights()
        with torch.no_grad():
            assert_same(twins.model(batch()), twins.plain(batch()), **twins.tolerance)
            if dist.get_rank() == 0:
                twins.model.blocks[2].up.weight.mul_(2)
                twins.model.head.bias.data = torch.ones(7)
    with torch.no_grad():
        twins.plain.blocks[2].up.weight.mul_(2)
        twins.plain.head.bias.fill_(1)
    twins.evaluate()
    twins.train(1)


@on_ranks()
def test_full_parameters_of_one_layer_and_its_refusals():
    twins = Twins().train(1)
    layer = twins.model.blocks[0].up
    with pytest.raises(KeyError), full_parameters(layer), torch.no_grad():
        assert type(layer.weight) is nn.Parameter and isinstance(twins.model.head.weight, DTensor)
        layer.weight.zero_()
        raise KeyError
    with pytest.raises(RuntimeError, match="Pass it the whole model"), full_parameters(layer):
        twins.model(batch())
    with pytest.raises(RuntimeError, match="would be lost"), full_parameters(twins.model):
        twins.model(batch()).sum().backward()
    with pytest.raises(ValueError, match="changed its shape"), full_parameters(layer):
        layer.bias = nn.Parameter(torch.zeros(3))
    twins.train(1)


@on_ranks(3)
def test_unshard_model_gives_a_plain_model_that_can_be_sharded_again():
    twins = Twins().train(1)
    twins.backward()
    with pytest.raises(ValueError, match="needs the whole model"):
        unshard_model(twins.model.blocks[0])
    plain = unshard_model(twins.model)
    assert type(plain) is Net and type(plain.blocks[0]) is Block
    assert all(type(each) is nn.Parameter for each in plain.parameters())
    for ours, fresh in zip(plain.modules(), Net().modules(), strict=True):
        assert vars(ours).keys() == vars(fresh).keys() and not ours._forward_pre_hooks
    twins.assert_gradients()
    assert_same(copy.deepcopy(plain)(batch()), twins.plain(batch()))
    with pytest.raises(RuntimeError, match="Build the optimizer afterwards"):
        twins.optimizer.step()
    shard_blocks(plain)
    twins.plain.zero_grad()
    twins.make_optimizers()
    twins.train(2)
