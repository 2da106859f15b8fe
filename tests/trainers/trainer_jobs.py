"""Hugging Face jobs on reused ranks, set up as `accelerate launch` would set them up."""

import contextlib
import os
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from accelerate_on_cpu import allow_fsdp
from mfsdp_fsdp2 import enable
from mfsdp_fsdp2._state.unit import units_in
from tiny_transformers import build, byte_tokenizer

ARGUMENTS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,  # so that rounding errors in tiny gradients do not grow
    "bf16": False,
    "logging_steps": 1,
    "save_steps": 2,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "disable_tqdm": True,
    "report_to": "none",
}


@contextlib.contextmanager
def job(*launch_options, placement=None):
    """With options for `accelerate launch`, a job on mfsdp. Without, one that is not sharded."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = _variables_for(launch_options) if launch_options else {}
    variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    variables |= {"ACCELERATE_USE_CPU": "true"}
    allow_fsdp()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    with mock.patch.dict(os.environ, variables):
        enable(placement=placement)
        yield


def _variables_for(options):
    options = [*map(str, options), f"--num_processes={dist.get_world_size()}", "job.py"]
    arguments, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args(options)
    )
    arguments.main_process_port = 0  # The ranks are already connected.
    variables = launch.prepare_multi_gpu_env(arguments)
    return {name: each for name, each in variables.items() if "FSDP" in name or "ACCEL" in name}


def stored_model(folder, kind="llama", **changes):
    """A folder with a model and its tokenizer. The Llama has tied embeddings."""
    if dist.get_rank() == 0:
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<pad>"})
        ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        build(kind, vocab_size=259, **ends, **changes).save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    dist.barrier()
    return str(folder / kind)


def assert_on_our_engine(model):
    assert len(units_in(model)) >= 3


def assert_same_log(actual, expected, keys=("loss", "grad_norm"), **tolerance):
    """Takes two `log_history` lists. Some trainers round to four decimals."""
    for key in keys:
        ours, theirs = ([row[key] for row in log if key in row] for log in (actual, expected))
        assert len(set(theirs)) > 1, key
        assert ours == pytest.approx(theirs, **tolerance or {"rel": 1e-4, "abs": 1.1e-4}), (
            f"{key}: {ours} and {theirs}"
        )
