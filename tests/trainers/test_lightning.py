"""An unmodified Lightning job with ModelParallelStrategy, against Lightning's DDP."""

import lightning
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Net, assert_same, batch, on_ranks, seeded, sgd
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from trainer_jobs import assert_on_our_engine, job


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = seeded(Net)

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.net.blocks, self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, rows):
        return self.net(rows).square().mean()

    def configure_optimizers(self):
        return sgd(self.parameters())


def fitted(strategy, folder, epochs, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_epochs=epochs,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    rows = torch.cat([batch(seed) for seed in range(8)])
    trainer.fit(Regression(), torch.utils.data.DataLoader(rows, 3), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("as_shards", [True, False], ids=["shards", "one file"])
@on_ranks()
def test_accumulates_and_resumes(as_shards, tmp_path):
    def strategy():
        return ModelParallelStrategy(
            dist.get_world_size(), 1, save_distributed_checkpoint=as_shards
        )

    with job():
        plain = fitted(DDPStrategy(), tmp_path, epochs=2).lightning_module
        fitted(strategy(), tmp_path, epochs=1).save_checkpoint(tmp_path / "saved")
        model = fitted(strategy(), tmp_path, 2, tmp_path / "saved").lightning_module
    assert_on_our_engine(model)
    for name, expected in plain.state_dict().items():
        assert_same(model.state_dict()[name], expected, name)
