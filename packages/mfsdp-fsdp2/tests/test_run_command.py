"""`mfsdp-fsdp2 run` and `enable`, on a script that knows only torch."""

import functools
import inspect
import json
import os
import subprocess
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest
from click.testing import CliRunner
from fsdp_harness import Twins
from mfsdp_comm.bench_support import LOOPBACK
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import enable
from mfsdp_fsdp2._cli import main
from mfsdp_fsdp2._state.unit import units_in
from torch import nn
from torch.distributed import fsdp

SCRIPT = """
import copy, json, sys
import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard as by_its_old_name
from torch.distributed.fsdp import FSDPModule, fully_shard
from beside_the_script import build

if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    rank, model = dist.get_rank(), build()
    plain = copy.deepcopy(model)
    by_its_old_name(model[0])
    fully_shard([model[1], model[2]])
    fully_shard(model)
    batches = torch.randn(2, 4, 6)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    for _ in range(3):
        model(batches[rank]).square().mean().backward()
        plain(batches).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.full_tensor(), theirs)
    if type(model).unshard is FSDPModule.unshard:
        gathers = type(model[0]._get_fsdp_state()._fsdp_param_group._all_gather_comm).__module__
    else:
        gathers = type(model[0].weight).__module__
    with open(f"rank{rank}.json", "w") as file:
        json.dump({"arguments": sys.argv[1:], "gathers": gathers}, file)
    dist.barrier()
    sys.exit(0)
"""
HELPER = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(4)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "job.py").write_text(SCRIPT)
    (tmp_path / "scripts" / "beside_the_script.py").write_text(HELPER)
    monkeypatch.chdir(tmp_path)


def invoke(*arguments):
    result = CliRunner().invoke(main, ["run", *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def on_fresh_ranks(*arguments, size=2):
    """The command changes torch for the rest of its process's life."""
    with RankPool(size) as pool:
        return pool.run(invoke, *arguments)


def findings():
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]


def test_under_torchrun_the_script_trains_on_our_engine():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "mfsdp_fsdp2", "run", "--backend=torch"]
    arguments = ["--backend", "mine", "--help"]
    finished = subprocess.run(
        [*torchrun, *local, *command, "scripts/job.py", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("switched to mfsdp's engine, on the 'torch' backend") == 1
    assert findings() == [{"arguments": arguments, "gathers": "mfsdp_fsdp2._tensor.tensor"}] * 2


def test_the_backend_can_be_attached_to_stock_fsdp2_in_a_module(monkeypatch):
    monkeypatch.setenv("FSDP_ALL_GATHER_BACKEND", "torch")
    monkeypatch.chdir("scripts")
    first, second = on_fresh_ranks("--engine", "torch", "-m", "job")
    assert first[0] == second[0] == 0
    assert "now gathers and reduces on the 'torch' backend" in first[1]
    assert "mfsdp:" not in second[1]
    assert {each["gathers"] for each in findings()} == {"mfsdp_fsdp2._attach.collectives"}


@pytest.mark.parametrize(
    "script, code, words",
    [
        ("", 1, "never called torch.distributed.fsdp.fully_shard"),
        ("raise SystemExit(0)", 1, "never called torch.distributed.fsdp.fully_shard"),
        ("raise SystemExit(7)", 7, ""),
        ("raise EOFError('cut short')", 1, "EOFError: cut short"),
        (
            "import torch.distributed.fsdp\n"
            "torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 2))",
            1,
            "no sharded module ran",
        ),
    ],
)
def test_a_script_that_fails_or_shards_nothing_fails(script, code, words):
    Path("other.py").write_text(script)
    [(actual, output)] = on_fresh_ranks("--engine", "torch", "other.py", size=1)
    assert actual == code
    assert words in output


def test_a_missing_script_is_named():
    code, output = invoke("nowhere.py")
    assert code == 2
    assert "'nowhere.py' is not a file" in output


LIBRARY = """
from torch.distributed.fsdp import fully_shard as wrap

def shard(model):
    for block in model.blocks:
        wrap(block)
    wrap(model)
"""


def enable_after_the_imports():
    library = sys.modules["library"] = types.ModuleType("library")
    exec(LIBRARY, vars(library))
    pickled = {"enable": enable}  # the globals of a function that Ray has sent
    exec(LIBRARY, pickled)
    stock = fsdp.fully_shard
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        exec("enable(backend='torch')", pickled)
        replacement = fsdp.fully_shard
        enable()
    assert fsdp.fully_shard is replacement is not stock
    for shard in (library.shard, pickled["shard"]):
        model = Twins(shard=shard).train().model
        assert units_in(model)[0].mesh.backend.name == "torch"
        assert fsdp.fully_shard.state(model) is stock.state(model)
    enable(engine="torch")
    model = Twins(shard=library.shard).train().model
    group = fsdp.fully_shard.state(model)._fsdp_param_group
    assert type(group._all_gather_comm).__module__ == "mfsdp_fsdp2._attach.collectives"


def patch_fsdp2():
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param, _fsdp_state
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    def wrapped(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    # As axolotl does it: the method's source is edited and run again.
    source = textwrap.dedent(inspect.getsource(_fsdp_param.FSDPParam.init_unsharded_param))
    edited = {}
    exec(source, vars(_fsdp_param), edited)
    _fsdp_param.FSDPParam.init_unsharded_param = edited["init_unsharded_param"]
    with pytest.warns(UserWarning, match=r"FSDP2's FSDPParam\.init_unsharded_param\. .*no effect"):
        enable()

    FSDPParamGroup.unshard = wrapped(FSDPParamGroup.unshard)
    _fsdp_state.FSDPState._lazy_init = functools.partialmethod(lambda self: None)
    _fsdp_collectives.foreach_reduce = wrapped(_fsdp_collectives.foreach_reduce)
    names = "_fsdp_collectives.foreach_reduce, FSDPParamGroup.unshard, FSDPState._lazy_init"
    with pytest.warns(UserWarning, match=rf"FSDP2's {names}\. ") as caught:
        for _ in range(2):
            fsdp.fully_shard(nn.Linear(2, 2))
    assert len(caught) == 1


@pytest.mark.parametrize("scenario", [enable_after_the_imports, patch_fsdp2])
def test_enable(scenario):
    with RankPool(2, timeout=180) as pool:
        pool.run(scenario)


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"engine": "ddp"}, "not 'ddp'"),
        ({"placement": "odd"}, "not 'odd'"),
        ({"engine": "torch", "placement": "rows"}, "always cuts even chunks"),
    ],
)
def test_bad_settings_switch_nothing(settings, words):
    stock = fsdp.fully_shard
    with pytest.raises(ValueError, match=words):
        enable(**settings)
    assert fsdp.fully_shard is stock
