"""Starting ranks on this machine, and joining them in a process group."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException


def torchrun(script: str, arguments: list[str], ranks: int, restarts: int = 0) -> None:
    """Run `script` once per rank, talking over the loopback interface."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if restarts:  # Otherwise the new ranks would find the dead ones' addresses in the store.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    workers = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    try:
        run.main([*workers, *meeting, "--", script, *arguments])
    except SignalException as signal:
        raise SystemExit(128 + signal.sigval) from None


@contextmanager
def process_group(device_type: str) -> Iterator[torch.device]:
    """Join the ranks that torchrun started, and yield this rank's device."""
    if device_type == "cpu":
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    else:
        device = torch.device(device_type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
        dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
    try:
        yield device
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    dist.destroy_process_group()
