"""Megatron-Core's GPTModel on mfsdp: torchrun --nproc-per-node 2 megatron_gpt.py FOLDER"""

import os
import sys

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import TorchFullyShardedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from mfsdp_fsdp2.integrations.megatron import EngineDataParallel


def train(device, folder):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        use_cpu_initialization=True,
        transformer_impl="local",
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=64, max_sequence_length=16)
    # In place of TorchFullyShardedDataParallel. AttachedDataParallel keeps stock FSDP2.
    model = EngineDataParallel(config, TorchFullyShardedDataParallelConfig(), gpt.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    positions = torch.arange(16, device=device).unsqueeze(0)
    tokens = (positions + torch.distributed.get_rank()) % 63
    future = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=device).triu(1)
    losses = []
    for _ in range(10):
        loss = model(tokens, positions, future, labels=tokens + 1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    dist_checkpointing.save(gpt.sharded_state_dict(), folder)
    return losses


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    os.makedirs(sys.argv[1], exist_ok=True)
    print(train("cuda", sys.argv[1]))
    torch.distributed.destroy_process_group()
