"""The planner on random pairs of layouts, against a model that follows every element."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_reshard import LayoutError
from mfsdp_reshard._planner.boxes import volume, whole
from mfsdp_reshard._planner.job import join
from mfsdp_reshard._planner.manifest import Manifest, Request, TensorMetadata, decode
from mfsdp_reshard._planner.pace import cpu_pace, device_pace
from mfsdp_reshard._planner.schedule import duties_of, schedule_for
from mfsdp_reshard._planner.traffic import least_across_nodes, traffic
from mfsdp_reshard._tool.layouts import Layout

ITEM = 4


def at(box):
    return tuple(slice(*bounds) for bounds in box)


@st.composite
def tilings(draw, box, depth=3):
    dims = [dim for dim, (start, stop) in enumerate(box) if stop - start > 1]
    if not (dims and depth and draw(st.integers(0, 3))):
        return [box] if volume(box) else []
    dim = draw(st.sampled_from(dims))
    start, stop = box[dim]
    middle = draw(st.integers(start + 1, stop - 1))
    halves = [(*box[:dim], half, *box[dim + 1 :]) for half in ((start, middle), (middle, stop))]
    return [tile for half in halves for tile in draw(tilings(half, depth - 1))]


@st.composite
def sides(draw, shape, size, complete):
    """Each rank's boxes. Ranks follow one of two tilings, so their boxes overlap irregularly."""
    boxes = [[] for _ in range(size)]
    ranks = draw(st.permutations(range(size)))
    split = draw(st.integers(1, size))
    for team, least in ((ranks[:split], int(complete)), (ranks[split:], 0)):
        for tile in draw(tilings(whole(shape))) if team else []:
            crowd = st.one_of(st.sets(st.sampled_from(team), min_size=least), st.just(team))
            for rank in draw(crowd):
                boxes[rank].append(tile)
    return [TensorMetadata(shape, "float32", tuple(each)) for each in boxes]


@st.composite
def jobs(draw, complete=True):
    size = draw(st.integers(1, 12))
    tensors = {}
    for kind in range(draw(st.integers(1, 3))):
        shape = tuple(draw(st.lists(st.sampled_from([0, 1, 2, 5, 12, 17, 17]), max_size=3)))
        pair = draw(sides(shape, size, complete)), draw(sides(shape, size, False))
        tensors |= {f"{copy}.{kind}": pair for copy in range(draw(st.integers(1, 4)))}
    names = sorted(tensors)
    nodes = st.integers(0, draw(st.integers(0, size)))
    cap = draw(st.sampled_from([8192, 20_000, 2**26]))
    return [
        Request(
            *(Manifest.of(names, [tensors[name][side][rank] for name in names]) for side in (0, 1)),
            str(draw(nodes)),
            cap,
        )
        for rank in range(size)
    ]


def masks(manifest):
    result = {}
    for name, index in zip(manifest.names, manifest.index, strict=True):
        result[name] = np.zeros(manifest.metas[index].shape, bool)
        for box in manifest.metas[index].boxes:
            result[name][at(box)] = True
    return result


def elements(origin, box):
    return [(name, at(box[1:])) for name in origin.names[slice(*box[0])]]


def paired_messages(schedules):
    """Play the rounds with a window of one, the likeliest to deadlock, and yield what meets."""
    queues = [collections.deque(map(list, schedule.rounds)) for schedule in schedules]
    while any(queues):
        met = False
        for rank, queue in enumerate(queues):
            if queue and (sent := queue[0][1]) and queues[sent.peer]:
                theirs = queues[sent.peer][0]
                if theirs[2] and theirs[2].peer == rank:
                    assert queue[0][0] == theirs[0]
                    yield theirs[0], rank, sent, theirs[2]
                    queue[0][1] = theirs[2] = None
                    met = True
        for queue in queues:
            if queue and not any(queue[0][1:]):
                queue.popleft()
        assert met, "deadlock"


def paired_waves(schedules):
    """Play whole waves, as NCCL needs: a message is in the current wave of both its ends."""
    queues = [collections.deque(schedule.waves) for schedule in schedules]
    for schedule in schedules:
        for side, width in ((1, schedule.send_slot_bytes), (2, schedule.receive_slot_bytes)):
            for pair in zip(schedule.waves, [*schedule.waves[1:], []], strict=False):
                used = np.zeros((schedule.slots, width), int)
                for message in filter(None, (each[side] for wave in pair for each in wave)):
                    assert message.start + message.nbytes <= width
                    used[message.slot, message.start : message.start + message.nbytes] += 1
                assert (used <= 1).all()
    while any(queues):
        sent, received = {}, {}
        for rank, queue in enumerate(queues):
            for phase, send, receive in queue[0] if queue else []:
                if send:
                    sent[rank, send.peer] = phase, send
                if receive:
                    received[receive.peer, rank] = phase, receive
        ready = {rank for rank, queue in enumerate(queues) if queue}
        ready -= {pair[0] for pair in sent.keys() - received.keys()}
        ready -= {pair[1] for pair in received.keys() - sent.keys()}
        matched = sent.keys() & received.keys()
        while stuck := [pair for pair in matched if len(ready & {*pair}) == 1]:
            ready -= {*stuck[0]}
        assert ready, "deadlock"
        for pair, (phase, message) in sent.items():
            if pair[0] in ready:
                assert phase == received[pair][0]
                yield phase, pair[0], message, received[pair][1]
        for rank in ready:
            queues[rank].popleft()


def plan(requests, on_devices=False):
    job = join(decode([request.encode() for request in requests]), range(len(requests)))
    duties = [duties_of(job, rank) for rank in range(len(requests))]
    pace = cpu_pace(job.staging_bytes)
    if on_devices:
        pace = device_pace(job.staging_bytes, [each.demand() for each in duties])
    return job, [schedule_for(each, pace) for each in duties]


@pytest.mark.parametrize("on_devices", [False, True])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(jobs())
def test_every_element_arrives_once_by_the_cheapest_way(on_devices, requests):
    job, schedules = plan(requests, on_devices)
    held = [masks(request.source) for request in requests]
    wanted = [masks(request.destination) for request in requests]
    writes = [{name: np.zeros(mask.shape, int) for name, mask in each.items()} for each in wanted]
    arrival = [{name: np.full(mask.shape, 99) for name, mask in each.items()} for each in wanted]
    moved = np.zeros((len(requests), len(requests)), int)

    for rank, schedule in enumerate(schedules):
        assert schedule.totals.staging <= requests[0].staging_bytes
        for keep in schedule.keeps:
            for name, index in elements(keep.source, keep.box):
                assert held[rank][name][index].all()
                writes[rank][name][index] += 1
                moved[rank, rank] += ITEM * held[rank][name][index].size
    for phase, sender, sent, received in (paired_waves if on_devices else paired_messages)(
        schedules
    ):
        assert sent.nbytes == received.nbytes <= schedules[sender].send_slot_bytes
        for ours, theirs in zip(sent.segments, received.segments, strict=True):
            assert (ours.origin.names, *ours[1:]) == (theirs.origin.names, *theirs[1:])
            assert not theirs.origin.in_source
            for name, index in elements(ours.origin, ours.box):
                if ours.origin.in_source:
                    assert held[sender][name][index].all()
                else:
                    assert (arrival[sender][name][index] < phase).all()
                assert not held[sent.peer][name][index].any()
                writes[sent.peer][name][index] += 1
                arrival[sent.peer][name][index] = phase
                moved[sender, sent.peer] += ITEM * held[sender][name][index].size

    for got, want in zip(writes, wanted, strict=True):
        assert all(np.array_equal(got[name], want[name]) for name in want)
    nodes = np.array([request.node for request in requests])
    least = 0
    for node in set(nodes):
        for name in held[0]:
            has, wants = (
                np.any([side[rank][name] for rank in np.flatnonzero(nodes == node)], axis=0)
                for side in (held, wanted)
            )
            least += ITEM * int((wants & ~has).sum())
    assert moved[nodes[:, None] != nodes].sum() == least == least_across_nodes(job)
    assert sum(each.totals.received_across_nodes for each in schedules) == least
    assert np.array_equal(traffic(job), moved)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(jobs(complete=False))
def test_a_job_is_refused_exactly_when_a_wanted_element_has_no_holder(requests):
    held, wanted = ([masks(request[side]) for request in requests] for side in (0, 1))
    uncovered = [
        name
        for name in held[0]
        if (np.any([w[name] for w in wanted], 0) & ~np.any([h[name] for h in held], 0)).any()
    ]
    if uncovered:
        with pytest.raises(LayoutError, match=f"does not cover '{uncovered[0]}'"):
            plan(requests)
    else:
        assert len(plan(requests)[1]) == len(requests)


def requests_for(old, new, ranks_per_node, shapes, cap=2**26):
    old, new = Layout.parse(old), Layout.parse(new)
    size = max(old.stop, new.stop)
    both = zip(*(each.manifests(shapes, "float32", size) for each in (old, new)), strict=True)
    return [Request(*two, str(rank // ranks_per_node), cap) for rank, two in enumerate(both)]


def sent_by_rank(*arguments):
    return [schedule.totals.sent for schedule in plan(requests_for(*arguments))[1]]


@pytest.mark.parametrize(
    ("old", "new", "side", "cap", "waves", "peers"),
    [
        ("shard0:2", "shard1:2", 4096, 2**26, 8, 1),
        ("shard0:8", "shard0:8@8", 4096, 2**26, 4, 1),
        ("shard0:8", "shard1:8", 4096, 2**26, 4, 4),
        ("shard0:8", "shard1:8", 4096, 2**28, 1, 7),
        ("shard0:32", "shard1:32", 1024, 2**26, 1, 31),
    ],
)
def test_waves_between_devices_are_few_and_wide(old, new, side, cap, waves, peers):
    requests = requests_for(old, new, 8, {str(n): (side, side) for n in range(8)}, cap)

    for schedule in plan(requests, on_devices=True)[1]:
        assert (len(schedule.waves), max(map(len, schedule.waves))) == (waves, peers)
        assert schedule.totals.staging <= cap


@pytest.mark.parametrize("tensors", [1, 24])
@pytest.mark.parametrize(
    ("old", "new", "senders"),
    [
        ("replicate:4", "replicate:1@4", 4),
        ("replicate:3", "shard0:2@3", 3),
        ("replicate:2,shard0:4", "shard0:4@8", 8),
        ("replicate:16", "shard1:16@16", 16),
        ("shard0:16", "replicate:16", 16),
    ],
)
def test_holders_share_the_sending(old, new, senders, tensors):
    sent = sent_by_rank(old, new, 4, {str(n): (768, 256) for n in range(tensors)})[:senders]

    assert 0 < max(sent) <= 1.1 * min(sent)


@pytest.mark.parametrize("ranks_per_node", [1, 8, 64])
def test_a_lone_holder_is_no_funnel(ranks_per_node):
    sent = sent_by_rank("replicate:1", "replicate:64", ranks_per_node, {"w": (1024, 64)})

    size = 1024 * 64 * ITEM
    assert sum(sent) == 63 * size
    assert max(sent) <= 4 * size
