"""MPICH as a contender. Its ranks must come from mpiexec, so they run the whole benchmark."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

from mfsdp_comm._launcher import exit_at_once
from mfsdp_comm._tools.bench.contenders import Call, Contender
from mfsdp_comm._tools.job import Main, local_job
from mfsdp_comm._tools.trial import Trial


def launch_with_mpiexec(main: Main, ranks: int) -> int:
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec.gforker")
    if not mpiexec.exists() or importlib.util.find_spec("mpi4py") is None:
        raise click.ClickException("--mpich needs MPICH. Run `pip install mpich mpi4py`.")
    with tempfile.TemporaryDirectory(prefix="mfsdp-comm-") as folder:
        Path(folder, "main").write_bytes(pickle.dumps(main))
        rank = f"from {__name__} import run_rank; run_rank({folder!r})"
        command = [str(mpiexec), "-n", str(ranks), sys.executable, "-c", rank]
        # On one host MPICH needs no network, and its libraries would open every interface.
        environment = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", **os.environ}
        return int(subprocess.run(command, env=environment).returncode != 0)


def run_rank(folder: str) -> None:
    mpi = _mpi()
    main: Main = pickle.loads(Path(folder, "main").read_bytes())
    job = local_job(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size, "cpu", Path(folder))
    status = main(job)
    if status == 0:  # Otherwise peers may never get here.
        mpi.Finalize()
    exit_at_once(status)


def _mpi() -> Any:
    return importlib.import_module("mpi4py.MPI")


def _prepare(trial: Trial) -> Call:
    mpi = _mpi()

    # MPI has no bf16. That is only gathered, so it can travel as bytes.
    element = mpi.FLOAT if trial.whole.dtype == torch.float32 else mpi.BYTE

    def message(tensor: torch.Tensor) -> list[Any]:
        return [mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), element]

    world, whole, shard = mpi.COMM_WORLD, message(trial.whole), message(trial.shard)
    if trial.kind == "all_gather":
        return partial(world.Allgather, shard, whole)
    if trial.kind == "all_reduce":
        return partial(world.Allreduce, mpi.IN_PLACE, whole)
    return partial(world.Reduce_scatter_block, whole, shard)


MPICH = Contender("mpich", _prepare)
