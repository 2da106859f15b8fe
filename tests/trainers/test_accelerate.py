"""Unmodified accelerate and Trainer jobs with the FSDP2 plug-in, against unsharded runs."""

import accelerate
import pytest
import torch.distributed as dist
import transformers
from fsdp_harness import on_ranks, sgd
from mfsdp_fsdp2.integrations import huggingface
from tiny_transformers import assert_same_weights, loss_of, tokens
from trainer_jobs import ARGUMENTS, assert_on_our_engine, assert_same_log, job, stored_model

FSDP2 = [
    "--use_fsdp",
    "--fsdp_version=2",
    "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP",
    "--fsdp_reshard_after_forward=true",
    "--fsdp_cpu_ram_efficient_loading=true",
    "--mixed_precision=no",
]
both_formats = pytest.mark.parametrize("saved_as", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
load = transformers.AutoModelForCausalLM.from_pretrained


def accelerate_loop(source, steps, *, resume=None, save=None):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model = load(source).train()
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    if resume:
        accelerator.load_state(resume)
    for step in steps:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, tokens(2 * step + dist.get_rank())))
            if accelerator.sync_gradients:
                assert accelerator.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            optimizer.step()
            optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(model)


@both_formats
@on_ranks()
def test_a_loop_accumulates_clips_and_resumes(saved_as, tmp_path):
    source, checkpoint = stored_model(tmp_path), str(tmp_path / "state")
    with job():
        plain = accelerate_loop(source, range(6))
    options = [*FSDP2, f"--fsdp_state_dict_type={saved_as}"]
    with job(*options):
        accelerate_loop(source, range(4), save=checkpoint)
    with job(*options):
        model = accelerate_loop(source, range(4, 6), resume=checkpoint)
    assert_on_our_engine(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, plain)


@on_ranks()
def test_preparing_a_sharded_model_keeps_the_optimizers_parameters(tmp_path):
    """accelerate finds them again by address, and some of a rank's shards are empty."""
    source = stored_model(tmp_path)
    with job(*FSDP2, "--fsdp_auto_wrap_policy=NO_WRAP"):  # 1.10 cannot find sharded layers by name
        model = huggingface.load_sharded(source)
        _, optimizer = accelerate.Accelerator().prepare(model, sgd(model.parameters()))
    [group] = optimizer.param_groups
    assert list(map(id, group["params"])) == list(map(id, model.parameters()))


def trained(source, folder, checkpoint=None, load=load, **arguments):
    args = transformers.TrainingArguments(
        str(folder), **ARGUMENTS | arguments, eval_strategy="steps"
    )
    examples = [{"input_ids": row, "labels": row} for seed in range(12) for row in tokens(seed)]
    trainer = transformers.Trainer(
        load(source), args, train_dataset=examples, eval_dataset=examples[:4]
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


@both_formats
@on_ranks()
def test_trainer_evaluates_resumes_and_exports(saved_as, tmp_path):
    source = stored_model(tmp_path)
    with job():
        plain = trained(source, tmp_path / "plain")
    for checkpoint in (None, str(tmp_path / "run" / "checkpoint-2")):
        with job(*FSDP2, f"--fsdp_state_dict_type={saved_as}"):
            trainer = trained(source, tmp_path / "run", checkpoint)
            trainer.save_model(str(tmp_path / "export"))
        assert_on_our_engine(trainer.model)
        keys = ("loss", "grad_norm", "eval_loss")
        assert_same_log(trainer.state.log_history, plain.state.log_history, keys)
        assert_same_weights(trainer.model, plain.model)
    if saved_as == "FULL_STATE_DICT":
        dist.barrier()
        assert_same_weights(load(tmp_path / "export"), plain.model)
