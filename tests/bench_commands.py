"""Runs an installed command alone, under torchrun, or as two nodes on the loopback device."""

import os
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mfsdp_comm.bench_support import LOOPBACK

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]


def run_alone(line, launcher=(sys.executable,), **environment):
    script, *arguments = line.split()
    words = [*launcher, str(Path(sysconfig.get_path("scripts"), script)), *arguments]
    interfaces = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], LOOPBACK)
    environment = os.environ | interfaces | environment
    with subprocess.Popen(
        words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=280)
        finally:
            process.terminate()  # Killed outright, torchrun would leave its ranks behind.
    return subprocess.CompletedProcess(words, process.returncode, output, errors)


def run_under_torchrun(line, ranks=2, **environment):
    options = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --nproc-per-node {ranks} --"
    return run_alone(line, [*TORCHRUN, *options.split()], **environment)


def run_on_two_nodes(line, second_line=None):
    """Each node has a torchrun of its own, and one rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run_node(node, line):
        options = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port} --"
        return run_alone(line, [*TORCHRUN, *options.split()])

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run_node, (0, 1), (line, second_line or line)))


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def rows_of(report):
    return {row["engine"]: row for row in report["workloads"][0]["engines"]}
