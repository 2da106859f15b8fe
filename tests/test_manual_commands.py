"""The manual's commands run, or where they need other hardware, name things that exist."""

import functools
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import manual
import manual_scenes
import pytest
from mfsdp_comm import bench_support
from mfsdp_comm._cli import main as comm_command

NEEDS_A_CLUSTER = re.compile(r"--nproc-per-node 8")
FUNCTION = re.compile(r'^(\w+)\(\) {\n\s*(.*) "\$@"\n}$', re.MULTILINE)
ON_LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"

manual_scenes.load()


def with_functions_expanded(text):
    for name, body in FUNCTION.findall(text):
        text = text.replace(f"\n{name} ", f"\n{body} ")
    return FUNCTION.sub("", text)


def commands():
    """Each command with its page, and the output that the manual shows for it."""
    for block in manual.blocks(*manual.SHELL):
        text = re.sub(r"\\\n\s*", "", block.text)
        if block.language == "console":
            assert text.startswith("$ "), f"{block} does not start with a command."
            found = [each.splitlines() for each in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
        else:
            lines = with_functions_expanded(text).replace(" && ", "\n").splitlines()
            found = [[line] for line in lines if shlex.split(line, comments=True)]
        for number, (command, *shown) in enumerate(found):
            yield pytest.param(block.page, command, shown, id=f"{block}+{number}")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder that looks like a clone, but in which commands overwrite nothing of ours."""
    for name in ("packages", "examples"):
        (tmp_path / name).symlink_to(manual.ROOT / name)
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", bench_support.LOOPBACK)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def run(command):
    words = shlex.split(command.replace("--standalone", ON_LOOPBACK), comments=True)
    done = subprocess.run(["env", *words], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done


def check_nox(words):
    from demo.options import parse_options

    assert f"\ndef {words[2]}(session" in (manual.ROOT / "noxfile.py").read_text("utf-8")
    if words[2] == "demo" and "--help" not in words:
        parse_options(words[4:])


def check_pip(words):
    """`./nox -s packaging` does the installing."""
    for requirement in words[2:]:
        folder, _, extra = requirement.split("subdirectory=")[-1].rstrip("]").partition("[")
        if "mfsdp" in folder:
            assert "/" in folder, "A bare name would be looked up on PyPI."
            assert (manual.ROOT / folder / "pyproject.toml").exists()
            assert not extra or extra in metadata(Path(folder).name).get_all("Provides-Extra")


def check_cluster_command(words):
    from mfsdp_comm._registry import choices
    from torch.distributed.run import get_args_parser

    start = words.index("torchrun")
    for setting in words[:start]:
        assert setting.removeprefix("MFSDP_BACKEND=") in choices()
    launch = get_args_parser().parse_args(words[start + 1 :])
    if launch.training_script in ("mfsdp-comm", "mfsdp_comm"):
        name, *options = launch.training_script_args
        assert (
            comm_command.commands[name].make_context(name, options).params["backend"] in choices()
        )


def check_accelerate_command(words):
    """`./nox -s trainers` does the launching."""
    from accelerate.commands.launch import launch_command_parser
    from mfsdp_fsdp2._cli import main

    launch = launch_command_parser().parse_args(words[2:])
    assert launch.module and launch.training_script == "mfsdp_fsdp2"
    name, *options = launch.training_script_args
    assert main.get_command(None, name).make_context(name, options).params["script"].endswith(".py")


def run_lora_example(command):
    import peft
    from tiny_transformers import build, byte_tokenizer

    for part in (build(vocab_size=257), byte_tokenizer()):
        part.save_pretrained(manual.HUB_MODEL)  # A folder of that name comes before the Hub.
    Path("notes.txt").write_text("Crows remember faces. " * 30)
    run(command)
    tuned = peft.PeftModel.from_pretrained(build(vocab_size=257), "adapter")
    assert all(weight.any() for name, weight in tuned.named_parameters() if "lora_B" in name)


def first_script_on_fsdp2():
    """The first script, with the README's one-line change undone."""
    (change,) = (each for each in manual.blocks("diff") if each.page == "README.md")
    before, after = (line[1:] for line in change.text.splitlines())
    assert after in manual.first_script().text
    return manual.first_script().text.replace(after, before)


def losses_of(done):
    return [float(each) for each in re.findall(r"loss (\S+)", done.stdout)]


@functools.cache
def losses_on_fsdp2():
    Path("on_fsdp2.py").write_text(first_script_on_fsdp2())
    losses = losses_of(run("torchrun --standalone --nproc-per-node 2 on_fsdp2.py"))
    assert losses[-1] < losses[0]
    return losses


def run_first_script(command):
    switches = "mfsdp-fsdp2 run" in command
    Path("train.py").write_text(first_script_on_fsdp2() if switches else manual.first_script().text)
    done = run(command)
    assert losses_of(done) == pytest.approx(losses_on_fsdp2(), abs=1.5e-4)  # The last digit.
    assert ("switched to mfsdp's engine" in done.stderr) == switches


@pytest.mark.parametrize("page, command, shown", list(commands()))
def test_command(page, command, shown, clone):
    if manual_scenes.runs_elsewhere(page, command):
        return
    words = shlex.split(command, comments=True)
    if words[0] == "./nox":
        check_nox(words)
    elif words[0] == "pip":
        check_pip(words)
    elif words[0] == "pytest":
        assert (Path(words[1]) / "tests").is_dir()
    elif NEEDS_A_CLUSTER.search(command):
        check_cluster_command(words)
    elif words[0] == "accelerate":
        check_accelerate_command(words)
    elif "huggingface_lora.py" in command:
        run_lora_example(command)
    elif "train.py" in words:
        run_first_script(command)
    else:
        printed = run(command).stdout.splitlines()
        assert printed
        assert [line for line in shown if line not in printed] == []


def test_the_communication_layers_example(clone):
    example = manual.find("packages/mfsdp-comm/README.md", "init_process_group")
    Path("example.py").write_text(example.text)
    printed = run("torchrun --standalone --nproc-per-node 2 example.py").stdout
    assert printed.count("tensor([0., 0., 0., 0., 1., 1., 1., 1.])") == 2
