"""Train in one job, while another generates text from each new version of the weights.

    torchrun --standalone --nproc-per-node 2 examples/weight_sync.py train 127.0.0.1:29600
    torchrun --standalone --nproc-per-node 1 examples/weight_sync.py serve 127.0.0.1:29600

Start them in either order, in two terminals. Stop the server and start it again: the trainer
reports that once, trains on, and sends the new server everything. Both run on the CPU.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from demo.llama import ByteLlama, Llama
from demo.text import Batches
from mfsdp_fsdp2 import fully_shard
from mfsdp_reshard import ReshardError, WeightSync
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

SEQUENCES_PER_RANK, CONTEXT = 4, 64
STEPS_PER_SYNC = 10
PROMPT = "The "


def train(address: str, steps: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, mesh = Llama(), init_device_mesh("cpu", (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    text = ByteLlama().encode("".join(topics.values()))
    batches = Batches(text, size * SEQUENCES_PER_RANK, CONTEXT, seed=0)

    sync = WeightSync(model.state_dict(), {}, address=address, deltas=True)
    for step in range(1, steps + 1):
        tokens = batches.for_step(step).chunk(size)[rank]
        loss = functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step % STEPS_PER_SYNC == 0 or step == steps) and sync.ready():
            try:
                report = sync.run(model.state_dict(), {}, version=step)
                say(f"step {step}: loss {loss.item():.2f}, sent {report.bytes_moved:,} bytes")
            except ReshardError as error:
                say(f"step {step}: {error}")
    sync.close()


@torch.no_grad()
def serve(address: str, steps: int) -> None:
    model = Llama()
    sync = WeightSync({}, model.state_dict(), address=address, atomic=True)
    while sync.version != steps:
        sync.run({}, model.state_dict())
        tokens = list(PROMPT.encode())
        while len(tokens) < CONTEXT:
            logits = model(torch.tensor([tokens]))[0, -1]
            tokens.append(int(torch.multinomial((2 * logits).softmax(0), 1)))
        say(f"version {sync.version}: {ByteLlama().decode(tokens)!a}")
    sync.close()


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("address", help="HOST:PORT, on the host of the trainer's first rank")
    parser.add_argument("--steps", type=int, default=300, help="the same in both jobs")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more.")
    dist.init_process_group("gloo")
    (train if arguments.role == "train" else serve)(arguments.address, arguments.steps)
    dist.destroy_process_group()
