"""Runs on each host of test_two_hosts.py: reads requests, and forks two ranks for each.

The ranks get torchrun's variables. Forking spares every test the time to import torch.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch._dynamo  # Optimizers import it on first use.
import torch.distributed as dist
from fsdp_harness import Net, Twins, mesh_2d
from mfsdp_comm import CommunicationError, TorchBackend, open_backend, shared_backend
from mfsdp_comm._cli import main
from mfsdp_fsdp2 import attach, summary
from mfsdp_reshard import transfer
from torch.distributed import fsdp

RANKS_PER_HOST = 2


def small_net():
    return Net(blocks=2)


def command(*arguments):
    main([*arguments, "--device", "cpu"])


def train():
    dist.init_process_group("gloo")
    print(summary(Twins(small_net).train(2).model).backend)
    try:
        open_backend("shm")
    except CommunicationError as error:
        print(error)


def train_hsdp():
    dist.init_process_group("gloo")
    twins = Twins(small_net, mesh=mesh_2d(), backend="shm").train(2)
    between = shared_backend("auto", mesh_2d().get_group("replicate"))
    print(summary(twins.model).backend, type(between) is TorchBackend, between.global_ranks)


def train_hsdp_under_stock_fsdp2():
    def shard(model):
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=mesh_2d())
        backend = attach(model, "shm")
        print(backend.name, backend.global_ranks)

    dist.init_process_group("gloo")
    Twins(small_net, shard).train(2)


def train_without_gloo():
    """NCCL finds its own way between hosts. Here a transport that is told the cable plays it."""

    def connect(store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="eth0")]
        options._timeout = timeout
        return dist.ProcessGroupGloo(store, rank, size, options)

    del os.environ["GLOO_SOCKET_IFNAME"]
    dist.Backend.register_backend("cable", connect, devices=["cpu"])
    ranks = {"rank": int(os.environ["RANK"]), "world_size": 2 * RANKS_PER_HOST}
    address = os.environ.get("INIT_METHOD", "env://")
    dist.init_process_group("cable", address, timedelta(seconds=30), **ranks)
    model = Twins(small_net).train(2).model
    whole = {name: torch.empty(each.shape) for name, each in model.named_parameters()}
    transfer(dict(model.named_parameters()), whole)
    assert all(torch.equal(whole[name], p.full_tensor()) for name, p in model.named_parameters())
    print(summary(model).backend)


def run_rank(host, local_rank, request, output):
    os.dup2(output.fileno(), 1)
    os.environ.update(
        request["environment"],
        RANK=str(host * RANKS_PER_HOST + local_rank),
        WORLD_SIZE=str(2 * RANKS_PER_HOST),
        LOCAL_RANK=str(local_rank),
        GROUP_RANK=str(host),
    )
    if version := request["environment"].get("PRETEND_TORCH"):
        torch.__version__ = version
    globals()[request["function"]](*request["arguments"])
    dist.barrier()


def answer(host, request):
    """Each rank's exit status and output."""
    context = multiprocessing.get_context("fork")
    results = []
    with tempfile.TemporaryFile("w+") as first, tempfile.TemporaryFile("w+") as second:
        ranks = [
            (context.Process(target=run_rank, args=(host, index, request, output)), output)
            for index, output in enumerate((first, second))
        ]
        for process, _ in ranks:
            process.start()
        for process, output in ranks:
            process.join()
            output.seek(0)
            results.append([process.exitcode, output.read()])
    return results


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(int(sys.argv[1]), json.loads(line))), flush=True)
