"""Small models on either engine, beside an unsharded copy."""

import mfsdp_fsdp2
from fsdp_harness import Net, Twins
from torch.distributed import fsdp

ENGINES = {"mfsdp": mfsdp_fsdp2.fully_shard, "fsdp2": fsdp.fully_shard}


def make_twins(device, engine="mfsdp", build=Net, before_sharding=None, **options):
    """Every step of the result compares losses, gradients and weights."""

    def shard(model, **options):
        if before_sharding:
            before_sharding(model)
        for module in (*model.blocks, model):
            ENGINES[engine](module, **options)

    return Twins(build, shard, device=device.type, **options)
