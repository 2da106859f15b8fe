"""The manual's torchrun command, on hosts that are network namespaces joined by a bridge.

This file is also the script that the agents start.
"""

import contextlib
import os
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import manual
import pytest
from namespaces import namespaces
from restarted_job import Rank, check_against_an_unbroken_run, read_journal
from test_two_hosts import Hosts

STEPS, SECONDS = 16, 240
FIRST, LOGIN_NODE = 1, 9  # Agents are ranked by address, so the first host has rank 0.
BRIDGE = f"""
    mount -t tmpfs tmpfs /run
    ip link add name switch up type bridge
    for host in 1 2 3 4 {LOGIN_NODE}; do
        ip netns add host$host
        ip link add port$host type veth peer name eth0 netns host$host
        ip link set port$host master switch up
        ip -n host$host address add 192.0.2.$host/24 dev eth0
        ip -n host$host link set lo up
        ip -n host$host link set eth0 up
    done
    ip netns exec host1 unshare --uts --pid --fork --mount-proc hostname host1
    echo ready
    read stop
"""


def address(host):
    return f"192.0.2.{host}"  # Reachable only inside the namespaces, which have no other link.


@pytest.fixture
def hosts():
    with namespaces(BRIDGE) as pid:
        yield Hosts(pid)


def agent(hosts, host, root, monkeypatch):
    (block,) = (each for each in manual.blocks("sh") if "is_host=false" in each.text)
    command = block.text.replace("\\\n", "").replace("login-node", address(LOGIN_NODE))
    command = command.replace("--nproc-per-node 8", "--nproc-per-node 1")
    command = command.replace("is_host=false", "is_host=false,last_call_timeout=5")
    setting, _, *options, _ = shlex.split(command)
    monkeypatch.setenv(*setting.split("="))
    options += ["--local-addr", address(host), __file__, str(root)]
    return hosts.python(host, "-m", "torch.distributed.run", *options)


@pytest.mark.timeout(4 * SECONDS)
def test_a_job_loses_a_host_goes_on_with_two_and_takes_a_new_third(hosts, tmp_path, monkeypatch):
    def wait_for(size, step, since=0):
        """Returns the number of attempts so far."""
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            attempts = read_journal(tmp_path)
            if any(a.size == size and max(a.steps, default=0) >= step for a in attempts[since:]):
                return len(attempts)
            assert [each.poll() for each in agents.values()] == [None] * len(agents)
            time.sleep(0.1)
        pytest.fail(f"{size} hosts did not reach step {step}.")

    def start(host):
        return processes.enter_context(agent(hosts, host, tmp_path, monkeypatch))

    monkeypatch.setenv("PYTHONPATH", str(manual.ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    store = manual.find("docs/restarts.md", "signal.pause").text
    with contextlib.ExitStack() as processes:
        server = store.replace("login-node", address(LOGIN_NODE))
        processes.enter_context(hosts.python(LOGIN_NODE, "-c", server))
        agents = {host: start(host) for host in (FIRST, 2, 3)}
        before_the_loss = wait_for(size=3, step=5)

        # As in a power cut, the others are not told that its connections have closed.
        with hosts.python(FIRST, "-c", "import os; os.system('ip link set eth0 down')") as cut:
            cut.wait(SECONDS)
        agents.pop(FIRST).kill()
        shutil.rmtree(tmp_path / f"host{FIRST}", ignore_errors=True)
        wait_for(size=2, step=10, since=before_the_loss)

        agents[4] = start(4)
        assert [each.wait(SECONDS) for each in agents.values()] == [0, 0, 0]

    attempts = read_journal(tmp_path)
    assert all(0 <= count <= 2 for count in check_against_an_unbroken_run(attempts, STEPS))
    assert sorted(attempts[-1].noted("host")) == [["host2"], ["host3"], ["host4"]]
    assert attempts[-1].steps[-1] == STEPS


class PacedRank(Rank):
    def log(self, step, loss):
        """Stops where the test has to act, until that causes a restart."""
        super().log(step, loss)
        size = int(os.environ["WORLD_SIZE"])
        if (size == 2 and step >= 10) or (size == 3 and step >= 5 and self.host == f"host{FIRST}"):
            time.sleep(SECONDS)


if __name__ == "__main__":
    attempt = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    rank = PacedRank(Path(sys.argv[1]), socket.gethostname(), attempt)
    rank.note("host", rank.host)
    rank.train(STEPS, seconds=20)
