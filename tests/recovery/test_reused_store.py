"""torchrun's agents may keep one store through all restarts, with the keys of every attempt."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from mfsdp_comm import CommunicationError
from mfsdp_comm.bench_support import LOOPBACK
from mfsdp_comm.control import fresh_store


def attempt(store, size, delays, seconds):
    """The ranks in `delays` meet, and count themselves. Returns each one's number, or its error."""

    def run(rank):
        time.sleep(delays[rank])
        try:
            return fresh_store(store, rank, range(10, 10 + size), seconds).add("count", 1)
        except CommunicationError as error:
            return str(error)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, delays))


@pytest.mark.parametrize("seed", range(8))
def test_ranks_meet_on_new_keys_whatever_earlier_attempts_left(seed):
    store, chance = dist.HashStore(), random.Random(seed)
    for _ in range(8):
        size = chance.randint(1, 5)
        present = [rank for rank in range(size) if chance.random() < 0.7]
        delays = {rank: chance.choice([0, 0.01]) for rank in present}
        if len(present) == size:
            assert sorted(attempt(store, size, delays, 60)) == list(range(1, size + 1))
        else:
            assert all("Timed out" in each for each in attempt(store, size, delays, 0.01))


@pytest.mark.parametrize("earlier", [[], [0, 1], [0, 1, 2]])
@pytest.mark.parametrize("absent", [0, 2])
def test_an_absent_rank_is_named_although_an_earlier_attempt_had_it(earlier, absent):
    store = dist.HashStore()
    attempt(store, 3, dict.fromkeys(earlier, 0), 60 if len(earlier) == 3 else 0.01)

    errors = attempt(store, 3, dict.fromkeys({0, 1, 2} - {absent}, 0), 1)

    assert errors == [f"Timed out after 1 s waiting for rank {10 + absent}."] * 2


RESTARTED = """
import os, signal, time
from datetime import timedelta
import torch, torch.distributed as dist
from mfsdp_fsdp2 import fully_shard

def ours():
    return {key for key in store.list_keys() if "mfsdp" in key}

store, rank, _ = next(dist.rendezvous("env://"))
attempt, stale = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), ours()
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # They differ after a change of membership.
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
dist.barrier()
for key in store.list_keys() if rank == 0 else ():
    if "mfsdp" not in key:  # Torch's own keys would break the next attempt before it reaches ours.
        store.delete_key(key)
dist.barrier()
if attempt == 0 and rank == 1:
    while ours() == stale:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
model = fully_shard(torch.nn.Linear(4, 4))
model(torch.ones(4)).sum().backward()
print(f"attempt {attempt}, {bool(stale)}: {model.bias.grad.full_tensor().tolist()}")
"""


def test_torchrun_restarts_a_job_whose_rank_died_before_the_first_fully_shard(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    options = "--nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
    options += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options.split(), tmp_path / "job.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("attempt 1, True: [1.0, 1.0, 1.0, 1.0]") == 2
