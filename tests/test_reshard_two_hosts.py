"""Two hosts made of network namespaces, two ranks on each, and the kernel counts the link.

This file is also the program that runs in them. Everything lives in a user namespace that the test
makes, which has no way out to the machine's own network.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
MAKE_LINK = ["ip", "link", "add", "name", "wire0", "type", "veth", "peer", "name", "wire1"]
SIDE = 1024
SIZE = 4 * SIDE * SIDE
# Source ranks and sharded dimension, the same for the destination, and the bytes that must cross.
CASES = {
    "to replicas on the other host": (([0, 1], 0), ([2, 3], None), SIZE),
    "gather everywhere": (([0, 1, 2, 3], 0), ([0, 1, 2, 3], None), SIZE),
    "rows to columns": (([0, 1, 2, 3], 0), ([0, 1, 2, 3], 1), SIZE // 2),
    "each host has a copy": (([0, 2], None), ([0, 1, 2, 3], 0), 0),
}


def test_each_byte_crosses_the_link_once(tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs the unshare and ip commands")
    probe = subprocess.run([*UNSHARE, *MAKE_LINK], capture_output=True, text=True, timeout=30)
    if probe.returncode:
        pytest.skip(f"cannot make network namespaces: {probe.stderr.strip()}")

    command = [*UNSHARE, sys.executable, __file__, str(tmp_path)]
    with subprocess.Popen(command, start_new_session=True) as hosts:
        try:
            assert hosts.wait(120) == 0
        except BaseException:
            if hosts.poll() is None:
                os.killpg(hosts.pid, signal.SIGKILL)
            raise

    results = json.loads((tmp_path / "results.json").read_text())
    for case, (_, _, least) in CASES.items():
        reported, counted = results[case]
        assert reported == least, case
        # The rest is packet headers and votes; a second copy of any piece would be SIZE / 16.
        assert least <= counted < least + SIZE / 20, case


def link_bytes():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    fields = next(line for line in lines if "wire0:" in line).partition(":")[2].split()
    return int(fields[0]) + int(fields[8])


def run_rank(folder, rank):
    import torch
    import torch.distributed as dist
    from mfsdp_reshard import transfer
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def spread(full, members, dim):
        mesh = DeviceMesh("cpu", members, _init_backend=False)
        placements = [Replicate() if dim is None else Shard(dim)]
        if rank not in members:
            return {}
        return {"w": distribute_tensor(full, mesh, placements, src_data_rank=None)}

    torch.set_num_threads(1)
    store, limit = dist.FileStore(str(folder / "store"), 4), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=limit)
    full, results = torch.arange(1.0 * SIDE * SIDE).view(SIDE, SIDE), {}
    for case, (old, new, _) in CASES.items():
        destination = spread(torch.zeros_like(full), *new)
        before = link_bytes() if rank == 0 else 0
        report = transfer(spread(full, *old), destination)
        results[case] = (report.bytes_across_nodes, link_bytes() - before if rank == 0 else 0)
        for name, expected in spread(full, *new).items():
            assert torch.equal(destination[name].to_local(), expected.to_local())
    dist.barrier()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


def fork(action, *arguments):
    if pid := os.fork():
        return pid
    try:
        action(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def join(pids):
    assert not any([os.waitpid(pid, 0)[1] for pid in pids])


def run_host(folder, host):
    os.environ["GLOO_SOCKET_IFNAME"] = wire = f"wire{host}"
    for words in (
        ["address", "add", f"192.0.2.{host + 1}/24", "dev", wire],
        ["link", "set", wire, "mtu", "9000", "up"],
        ["link", "set", "lo", "up"],
    ):
        subprocess.run(["ip", *words], check=True)
    return [fork(run_rank, folder, 2 * host + local) for local in range(2)]


def run_second_host(folder, unshared, linked):
    assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
    os.write(unshared, b".")
    os.read(linked, 1)
    join(run_host(folder, 1))


def main(folder):
    os.environ.pop("MFSDP_NODE", None)
    import mfsdp_reshard  # noqa: F401 (once, for all four ranks)

    unshared, linked = os.pipe(), os.pipe()
    second = fork(run_second_host, folder, unshared[1], linked[0])
    os.close(unshared[1])
    assert os.read(unshared[0], 1)
    subprocess.run([*MAKE_LINK, "netns", str(second)], check=True)
    os.write(linked[1], b".")
    join([second, *run_host(folder, 0)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
