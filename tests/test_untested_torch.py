"""On a torch newer than any tested, a package warns once, or names what it misses."""

import ast
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from mfsdp_comm import torch_support
from torch.torch_version import TorchVersion

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["mfsdp-comm", "mfsdp-fsdp2", "mfsdp-reshard"]
LATER = "3.0.0a0+git1234"
# One is used only with torch 2.11. The other holds the benchmark's fake process group.
NOT_NEEDED_LATER = {"_push_on_torch_dispatch_stack", "_internal"}
NOT_TORCH = ("self", "sys")


def compat_file(package):
    source = ROOT / "packages" / package / "src" / package.replace("-", "_")
    return source / ("_compat/__init__.py" if package == "mfsdp-fsdp2" else "_compat.py")


def compat_files(package):
    first = compat_file(package)
    return sorted(first.parent.glob("*.py")) if first.name == "__init__.py" else [first]


def required_names(package):
    return re.search(r'require_names\(.*?"""(.*?)"""', compat_file(package).read_text(), re.S)[1]


@pytest.fixture
def pretend(monkeypatch):
    for package in PACKAGES:
        importlib.import_module(package.replace("-", "_"))
    torch_support._warn_once.cache_clear()
    return lambda version: monkeypatch.setattr(torch, "__version__", TorchVersion(version))


def test_no_package_caps_torch():
    found = [
        requirement
        for path in ROOT.glob("packages/*/pyproject.toml")
        for requirement in re.findall(r'"(torch[<>=~!][^"]*)"', path.read_text())
    ]
    # The second is in the extra for TorchTitan, which needs it.
    assert len(found) >= len(PACKAGES) and set(found) == {"torch>=2.11", "torch>=2.15"}


def test_the_newest_tested_release_is_the_one_that_ci_runs():
    pin = re.search(r"torch==(\d+)\.(\d+)", (ROOT / "requirements-newest-torch.txt").read_text())
    assert tuple(map(int, pin.groups())) == torch_support._NEWEST_TESTED


def test_a_later_patch_release_is_taken_as_tested(pretend):
    pretend("{}.{}.9+cu130".format(*torch_support._NEWEST_TESTED))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch_support.require_names("mfsdp-comm", "torch._absent")


@pytest.mark.parametrize("name", ["torch._absent.name", "torch.nn.Module()._absent"])
def test_missing_modules_and_instance_attributes(name, pretend):
    pretend(LATER)
    with pytest.raises(ImportError, match=rf"^mine needs {re.escape(name)}, which"):
        torch_support.require_names("mine", f"torch.nn.Module()._modules {name}")


@pytest.mark.parametrize(
    "package, name",
    [
        ("mfsdp-comm", "torch._C._distributed_c10d.TCPStore"),
        ("mfsdp-comm", "torch.distributed.distributed_c10d._get_process_group_store"),
        ("mfsdp-fsdp2", "torch._compile._disable_dynamo"),
        ("mfsdp-fsdp2", "torch._C._storage_address"),
        ("mfsdp-reshard", "torch.distributed.tensor.placement_types._StridedShard"),
    ],
)
def test_a_missing_name_is_refused_with_the_cure(package, name, pretend, monkeypatch):
    pretend(LATER)
    owner, _, attribute = name.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)
    message = rf"^{package} needs .*{name}.*torch 3\.0\.0a0.*pip install 'torch==2\.\d+\.\*'"
    with pytest.raises(ImportError, match=message):
        runpy.run_path(compat_file(package))


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="lacks names that later releases have")
def test_real_imports_refuse_or_warn_once():
    program = f"""
import importlib, warnings, torch, torch.distributed.fsdp
torch.__version__ = torch.torch_version.TorchVersion({LATER!r})
warnings.filterwarnings("always", "mfsdp")
kept = torch._foreach_copy_
del torch._foreach_copy_
for package in ("mfsdp_fsdp2", "mfsdp_reshard"):
    try:
        importlib.import_module(package)
    except ImportError as error:
        print(error)
torch._foreach_copy_ = kept
import mfsdp_fsdp2, mfsdp_reshard
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"(\S+) needs torch\._foreach_copy_, which", run.stdout) == PACKAGES[1:]
    assert run.stderr.count(f"mfsdp has not been tested with torch {LATER}") == 1


@pytest.mark.parametrize("package", PACKAGES)
def test_every_private_name_in_use_is_probed(package):
    source = "\n".join(path.read_text() for path in compat_files(package))
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in NOT_TORCH:
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(node.module.split("."), (alias.name for alias in node.names))
    private = {name for name in used if re.match(r"_(?!_|mfsdp)", name)}
    at_first_use = re.findall(r'(?:_STOCK_\w+ = |_require_attributes\(\w+, )"+([^"]*)"', source)
    probed = re.findall(r"\w+", " ".join([required_names(package), *at_first_use]))
    assert private - NOT_NEEDED_LATER <= set(probed), "Add them to the call of require_names."
