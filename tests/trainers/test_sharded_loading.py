"""transformers' own sharding, `from_pretrained(distributed_config=)`, against unsharded runs."""

import pytest
import torch.distributed as dist
from fsdp_harness import on_ranks
from test_accelerate import load, trained
from tiny_transformers import assert_same_weights, train_beside
from trainer_jobs import assert_on_our_engine, assert_same_log, job, stored_model
from transformers.distributed import DistributedConfig


def load_sharded(source):
    config = DistributedConfig(fsdp_size=dist.get_world_size())
    return load(source, distributed_config=config, use_kernels=False)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@on_ranks()
def test_loads_trains_and_exports(kind, tmp_path):
    source = stored_model(tmp_path, kind)
    with job():
        model, plain = load_sharded(source), load(source)
        assert_on_our_engine(model)
        train_beside(model.train(), plain.train())
        model.save_pretrained(tmp_path / "export")
        dist.barrier()
        assert_same_weights(load(tmp_path / "export"), plain)


@on_ranks()
def test_trainer_takes_the_model(tmp_path):
    """transformers refuses to checkpoint the optimizer of such a model."""
    source = stored_model(tmp_path)
    with job():
        plain = trained(source, tmp_path / "plain")
    with job():
        trainer = trained(source, tmp_path / "run", load=load_sharded, save_only_model=True)
    assert_on_our_engine(trainer.model)
    assert_same_log(trainer.state.log_history, plain.state.log_history)
    dist.barrier()
    assert_same_weights(load(tmp_path / "run" / "checkpoint-3"), plain.model)


@on_ranks()
def test_asking_for_uneven_rows_is_refused(tmp_path):
    source = stored_model(tmp_path)
    with job(placement="rows"), pytest.raises(ValueError, match="MFSDP_PLACEMENT=even"):
        load_sharded(source)
