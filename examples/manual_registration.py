"""Register the nccl backend's memory at a moment of your choice, here for inference.

torchrun --standalone --nproc-per-node 8 examples/manual_registration.py [--replicas 2]
"""

import argparse
import os

import torch
import torch.distributed as dist
from mfsdp_comm import shared_backend
from mfsdp_fsdp2 import fully_shard, summary
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

WIDTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["nccl", "rccl_sdma"], default="nccl")
    parser.add_argument("--replicas", type=int, default=1, help="copies of the sharded model")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ or not torch.accelerator.is_available():
        parser.error("start this with torchrun, on a machine with a GPU for each rank.")
    ranks = int(os.environ["WORLD_SIZE"])
    if options.replicas < 1 or ranks % options.replicas:
        parser.error(f"--replicas must divide the number of ranks, {ranks}.")

    # Without this, the first backward would register. A backend reads it as it opens.
    os.environ["MFSDP_NCCL_REGISTER"] = "manual"
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
    dist.init_process_group(dist.get_default_backend_for_device(device))
    shape = (options.replicas, ranks // options.replicas)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(device)
    inputs = torch.randn(8, WIDTH).to(device)
    with torch.no_grad():
        expected = model(inputs)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, backend=options.backend)

    def infer(moment: str) -> None:
        with torch.no_grad():
            torch.testing.assert_close(model(inputs), expected)
        state = summary(model)
        if dist.get_rank() == 0:
            print(f"{moment}: shards {state.registration}, replicas {state.replica_registration}")

    infer("before")  # The first forward allocates the memory.
    # Every rank calls this. Equal arguments give the backend that `fully_shard` opened.
    shared_backend(options.backend, mesh.get_group("shard")).register()
    infer("after")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
