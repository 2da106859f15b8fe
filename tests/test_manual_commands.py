"""The manual's commands run, or where they need other hardware, name things that exist."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import manual
import pytest
from mfsdp_comm._cli import main as comm_command
from test_run_command import HELPER, SCRIPT

NEEDS_A_CLUSTER = re.compile(r"--nproc-per-node 8")
LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def commands():
    """Each command, and the output that the manual shows for it."""
    for block in manual.blocks("sh", "bash", "console"):
        lines = re.sub(r"\\\n\s*", "", block.text).splitlines()
        if block.language == "console":
            yield pytest.param(lines[0].removeprefix("$ "), lines[1:], id=str(block))
        elif lines[0].endswith("() {"):
            yield pytest.param(lines[1].replace(' "$@"', ""), [], id=str(block))
        else:
            for number, line in enumerate(lines):
                for command in line.split(" && "):
                    yield pytest.param(command, [], id=f"{block}+{number}")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder that looks like a clone, but in which commands overwrite nothing of ours."""
    for name in ("packages", "examples"):
        (tmp_path / name).symlink_to(manual.ROOT / name)
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def run(command):
    words = shlex.split(command.replace("--standalone", LOOPBACK), comments=True)
    done = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    from mfsdp_fsdp2._cli import main

    parser = pytest.importorskip("accelerate.commands.launch").launch_command_parser()
    launch = parser.parse_args(words[2:])
    assert launch.module and launch.training_script == "mfsdp_fsdp2"
    name, *options = launch.training_script_args
    assert main.get_command(None, name).make_context(name, options).params["script"].endswith(".py")


def run_lora_example(command):
    pytest.importorskip("transformers")
    import peft
    from tiny_transformers import build, byte_tokenizer

    for part in (build(vocab_size=257), byte_tokenizer()):
        part.save_pretrained(manual.HUB_MODEL)  # A folder of that name comes before the Hub.
    Path("notes.txt").write_text("Crows remember faces. " * 30)
    run(command)
    tuned = peft.PeftModel.from_pretrained(build(vocab_size=257), "adapter")
    assert all(weight.any() for name, weight in tuned.named_parameters() if "lora_B" in name)


def run_unmodified_script(command):
    Path("train.py").write_text(SCRIPT)
    Path("beside_the_script.py").write_text(HELPER)
    run(command)
    assert "mfsdp_fsdp2" in json.loads(Path("rank1.json").read_text())["gathers"]


@pytest.mark.parametrize("command, shown", list(commands()))
def test_command(command, shown, clone):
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
    elif "mfsdp-fsdp2 run" in command:
        run_unmodified_script(command)
    else:
        printed = run(command).splitlines()
        assert printed
        assert [line for line in shown if line not in printed] == []


def test_the_communication_layers_example(clone):
    example = manual.find("packages/mfsdp-comm/README.md", "init_process_group")
    Path("example.py").write_text(example.text)
    printed = run("torchrun --standalone --nproc-per-node 2 example.py")
    assert printed.count("tensor([0., 0., 0., 0., 1., 1., 1., 1.])") == 2


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert anchor in anchors, target
