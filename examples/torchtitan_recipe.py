"""TorchTitan's Llama debug recipe on mfsdp. From a TorchTitan checkout, with this folder on
PYTHONPATH:

    torchrun --nproc-per-node 2 -m torchtitan.train \
        --module torchtitan_recipe --config llama3_on_mfsdp
"""

from mfsdp_fsdp2.integrations.torchtitan import engine
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def llama3_on_mfsdp(seq_len=2048):
    config = llama3_debugmodel(seq_len)
    config.model = engine(config.model)  # or attach(config.model), to keep stock FSDP2
    config.training.disable_cuda_graphs = True
    return config
