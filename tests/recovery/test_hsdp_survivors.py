"""Under HSDP, ranks that outlive a killed one train on as an unsharded run does."""

import itertools
import os
import signal

import manual
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, Net, assert_same, assert_same_rows, seeded, shard_blocks
from mfsdp_comm._control.channel import Channel
from mfsdp_comm.testing import RankDied, RankPool
from mfsdp_reshard import LayoutError, reshard
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

STEPS, BATCH = 5, 12


def batch(step):
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def build(**options):
    shape = (dist.get_world_size() // 2, 2)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    model = shard_blocks(seeded(lambda: Net(2)), mesh=mesh, **options)
    return model, adam(model)


def loss_of(model, step, group=None):
    return (
        model(batch(step).chunk(dist.get_world_size(group))[dist.get_rank(group)]).square().mean()
    )


def assert_as_unsharded(model, optimizer, steps, clip=True):
    plain = seeded(lambda: Net(2))
    plain_optimizer = adam(plain)
    for step in range(steps):
        plain(batch(step)).square().mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    for (name, expected), actual in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert_same(actual, expected, name)
        for key, value in plain_optimizer.state[expected].items():
            assert_same_rows(optimizer.state[actual][key], value, f"{key} of {name}")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_releasing_the_barrier():
    """Rank 0 tells ranks 1 and 2 that all have arrived, but no others."""
    reduce, send = Channel.reduce, Channel._send

    def send_to_some(self, link, *message):
        if link.peer == 3:
            self._flush(b"")
            die()
        send(self, link, *message)

    def reduce_and_die(self, value, merge, key, header):
        if b"end of step" in header:
            Channel._send = send_to_some
        return reduce(self, value, merge, key, header)

    Channel.reduce = reduce_and_die


def arrange_death(moment, model, optimizer):
    {
        "between steps": die,
        "forward": lambda: model.blocks[1].register_forward_pre_hook(die),
        "backward": lambda: model.blocks[0].up.register_full_backward_pre_hook(die),
        "clipping": lambda: setattr(torch.nn.utils, "clip_grad_norm_", die),
        "barrier": die_while_releasing_the_barrier,
        "optimizer": lambda: optimizer.register_step_pre_hook(die),
    }[moment]()


def follow_the_manual(deaths, options):
    """`deaths` has the rank and the moment, by step. Returns the steps that this rank began."""
    model, optimizer = build(**options)
    replicas = torch.arange(dist.get_world_size()).view(-1, 2).tolist()
    victims, begun = (victim for victim, _ in deaths.values()), []

    def compute_loss(step, group):
        begun.append(step)
        if step in deaths and deaths[step][0] == dist.get_rank():
            arrange_death(deaths[step][1], model, optimizer)
        return loss_of(model, step, group)

    def whole_replicas():
        victim = next(victims)
        replicas.remove(next(replica for replica in replicas if victim in replica))
        return replicas

    names = {"model": model, "optimizer": optimizer, "device": torch.device("cpu"), "STEPS": STEPS}
    names |= {"compute_loss": compute_loss, "whole_replicas": whole_replicas}
    manual.find("docs/restarts.md", "whole_replicas").run(names)
    if dist.get_rank() not in itertools.chain(*replicas):
        return None
    assert_as_unsharded(model, optimizer, STEPS)
    return begun


def survivors_of(size, deaths, **options):
    outcomes = RankPool(size, timeout=120).run_each(follow_the_manual, deaths, options)
    victims = {victim for victim, _ in deaths.values()}
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, BaseException):
            raise outcome
        assert (outcome == RankDied(-signal.SIGKILL)) == (rank in victims)
    return {rank: begun for rank, begun in enumerate(outcomes) if isinstance(begun, list)}


@pytest.mark.parametrize(
    "victim, moment, options",
    [
        (0, "between steps", {}),
        (3, "forward", {"backend": "torch"}),
        (0, "backward", {"backend": "torch"}),
        (2, "backward", {}),
        (1, "backward", {"strategy": "zero2"}),
        (3, "backward", {"strategy": "zero1"}),
        (0, "clipping", {"strategy": "zero1"}),
        (1, "clipping", {}),
        (2, "optimizer", {}),
    ],
    ids=str,
)
def test_one_replica_goes_on_alone(victim, moment, options):
    survivors = survivors_of(4, {2: (victim, moment)}, **options)

    assert list(survivors) == ([2, 3] if victim < 2 else [0, 1])


def test_survivors_catch_up_with_one_that_took_the_step_and_then_lose_another_replica():
    survivors = survivors_of(6, {1: (0, "barrier"), 3: (5, "backward")})

    assert survivors == {2: [0, 1, 2, 2, 3, 3, 4], 3: [0, 1, 2, 3, 3, 4]}


def regroup_without_rank_0(ranks, ahead=(), **options):
    """After two steps rank 0 dies, and those `ahead` take a third. `ranks` go on as plain FSDP."""
    model, optimizer = build(**options)
    for step in range(3):
        loss_of(model, step).backward()
        if step < 2 or dist.get_rank() in ahead:
            optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    if dist.get_rank() not in ranks:
        return die() if dist.get_rank() == 0 else None
    group = dist.new_group(ranks, use_local_synchronization=True)
    reshard(model, optimizer, DeviceMesh.from_group(group, "cpu"), group=group)
    loss_of(model, 2, group).backward()
    optimizer.step()
    assert_as_unsharded(model, optimizer, 3, clip=False)
    return "trained"


def test_the_rest_of_a_broken_replica_may_stay():
    outcomes = RankPool(4, timeout=120).run_each(regroup_without_rank_0, [1, 2, 3])

    assert outcomes[1:] == ["trained"] * 3


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"ahead": [2]}, "rank 2: 3 steps"),
        ({"spread_optimizer": True}, "does not cover"),
    ],
    ids=["at different steps", "with no replica of the state"],
)
def test_survivors_that_have_no_whole_step_are_refused(options, cause):
    outcomes = RankPool(4, timeout=120).run_each(regroup_without_rank_0, [2, 3], **options)

    for outcome in outcomes[2:]:
        assert isinstance(outcome, LayoutError), outcome
        assert cause in str(outcome)
