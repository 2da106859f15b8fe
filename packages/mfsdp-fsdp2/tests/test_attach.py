"""Stock FSDP2 on our backends, beside an unsharded run."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BACKENDS,
    BF16,
    Block,
    Net,
    Twins,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    stock_blocks,
)
from mfsdp_comm import CommunicationError, TorchBackend
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import attach
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_collectives import ProcessGroupAllocAllGather
from torch.utils.checkpoint import checkpoint


def shard_with_torch(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return stock_blocks(model, mesh=mesh, **options)


def attached(backend, build=Net, **options):
    twins = Twins(build, shard_with_torch, **options)
    twins.backend = attach(twins.model, BACKENDS.get(backend, backend))
    return twins


def prefetch_three_ahead(model):
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 4])
        block.set_modules_to_backward_prefetch(blocks[max(0, index - 3) : index][::-1])


class Recording(LateBackend):
    """Notes each call that concerns memory, and insists that collectives use that memory."""

    def _open(self):
        super()._open()
        self.calls, self.storages = [], set()

    def _reserve(self, sizes_in_bytes):
        self.calls.append(("reserve", sorted(sizes_in_bytes)))

    def _allocate(self, nbytes, header):
        self.calls.append(("allocate", nbytes))
        memory = super()._allocate(nbytes, header)
        self.storages.add(memory.untyped_storage().data_ptr())
        return memory

    def _hold_back(self, result, output, source, op):
        assert {each.untyped_storage().data_ptr() for each in (output, source)} <= self.storages
        return super()._hold_back(result, output, source, op)

    def step_finished(self):
        self.calls.append(("step", None))


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(2)
def test_training_matches_an_unsharded_run(backend):
    twins = attached(backend).train(2)
    twins.evaluate(torch.inference_mode)
    twins.model.reshard()
    twins.train(1)


@on_ranks(1, 3)
def test_one_rank_and_uneven_shards():
    assert attached("shm").train(2).backend.name == "shm"


@pytest.mark.parametrize("backend", ["shm", "late", "early"])
@on_ranks(2)
def test_prefetched_gathers_do_not_overwrite_each_other(backend):
    twins = attached(backend)
    prefetch_three_ahead(twins.model)
    twins.train(2)


@on_ranks(2)
def test_all_memory_is_reserved_once_and_steps_are_announced():
    twins = attached(Recording)
    prefetch_three_ahead(twins.model)
    twins.backend.calls.clear()
    twins.train(2)

    block_bytes = -(-4 * sum(p.numel() for p in Block().parameters()) // 256) * 256
    # Four gathers can be live, and one reduction.
    assert twins.backend.calls == [
        ("reserve", [block_bytes] * 5),
        *[("allocate", block_bytes)] * 5,
        *[("step", None)] * 2,
    ]


@pytest.mark.parametrize("backend", ["shm", "late"])
@on_ranks(2)
def test_more_gathers_by_hand_than_were_planned(backend):
    twins = attached(backend).train(1)
    for handle in [block.unshard(async_op=True) for block in twins.model.blocks]:
        handle.wait()
    twins.train(1)


@pytest.mark.parametrize("sync_each", [True, False])
@on_ranks(2)
def test_accumulation(sync_each):
    twins = attached("late")
    for last in (False, False, True):
        twins.model.set_requires_gradient_sync(sync_each or last)
        twins.backward()
    twins.step()


@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.float16])
@on_ranks(2)
def test_mixed_precision(reduce_dtype):
    attached("shm", mp_policy=fsdp.MixedPrecisionPolicy(BF16.param_dtype, reduce_dtype)).train(2)


@pytest.mark.parametrize("force_sum", [False, True])
@on_ranks(2)
def test_custom_divide_factor(force_sum):
    twins = attached("shm")
    twins.divisor = 5
    for module in (*twins.model.blocks, twins.model):
        module.set_gradient_divide_factor(5)
        module.set_force_sum_reduction_for_comms(force_sum)
    twins.train(2)


def partly_frozen():
    model = Net()
    model.blocks[1].requires_grad_(False)
    model.blocks[2].norm.requires_grad_(False)
    return model


class Recomputed(Net):
    def forward(self, x):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=index % 2 == 0)
        return self.head(x)


@pytest.mark.parametrize("build", [partly_frozen, Recomputed])
@on_ranks(2)
def test_frozen_and_recomputed_modules(build):
    attached("late", build).train(2)


@on_ranks(4)
def test_hsdp_with_accumulation():
    twins = attached("shm", mesh=mesh_2d())
    for last in (False, True):
        twins.model.set_requires_all_reduce(last)
        twins.backward()
    twins.step()
    assert twins.backend.world_size == 2


@on_ranks(4)
def test_resharding_to_fewer_ranks_after_forward():
    attached("shm", lambda: Net(blocks=2), reshard_after_forward=2).train(2)


@on_ranks(2)
def test_attaching_again_changes_the_backend():
    twins = attached("shm").train(1)
    backend = attach(twins.model, Recording)
    backend.calls.clear()
    twins.train(1)
    assert backend.calls[-1] == ("step", None)


class ComparesLate(TorchBackend):
    compare_before_issue = False  # As on a GPU.


@pytest.mark.parametrize("backend", ["shm", ComparesLate])
@on_ranks(2)
def test_ranks_that_swap_equal_modules_are_named(backend):
    model = shard_with_torch(seeded())
    attach(model, backend)
    with pytest.raises(CommunicationError, match=r"rank 1: gather of 'blocks\.1'"):
        model(batch(), order=[1, 0] if dist.get_rank() else [0, 1]).sum().backward()


@pytest.mark.skipif(
    not hasattr(fsdp.FSDPModule, "set_separate_reduce_scatter_group"), reason="needs a newer torch"
)
@on_ranks(2)
def test_a_separate_reduce_scatter_group_is_not_ignored():
    twins = attached("shm")
    twins.model.set_separate_reduce_scatter_group(True)
    with pytest.raises(RuntimeError, match="Remove the call to set_separate_reduce_scatter_group"):
        twins.backward()


@on_ranks(2)
def test_a_name_that_fsdp2_has_dropped_is_refused():
    model = shard_with_torch(Net(1))
    state = model._get_fsdp_state()
    group = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    del group[0]._reduce_scatter_comm  # setting it again would silently do nothing
    with pytest.raises(RuntimeError, match=r"needs FSDPParamGroup\._reduce_scatter_comm.*Upgrade"):
        attach(model)


@on_ranks(2)
def test_memory_is_planned_for_the_dtypes_that_fsdp2_uses():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(4096))
            self.weight = torch.nn.Parameter(torch.ones(64, 64))

        def forward(self, x):
            return x * self.gain.mean() * self.weight.mean()

    options = {}
    if hasattr(fsdp.MixedPrecisionPolicy, "param_dtype_override_fn"):
        options["param_dtype_override_fn"] = lambda each: each.dtype if each.ndim == 1 else None
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, **options)
    model = fsdp.fully_shard(Scale(), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    backend = attach(model, Recording)
    backend.calls.clear()
    model(batch()).sum().backward()
    gather = 4096 * (6 if options else 4)
    reduce = 4096 * (8 if torch.__version__ >= (2, 15) else 4)
    assert [sizes for call, sizes in backend.calls if call == "reserve"] == [[gather, reduce]]


@on_ranks(2)
def test_what_attach_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="Net is not sharded"):
        attach(Net())
    with pytest.raises(ValueError, match=r"sharded by mfsdp_fsdp2\.fully_shard"):
        attach(shard_blocks(Net()))
    with pytest.raises(TypeError, match="not list"):
        attach([Net()])

    model = shard_with_torch(Net())
    with pytest.raises(ValueError, match="unknown backend"):
        attach(model, "smh")
    model.blocks[2].set_custom_all_gather(ProcessGroupAllocAllGather(dist.group.WORLD))
    with pytest.raises(ValueError, match=r"ProcessGroupAllocAllGather that 'blocks\.2'"):
        attach(model)
