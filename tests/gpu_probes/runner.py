"""Starts each probe's processes, holds them to a time limit, and goes on whatever happens.

It never imports torch, so nothing that a probe does to the GPU can stop it.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from .rank import Rank, serve
from .report import Report

# Ranks are forked from a process that has imported these, which saves each several seconds.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "mfsdp_fsdp2",
    "pytest",
]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # An import that asks the driver whether there is a GPU would make CUDA fail after the fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # It frees what killed ranks leave, and complains.
}
SECONDS_AFTER_FAILURE = 2  # Its peers are probably waiting for the rank that failed.
SECONDS_TO_END = 2
LOG_LINES = 200


def run(stages, path, simulated, patience):
    """Returns the exit status."""
    os.environ.update(ENVIRONMENT)
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    report = Report(path, [probe for stage in stages for probe in stage.probes], simulated)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory(prefix="gpu-probes-", ignore_cleanup_errors=True) as work:
        for stage in stages:
            on_gloo = report.has_failed("transport")

            def start(probe, seconds=stage.seconds * patience, on_gloo=on_gloo):
                folder = Path(work, probe.name)
                ranks = [
                    Rank(i, probe.ranks, folder, simulated, on_gloo) for i in range(probe.ranks)
                ]
                return Running(context, probe, ranks, seconds)

            run_together(stage.probes, start, report)
            if report.has_failed("machine"):
                break
    return report.conclude()


def run_together(probes, start, report):
    room = 2 * len(os.sched_getaffinity(0))  # Ranks spend much of their time waiting.
    waiting, running = list(probes), []
    try:
        while waiting or running:
            taken = sum(each.probe.ranks for each in running)
            if waiting and (not running or taken + waiting[0].ranks <= room):
                running.append(start(waiting.pop(0)))
                continue
            time.sleep(0.05)
            for each in list(running):
                if result := each.poll():
                    running.remove(each)
                    report.add(each.probe, result)
    finally:
        for each in running:
            each.stop()


class Running:
    """A probe's ranks. Each leads a process group, which holds whatever it starts."""

    def __init__(self, context, probe, ranks, seconds):
        self.probe, self._folder, self._seconds = probe, ranks[0].folder, seconds
        self._folder.mkdir()
        self._processes = [
            context.Process(target=serve, args=(probe, rank), daemon=True) for rank in ranks
        ]
        for process in self._processes:
            process.start()
        self._started = time.monotonic()
        self._deadline = self._started + seconds

    def poll(self):
        """The probe's result once it is over, else None."""
        results = [self._result_of(index) for index in range(self.probe.ranks)]
        failures = [each for each in results if each and each["verdict"] == "failed"]
        now = time.monotonic()
        if failures:
            self._deadline = min(self._deadline, now + SECONDS_AFTER_FAILURE)
        if None in results and now < self._deadline:
            return None
        if None in results:
            self._signal(os.kill, signal.SIGUSR1)  # Each rank logs where it is.
            time.sleep(0.2)
            failures.append({"verdict": "timed out", "reason": f"No result in {self._seconds:g} s"})
        self.stop()
        result = (failures or results)[0] | {"seconds": round(now - self._started, 1)}
        return result | {"output": self._logs()} if failures else result

    def stop(self):
        # torchrun's workers leave its process group, and it ends them only if it is asked.
        self._signal(os.killpg, signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_END
        while self._signal(os.killpg, 0) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._signal(os.killpg, signal.SIGKILL)
        for process in self._processes:
            process.kill()  # It may not have got as far as leading a group.

    def _result_of(self, index):
        code, file = self._processes[index].exitcode, self._folder / f"{index}.json"
        if file.exists():
            return json.loads(file.read_text())
        if code is not None:
            return {"verdict": "failed", "reason": f"Rank {index} died with exit code {code}"}
        return None

    def _signal(self, send, number):
        """Returns whether anything was left to receive it."""
        received = False
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                send(process.pid, number)
                received = True
        return received

    def _logs(self):
        return {
            f"rank {log.stem}": log.read_text(errors="replace").splitlines()[-LOG_LINES:]
            for log in sorted(self._folder.glob("*.log"))
        }
