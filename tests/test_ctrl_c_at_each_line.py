"""After Ctrl-C at any line of the engine, the main weights are saved, and training goes on."""

import pytest
import torch
from fsdp_harness import (
    BF16,
    Net,
    Twins,
    batch,
    mesh_2d,
    on_ranks,
    square_loss,
)
from interrupting import ENGINE, Tracer, moments, naming, sweep
from mfsdp_comm.testing import EarlyBackend, ranks
from mfsdp_fsdp2 import full_parameters
from torch.utils.checkpoint import checkpoint


def small():
    return Net(2)


def a_step(twins):
    """With an optimizer that changes nothing, since a partial update has no oracle."""
    idle = torch.optim.SGD(twins.model.parameters(), lr=0)

    def action(_):
        square_loss(twins.model, batch(), 0).backward()
        idle.step()

    return action


def checkpointed(model, x):
    x = model.first(x)
    for block, reentrant in zip(model.blocks, (True, False), strict=True):
        x = checkpoint(block, x, use_reentrant=reentrant)
    return model.head(x)


class Checkpointed(Net):
    forward = checkpointed


def sweep_steps(seen, build=small, **options):
    twins = Twins(build, **options)
    return sweep(twins, a_step(twins), seen)


def sweep_deferred_reductions(seen, **options):
    twins = Twins(small, strategy="zero1", **options)
    model = twins.model
    model.set_manual_backward_finalization(True)

    def action(_):
        model.set_requires_gradient_sync(False)
        for _ in range(2):
            square_loss(model, batch(), 0).backward()
        model.head.weight.grad.to_local()
        square_loss(model, batch(), 0).backward()
        model.set_requires_gradient_sync(True)
        model.finalize_backward()

    return sweep(twins, action, seen)


def sweep_other_calls(seen):
    twins = Twins(small)
    model = twins.model

    def action(_):
        model.unshard()
        model.state_dict()
        model.reshard()
        with full_parameters(model.blocks[0]):
            pass
        model.set_separate_reduce_scatter_group(False)  # which sets the model up again
        with torch.no_grad():
            model(batch())
        model.reset_iter_state()

    return sweep(twins, action, seen)


@pytest.mark.timeout(900)
def test_every_line_on_two_ranks():
    [files, _] = ranks(2).run(sweep_everything, timeout=800)
    wanted = "forward backward runtime unit slots streams gradient reducer root model_index"
    assert {f"{name}.py" for name in wanted.split()} <= files


@on_ranks(1)
def test_a_lone_rank_goes_on_after_any_line_of_its_backend_too():
    seen = set()
    moments(a_step(Twins(small, backend=EarlyBackend).train(2)), seen)
    seen = {line for line in seen if line[0].startswith(ENGINE)}
    assert {"_backend.py", "queue.py", "control.py"} <= sweep_steps(seen, backend="shm")
    assert {"_torch_backend.py", "channel.py"} <= sweep_steps(seen, backend="torch")


def sweep_everything():
    """Each sweep leaves out the lines that an earlier one has covered."""
    seen = set()
    files = sweep_steps(seen, mp_policy=BF16)
    files |= sweep_steps(seen, lambda: Checkpointed(2), backend="torch")
    files |= sweep_steps(seen, strategy="zero2")
    return files | sweep_deferred_reductions(seen) | sweep_other_calls(seen)


def test_the_lines_of_hsdp():
    ranks(4).run(sweep_hsdp, timeout=280)


def sweep_hsdp():
    def lines_of(**options):
        twins = Twins(small, **options).train(2)
        moments(a_step(twins), seen := set())
        return seen

    twins = Twins(lambda: Net(1), mesh=mesh_2d(), spread_optimizer=True).train(1)

    def action(_):
        for all_reduce in (False, True):
            twins.model.set_requires_all_reduce(all_reduce)
            square_loss(twins.model, batch(), 0).backward()

    assert {"reducer.py", "unsharded_weight.py"} <= sweep(twins, action, lines_of())


@on_ranks(1)
def test_an_interrupted_reduction_is_never_read():
    twins = Twins(small, strategy="zero1").train(1)

    def read(_):
        twins.model.head.weight.grad.to_local()

    twins.backward()
    refusals = 0
    for moment in moments(read, set()):
        with naming(moment):
            twins.zero_grad()
            twins.backward()
            Tracer(moment).run(read)
            try:
                twins.assert_gradients()
            except RuntimeError as error:
                assert "reduction of this gradient was interrupted" in str(error)
                refusals += 1
    assert refusals
