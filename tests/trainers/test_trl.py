"""TRL's trainers, with its FSDP2 config and on the adapter's models, against unsharded runs."""

import socket
import subprocess
from pathlib import Path
from unittest import mock

import accelerate_on_cpu
import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
import trl_sft
from fsdp_harness import on_ranks
from mfsdp_comm.bench_support import LOOPBACK
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2.integrations import huggingface
from tiny_transformers import assert_same_weights, lora
from trainer_jobs import ARGUMENTS, assert_on_our_engine, assert_same_log, job, stored_model

CONFIG = f"--config_file={Path(trl.__file__).parent / 'accelerate_configs' / 'fsdp2.yaml'}"
PROMPTS = [f"{number} times {number % 5} is" for number in range(24)]
ANSWERS = [f" {number * (number % 5)}." for number in range(24)]
METHODS = {
    "SFT": {"prompt": PROMPTS, "completion": ANSWERS},
    "DPO": {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": [" no idea."] * 24},
}
each_method = pytest.mark.parametrize("method", METHODS)
with_and_without_lora = pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def trained(method, make_model, folder, checkpoint=None, arguments=(), **options):
    args = getattr(trl, f"{method}Config")(str(folder), **ARGUMENTS | dict(arguments))
    torch.manual_seed(0)
    examples = datasets.Dataset.from_dict(METHODS[method])
    trainer = getattr(trl, f"{method}Trainer")(
        make_model(), args=args, train_dataset=examples, **options
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(str(folder / "export"))
    dist.barrier()
    return trainer


def check(trainer, plain, source, folder):
    assert_on_our_engine(trainer.model)
    assert_same_log(trainer.state.log_history, plain.state.log_history)
    assert_same_weights(trainer.model, plain.model)
    if isinstance(plain.model, peft.PeftModel):
        exported = peft.PeftModel.from_pretrained(load(source), folder / "export")
    else:
        exported = load(folder / "export")
    assert_same_weights(exported, plain.model)


@each_method
@with_and_without_lora
@on_ranks()
def test_the_default_config_trains_resumes_and_exports(method, adapter, tmp_path):
    source, run = stored_model(tmp_path), tmp_path / "run"

    def train(*where):
        config = lora() if adapter else None
        return trained(method, lambda: load(source), *where, peft_config=config)

    with job():
        plain = train(tmp_path / "plain")
    for checkpoint in (None, str(run / "checkpoint-2")):
        with job(CONFIG, "--mixed_precision=no"):
            trainer = train(run, checkpoint)
        check(trainer, plain, source, run)


@each_method
@with_and_without_lora
@on_ranks()
def test_a_model_from_the_adapter_trains_resumes_and_exports(method, adapter, tmp_path):
    source, run = stored_model(tmp_path), tmp_path / "run"

    def unsharded():
        return peft.get_peft_model(load(source), lora()) if adapter else load(source)

    def sharded():
        return huggingface.load_sharded(source, peft_config=lora() if adapter else None)

    with job():
        plain = trained(method, unsharded, tmp_path / "plain")
    for checkpoint in (None, str(run / "checkpoint-2")):
        with job():
            trainer = trained(method, sharded, run, checkpoint)
        check(trainer, plain, source, run)


def run_example(*arguments):
    # The example would end the process group, which later tests need.
    with job(), mock.patch("accelerate.Accelerator.end_training"):
        trl_sft.main(arguments)


def test_accelerate_launches_the_example_with_the_config_unchanged(tmp_path, monkeypatch):
    source = ranks(2).run(stored_model, tmp_path)[0]
    text = tmp_path / "text"
    text.write_text("\n\n".join(map(str.__add__, PROMPTS, ANSWERS)))
    ranks(2).run(run_example, source, str(text), str(tmp_path / "plain"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free.getsockname()[1]}"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    launch = ["accelerate", "launch", CONFIG, "--num_processes=2", *address]
    script = [accelerate_on_cpu.__file__, trl_sft.__file__, source, text, tmp_path / "run"]
    command = [*launch, "-m", "mfsdp_fsdp2", "run", *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "switched to mfsdp's engine" in done.stderr
    ours, plain = (
        transformers.TrainerState.load_from_json(tmp_path / name / "trainer_state.json")
        for name in ("run", "plain")
    )
    # The config casts all weights to bf16, where the unsharded run only autocasts.
    assert_same_log(ours.log_history, plain.log_history, ["loss"], rel=2e-3)
    assert_same_log(ours.log_history, plain.log_history, ["grad_norm"], rel=3e-2)
