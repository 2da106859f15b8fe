"""The simulated GPU fails where CUDA could, and only there."""

import inspect
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from device_harness import DevicePool, device_mesh, on_devices
from fsdp_harness import BF16, Twins, stock_blocks

simulated_gpu = pytest.importorskip("simulated_gpu")
pytestmark = pytest.mark.simulated
sim = torch.sim


@pytest.fixture(autouse=True)
def idle_device():
    sim.synchronize()
    yield
    simulated_gpu.take_faults()


def fails(message):
    return pytest.raises(RuntimeError, match=f"simulated GPU: .*{message}")


def ones(count=4):
    return torch.ones(count, device="sim")


def side_stream():
    side = sim.Stream()
    side.wait_stream(sim.current_stream())
    return side


def test_its_module_has_only_cudas_names_and_arguments():
    for name, ours in vars(sim).items():
        if (
            inspect.isfunction(ours)
            and ours.__module__ == sim.__name__
            and hasattr(torch.cuda, name)
        ):
            theirs = inspect.signature(getattr(torch.cuda, name)).parameters
            assert list(inspect.signature(ours).parameters) == list(theirs), name
    public = {name for name, each in vars(sim).items() if callable(each) and name[0] != "_"}
    assert public - set(dir(torch.cuda)) == {"kernel", "register", "get_amp_supported_dtype"}


def test_kernels_give_the_cpus_values():
    def run(device):
        torch.manual_seed(0)
        x = torch.randn(2, 4, 5, 8).to(device).requires_grad_()
        mask = torch.ones(5, 5, dtype=torch.bool, device=device).tril()
        y = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        y = F.scaled_dot_product_attention(y, x, x, mask)
        y[y > 0].abs().sum().backward()
        return y.cpu(), x.grad.cpu(), (5 >> (torch.arange(4, device=device).int() & 2)).cpu()

    torch.testing.assert_close(run("sim"), run("cpu"))


def test_a_conjugate_view_is_read_as_one():
    z = torch.tensor([1 + 2j], device="sim")
    assert (z * z.conj()).tolist() == [5]


def test_a_kernel_takes_no_cpu_tensor_that_cuda_would_refuse():
    x = ones()
    assert (x * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]
    with pytest.raises(RuntimeError, match="same device"):
        x.index_select(0, torch.tensor([1]))
    with pytest.raises(RuntimeError, match="device"):
        torch.mul(x[0], 2, out=torch.tensor(0.0))


def test_new_memory_holds_nans():
    assert torch.empty(3, device="sim").isnan().all()


@pytest.mark.parametrize("first", ["read", "write"])
@pytest.mark.parametrize("second", ["read", "write"])
@pytest.mark.parametrize("order", [None, "stream", "event", "host", "stale event", "query"])
def test_accesses_race_unless_both_read_or_a_wait_orders_them(first, second, order):
    x, access = ones(), {"read": torch.sum, "write": torch.zero_}
    side, stale = side_stream(), sim.current_stream().record_event()
    kept = access[first](x)
    event = sim.current_stream().record_event()
    {
        None: lambda: None,
        "stream": lambda: side.wait_stream(sim.current_stream()),
        "event": lambda: side.wait_event(event),
        "host": event.synchronize,
        "stale event": lambda: side.wait_event(stale),
        "query": event.query,
    }[order]()

    with sim.stream(side):
        if order in ("stream", "event", "host") or first == second == "read":
            assert access[second](x).sum().item() == (4 if first == second == "read" else 0)
        else:
            with fails("races with"):
                access[second](x)
    del kept


def test_separate_parts_of_a_tensor_do_not_race():
    x, side = ones(), side_stream()
    x[:2].zero_()
    with sim.stream(side):
        x[2:].add_(1)
    sim.synchronize()
    assert x.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("protection", [None, "record_stream", "wait"])
def test_memory_freed_while_another_stream_uses_it_races_with_its_next_owner(protection):
    x, side = ones(), side_stream()
    with sim.stream(side):
        x.add_(1)
    if protection == "record_stream":
        x.record_stream(side)
    del x
    if protection == "wait":
        sim.current_stream().wait_stream(side)

    if protection:
        assert ones().sum().item() == 4
    else:
        with fails("was freed and may have been reused"):
            ones()


def test_new_memory_may_still_be_in_use_on_the_stream_that_allocated_it():
    side = side_stream()
    ones()
    fresh = torch.empty(4, device="sim")
    with sim.stream(side), fails("was freed and may have been reused"):
        fresh.zero_()


def test_a_freed_storage_cannot_be_read():
    x = ones()
    x.untyped_storage().resize_(0)
    with fails("freed memory"):
        x.sum()


def test_a_copy_to_pinned_memory_lands_only_when_the_host_waits():
    host = ones().to("cpu", non_blocking=True)
    assert host.isnan().all()
    sim.current_stream().synchronize()
    assert host.tolist() == [1] * 4


def test_the_host_may_not_write_pinned_memory_that_is_being_copied():
    host = torch.ones(4).pin_memory()
    host.to("sim", non_blocking=True)
    host.zero_()
    with fails("host's write to pinned memory"):
        sim.synchronize()


@pytest.mark.parametrize(
    "work, waits",
    [
        (lambda x: x + 1, 0),
        (lambda x: torch.ones(4).to("sim", non_blocking=True), 0),
        (lambda x: torch.tensor([1.0], device="sim"), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: torch.equal(x, x), 1),
    ],
)
def test_host_waits_are_counted_and_can_be_refused(work, waits):
    x = ones()
    assert simulated_gpu.measure(lambda: work(x))["host_waits"] == waits
    sim.set_sync_debug_mode("error")
    try:
        work(x)
        refused = 0
    except RuntimeError:
        refused = 1
    finally:
        sim.set_sync_debug_mode("default")
    assert refused == waits


def test_a_graph_runs_only_at_its_replays_and_on_the_same_addresses():
    x, graph = ones(), sim.CUDAGraph()
    with sim.graph(graph):
        side = side_stream()
        with sim.stream(side):
            x.add_(1)
        sim.current_stream().wait_stream(side)
        y = x * 10
    assert x.tolist() == [1] * 4

    graph.replay()
    graph.replay()
    assert y.tolist() == [30] * 4

    x.untyped_storage().resize_(0).resize_(16)
    with fails("freed after its capture"):
        graph.replay()


def leave_a_stream_behind(x, event):
    with sim.stream(side_stream()):
        x.add_(1)


@pytest.mark.parametrize(
    "work, message",
    [
        (lambda x, event: x.sum().item(), "during a capture"),
        (lambda x, event: event.query(), "during a capture"),
        (lambda x, event: sim.current_stream().wait_event(event), "from before the capture"),
        (lambda x, event: x.copy_(torch.ones(4), non_blocking=True), "pageable"),
        (leave_a_stream_behind, "not waited for"),
    ],
)
def test_a_capture_keeps_cudas_rules(work, message):
    x, event = ones(), sim.current_stream().record_event()
    with fails(message), sim.graph(sim.CUDAGraph()):
        work(x, event)
    assert ones().sum().item() == 4


def test_a_captured_event_is_useless_afterwards():
    with sim.graph(sim.CUDAGraph()):
        event = sim.current_stream().record_event()
    with fails("capture that has ended"):
        side_stream().wait_event(event)


@on_devices(2, 4)
def test_collectives_give_the_right_values():
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = torch.arange(size, dtype=torch.float32)
    ours = (ranks + rank).to("sim")
    total, part, whole = ours.clone(), ones(1), ones(size)

    dist.all_reduce(total, dist.ReduceOp.AVG)
    assert total.tolist() == (ranks + ranks.mean()).tolist()
    dist.reduce_scatter_tensor(part, ours, dist._make_nccl_premul_sum(2.0))
    assert part.item() == 2 * (ranks + rank).sum()
    dist.all_to_all_single(whole, ours * rank)
    assert whole.tolist() == ((ranks + rank) * ranks).tolist()
    uneven = [ones(count) for count in range(size)]
    dist.all_gather(uneven, ones(rank) * rank)
    assert [each.tolist() for each in uneven] == [[count] * count for count in range(size)]
    dist.broadcast(ours, 1)
    assert ours.tolist() == (ranks + 1).tolist()
    gathered = [None] * size
    dist.all_gather_object(gathered, rank, group=dist.new_group(backend="simcl"))
    assert gathered == list(range(size))
    dist.barrier()


@pytest.mark.parametrize("kind", ["collective", "point-to-point"])
@on_devices(2, 4)
def test_an_operation_owns_its_tensors_until_the_wait(kind):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = ones(size) * rank, ones(size)
    if kind == "collective":
        work = dist.all_to_all_single(received, sent, async_op=True)
    else:
        send = dist.P2POp(dist.isend, sent, (rank + 1) % size)
        (work,) = dist.batch_isend_irecv(
            [send, dist.P2POp(dist.irecv, received, (rank - 1) % size)]
        )

    for too_soon in (sent.zero_, received.sum):
        with fails("races with"):
            too_soon()
    assert len(simulated_gpu.take_faults()) == 2
    assert simulated_gpu.measure(work.wait)["host_waits"] == 0
    assert received[(rank - 1) % size].item() == (rank - 1) % size


@on_devices(4, bound=True)
def test_a_mesh_splits_a_world_that_is_bound_to_its_devices():
    ours = ones(1) * dist.get_rank()
    dist.all_reduce(ours, group=device_mesh(2, 2).get_group("replicate"))
    assert ours.item() == 2 + 2 * (dist.get_rank() % 2)


def reduce_without_the_peer():
    if dist.get_rank():
        return time.sleep(1)
    simulated_gpu.collectives.Communicator.patience = timedelta(seconds=0.2)
    dist.all_reduce(ones())
    event = sim.current_stream().record_event()
    assert not any(event.query() for _ in range(3))
    with fails("wait forever"):
        event.synchronize()
    dist.group.WORLD._get_backend(torch.device("sim")).abort()
    event.synchronize()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(ones())


def test_a_missing_peer_hangs_the_device_until_the_group_is_aborted():
    assert DevicePool(2, bound=True).run_each(reduce_without_the_peer) == [None, None]


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}], ids=["fp32", "bf16"])
@on_devices(2)
def test_it_finds_no_fault_in_stock_fsdp2(options):
    Twins(shard=stock_blocks, device="sim", **options).train(2)
