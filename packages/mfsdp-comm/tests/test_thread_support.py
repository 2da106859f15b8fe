import gc
import threading
import time
import weakref

import pytest
import torch
from mfsdp_comm.testing import RankPool
from mfsdp_comm.thread_support import innermost_frames


def nap():
    time.sleep(0.001)


def look_while_making_garbage(until):
    while time.monotonic() < until:
        cycle = [torch.ones(1000)]
        cycle.append(cycle)
        del cycle
        assert threading.get_ident() in innermost_frames()
        nap()


def look_from_many_threads():
    gc.freeze()
    gc.set_threshold(50)
    arguments = [time.monotonic() + 2]
    threads = [threading.Thread(target=look_while_making_garbage, args=arguments) for _ in range(9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return gc.isenabled()


def test_looking_at_stacks_while_tensors_are_collected_does_not_freeze():
    with RankPool(1) as pool:
        assert pool.run(look_from_many_threads) == [True]


@pytest.mark.parametrize("enabled", [False, True])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        innermost_frames()
        assert gc.isenabled() is enabled
    finally:
        gc.enable()


def test_looking_at_the_stacks_keeps_no_variable_alive():
    def look():
        held = set()
        assert len(innermost_frames()) > 0
        return weakref.ref(held)

    gc.disable()
    try:
        assert look()() is None
    finally:
        gc.enable()
