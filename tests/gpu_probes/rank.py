"""What runs inside each of a probe's processes."""

import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path


class Skip(Exception):
    """This machine cannot run the probe, for the reason given."""


@dataclass
class Rank:
    index: int
    size: int
    folder: Path  # shared by the probe's ranks
    simulated: bool
    on_gloo: bool  # NCCL has refused ranks that share a GPU

    @property
    def device_type(self):
        return "sim" if self.simulated else "cuda"

    @property
    def gpu(self):
        """`torch.cuda`, or its simulated twin."""
        import torch

        return torch.get_device_module(self.device_type)

    def join(self, *, alone=False, with_cpu=False):
        """Take a GPU and start the default process group as a script would. Returns the device."""
        import torch
        import torch.distributed as dist

        device = torch.device(self.device_type, self.index % self.gpu.device_count())
        self.gpu.set_device(device)
        if self.size > self.gpu.device_count():
            # NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{self.index}", NCCL_NET="Socket")
            os.environ.update(NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0")
        rank, size, name = (0, 1, self.index) if alone else (self.index, self.size, "all")
        meeting = {"init_method": f"file://{self.folder}/store-{name}", "rank": rank}
        if self.on_gloo and size > 1:
            # Given plain "gloo", a device mesh would open NCCL after all.
            dist.init_process_group(f"cpu:gloo,{device.type}:gloo", world_size=size, **meeting)
            return device
        transport = dist.get_default_backend_for_device(device)
        backend = f"cpu:gloo,{device.type}:{transport}" if with_cpu else transport
        dist.init_process_group(backend, world_size=size, device_id=device, **meeting)
        return device

    def finish(self):
        """Errors of the device surface late, and the simulated one also keeps those caught."""
        self.gpu.synchronize()
        faults = sys.modules["simulated_gpu"].take_faults() if self.simulated else []
        assert not faults, f"The simulated GPU's faults were caught and ignored: {faults}"


def output_of(command, **environment):
    """Run a command, and log its output as it comes, so that a hang still leaves some."""
    command, lines = [*map(str, command)], []
    print("$", *command)
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | environment}
    with subprocess.Popen(command, **options) as process:
        for line in process.stdout:
            print(line, end="")
            lines.append(line)
    last = lines[-1].strip("= \n") if lines else ""
    assert process.returncode == 0, f"The command ended with status {process.returncode}. {last}"
    return "".join(lines)


def serve(probe, rank):
    """Run the probe's body and write its result. The runner ends the process."""
    os.setsid()
    multiprocessing.current_process().daemon = False  # A daemon may not have children.
    log = os.open(rank.folder / f"{rank.index}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    watcher = threading.Thread(target=end_with_the_runner, daemon=True)
    watcher.start()
    draft = rank.folder / f"{rank.index}.draft"
    draft.write_text(json.dumps(attempt(probe, rank)))
    draft.rename(draft.with_suffix(".json"))
    watcher.join()  # Peers may still need this rank's end of a collective.


def attempt(probe, rank):
    try:
        module, _, function = probe.body.partition(":")
        figures = getattr(importlib.import_module(module), function)(rank, *probe.arguments)
        rank.finish()
        return {"verdict": "passed", "figures": figures or {}}
    except Skip as reason:
        return {"verdict": "skipped", "reason": str(reason)}
    except BaseException as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return {"verdict": "failed", "reason": f"{type(error).__name__}: {first_line}"}


def end_with_the_runner():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGTERM)
