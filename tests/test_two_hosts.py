"""Two hosts of two ranks each: namespaces that share a cable and no memory or processes."""

import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import namespaces

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 120
FIRST_HOST = "192.0.2.1"  # Reachable only inside the namespaces, which have no other link.
CABLE = f"""
    mount -t tmpfs tmpfs /run
    ip netns add host0
    ip netns add host1
    ip link add eth0 netns host0 type veth peer name eth0 netns host1
    ip -n host0 address add {FIRST_HOST}/24 dev eth0
    ip -n host1 address add 192.0.2.2/24 dev eth0
    for host in host0 host1; do
        ip -n $host link set lo up
        ip -n $host link set eth0 up
    done
    ip netns exec host0 unshare --uts --pid --fork --mount-proc hostname host0
    echo ready
    read stop
"""


class Hosts:
    """The namespaces last as long as the process `holder`."""

    def __init__(self, holder):
        self._holder = holder
        self._ports = itertools.count(29500)
        self._programs = contextlib.ExitStack()
        self._running = []

    def free_port(self):
        return str(next(self._ports))

    @contextlib.contextmanager
    def python(self, host, *arguments):
        paths = [str(ROOT / "packages/mfsdp-fsdp2/tests"), os.environ.get("PYTHONPATH")]
        environment = {
            **{name: value for name, value in os.environ.items() if not name.endswith("_BACKEND")},
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        command = [
            *f"nsenter --target {self._holder} --user --mount --net --preserve-credentials".split(),
            *f"ip netns exec host{host} unshare --uts --pid --kill-child --mount-proc".split(),
            *("sh", "-c", f'hostname host{host} && exec "$@"', "sh", sys.executable, *arguments),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()  # And with it every process of that host.

    def run(self, function, *arguments, environments=({}, {})):
        """Each rank's exit status and output, from a function of two_hosts_program.py."""
        program = str(Path(__file__).with_name("two_hosts_program.py"))
        self._running = self._running or [
            self._programs.enter_context(self.python(host, program, str(host))) for host in (0, 1)
        ]
        meeting = {"MASTER_ADDR": FIRST_HOST, "MASTER_PORT": self.free_port()}
        for process, own in zip(self._running, environments, strict=True):
            request = {"function": function, "arguments": arguments, "environment": meeting | own}
            print(json.dumps(request), file=process.stdin, flush=True)
        results = []
        for process in self._running:
            if not select.select([process.stdout], [], [], SECONDS)[0]:
                self.stop()
                pytest.fail(f"{function} took more than {SECONDS} s")
            results += json.loads(process.stdout.readline())
        return [status for status, _ in results], [output.strip() for _, output in results]

    def stop(self):
        self._programs.close()
        self._running = []


@pytest.fixture(scope="module")
def hosts():
    with namespaces(CABLE) as pid:
        hosts = Hosts(pid)
        yield hosts
        hosts.stop()


def preflight(hosts, *arguments, **options):
    statuses, outputs = hosts.run(
        "command", "preflight", "--json", "--size", "64K", *arguments, **options
    )
    report = json.loads(outputs[0])
    assert outputs == [outputs[0], ""] * 2, "each node prints the same report, once"
    assert statuses == [0 if report["ok"] else 1] * 4
    return report


def test_preflight_under_torchrun(hosts):
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr {FIRST_HOST}".split()
    torchrun += ["--master-port", hosts.free_port(), "--node-rank"]
    command = ["-m", "mfsdp_comm", "preflight", "--device", "cpu", "--size", "64K"]
    with (
        hosts.python(0, *torchrun, "0", *command) as first,
        hosts.python(1, *torchrun, "1", *command) as second,
    ):
        for node in (first, second):
            output, _ = node.communicate(timeout=SECONDS)
            assert node.returncode == 0, output
            assert "node 1 (host1): rank 1" in output
            assert "ok      collectives across nodes, on torch" in output


def test_preflight_checks_shm_inside_hosts_and_shows_how_they_differ(hosts):
    report = preflight(
        hosts, "--backend", "shm", "--hsdp", environments=({}, {"NCCL_ALGO": "Ring"})
    )

    assert report["nodes"] == {"node 0 (host0)": [0, 1], "node 1 (host1)": [2, 3]}
    assert report["differences"] == {
        "NCCL_ALGO": {"node 0 (host0)": "(absent)", "node 1 (host1)": "Ring"}
    }
    assert report["ok"] and report["passed"][1:] == [
        "collectives within the node, on shm: node 0 (host0)",
        "collectives within the node, on shm: node 1 (host1)",
        "collectives across nodes, on torch: all nodes",
    ]


def test_preflight_refuses_shm_between_hosts(hosts):
    failures = preflight(hosts, "--backend", "shm")["failures"]

    assert [failure["ranks"] for failure in failures] == [[0, 1], [2, 3]]
    for failure in failures:
        assert failure["check"] == "collectives across nodes"
        assert "cannot map each other's memory" in failure["cause"] and "--hsdp" in failure["cure"]


@pytest.mark.parametrize(
    "environment, cause",
    [
        ({"GLOO_SOCKET_IFNAME": "eth7"}, "'eth7', which does not exist"),
        ({"PRETEND_TORCH": "2.11.9"}, "Its torch is 2.11.9"),
        ({"MFSDP_BACKEND": "torch"}, "Its backend is torch"),
    ],
)
def test_preflight_names_the_node_that_is_set_up_wrongly(hosts, environment, cause):
    failures = preflight(hosts, environments=({}, environment))["failures"]

    assert {failure["node"] for failure in failures} == {"node 1 (host1)"}
    assert cause in failures[0]["cause"]


def test_preflight_fails_when_a_node_offers_an_unreachable_interface(hosts):
    report = preflight(hosts, "--timeout", "3", environments=({}, {"GLOO_SOCKET_IFNAME": "lo"}))

    assert {failure["check"] for failure in report["failures"]} == {"collectives across nodes"}
    assert all("GLOO_SOCKET_IFNAME" in failure["cure"] for failure in report["failures"])


def test_training_across_hosts_chooses_gloo_and_refuses_shm(hosts):
    statuses, outputs = hosts.run("train")

    assert statuses == [0] * 4
    for output in outputs:
        assert output.startswith("torch\n") and "cannot map each other's memory" in output


@pytest.mark.parametrize("known", ["store's address", "store's address elsewhere", "file", "nccl"])
def test_a_job_without_gloo_needs_no_setting_for_it(hosts, tmp_path, known):
    """Neither host's name resolves, so gloo by itself would listen on loopback."""
    by_file = {"INIT_METHOD": f"file://{tmp_path}/store"}
    environments = {
        "store's address": ({}, {}),
        "store's address elsewhere": ({"MASTER_ADDR": "127.0.0.1"}, {}),
        "file": (by_file, by_file),
        "nccl": ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, {"NCCL_SOCKET_IFNAME": "=eth0"}),
    }

    assert hosts.run("train_without_gloo", environments=environments[known]) == (
        [0] * 4,
        ["torch"] * 4,
    )


def test_hsdp_with_shm_inside_hosts_and_gloo_between(hosts):
    assert hosts.run("train_hsdp") == ([0] * 4, ["shm True (0, 2)", "shm True (1, 3)"] * 2)


def test_hsdp_under_stock_fsdp2(hosts):
    outputs = ["shm (0, 1)"] * 2 + ["shm (2, 3)"] * 2
    assert hosts.run("train_hsdp_under_stock_fsdp2") == ([0] * 4, outputs)


@pytest.mark.skipif(not shutil.which("tc"), reason="cannot limit a link without tc")
@pytest.mark.usefixtures("hosts")  # which skips where there are no namespaces
def test_the_benchmark_trains_over_a_limited_link_of_its_own():
    options = "--two-hosts 2 --workload many-small --layers 2 --steps 2 --json"
    engines = "--engine ddp --engine mfsdp"
    command = [Path(sys.executable).with_name("mfsdp-fsdp2"), "bench", *options.split()]
    done = subprocess.run(command + engines.split(), capture_output=True, text=True, timeout=240)
    if "qdisc" in done.stderr:
        pytest.skip("this kernel has no tbf queue")
    assert done.returncode == 0, done.stderr
    assert "losses agree" in done.stderr
    (result,) = json.loads(done.stdout)["workloads"]
    assert [row["backend"] for row in result["engines"]] == ["gloo", "torch"]
    root, blocks = 2 * 512 * 64, 2 * (4 * 64 * 64 + 3 * 64 * 176)
    assert result["link"]["step_bytes"] == 4 * (2 * root + 3 * blocks) // 2
    assert result["link"]["bytes_per_second"] > 0
