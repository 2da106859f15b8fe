"""Builds every package and installs it outside the checkout. Run by `./nox -s packaging`."""

import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from clean_environment import CleanEnvironment, run
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytestmark = pytest.mark.timeout(1800)

ROOT = Path(__file__).resolve().parent.parent
GIT = shutil.which("git")
_COMM = ["mfsdp-layout", "mfsdp-comm"]
# The layers below each package, and the file of its tests that every run includes.
PACKAGES = {
    "mfsdp-layout": ([], "test_layout_json.py"),
    "mfsdp-comm": (["mfsdp-layout"], "test_backend_arguments.py"),
    "mfsdp-comm-mori": (_COMM, "test_mori_planning.py"),
    "mfsdp-comm-nccl": (_COMM, "test_nccl_environment.py"),
    "mfsdp-fsdp2": (_COMM, "test_fused_accumulation.py"),
    "mfsdp-reshard": (_COMM, "test_planner_properties.py"),
}
OPEN_NCCL = """
import mfsdp_comm, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
try:
    mfsdp_comm.open_backend("nccl", device="cpu")
except Exception as error:
    print(type(error).__name__, error)
"""


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def build(folder, target, destination):
    run(sys.executable, "-m", "hatchling", "build", "-t", target, "-d", destination, cwd=folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    for name in run(GIT, "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run(GIT, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def unpacked(source, tmp_path_factory):
    """Each package's sdist, unpacked."""
    folder = tmp_path_factory.mktemp("sdists")
    for name in PACKAGES:
        build(source / "packages" / name, "sdist", folder / name)
        with tarfile.open(next((folder / name).glob("*.tar.gz"))) as archive:
            archive.extractall(folder / name, filter="data")
    return {name: next((folder / name).glob("*/PKG-INFO")).parent for name in PACKAGES}


@pytest.fixture(scope="module")
def wheels(unpacked, tmp_path_factory):
    """Built from the sdists, so that a file missing from one shows."""
    folder = tmp_path_factory.mktemp("wheels")
    for sdist in unpacked.values():
        build(sdist, "wheel", folder)
    return folder


def environment_for(folder, *names):
    environment = CleanEnvironment(folder / "environment")
    for name in names:
        environment.link(*project(ROOT / "packages" / name)["dependencies"])
    return environment


def test_every_package_is_covered():
    assert {path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")} == set(PACKAGES)


@pytest.mark.parametrize("name", PACKAGES)
def test_a_layer_installs_alone_and_passes_its_tests(name, unpacked, wheels, tmp_path, request):
    below, sample = PACKAGES[name]
    module = name.replace("-", "_")
    with zipfile.ZipFile(next(wheels.glob(f"{module}-*.whl"))) as wheel:
        assert f"{module}/py.typed" in wheel.namelist()
        assert any(each.endswith("/LICENSE") for each in wheel.namelist())

    environment = environment_for(tmp_path, *below, name)
    environment.install("--find-links", wheels, name)
    assert environment.layers() == {*below, name}
    assert ("torch" in environment.versions()) == (name != "mfsdp-layout")
    # Before pytest's own dependencies can hide a missing one.
    for command in project(unpacked[name]).get("scripts", ()):
        assert "Usage:" in run(environment.bin / command, "--help", cwd=tmp_path)

    environment.link("pytest", "pytest-timeout", "hypothesis")
    sdist = shutil.copytree(unpacked[name], tmp_path / "sdist")
    shutil.rmtree(sdist / "src")  # so that only the installed code can be tested
    # All files are imported even when only one runs.
    chosen = [] if request.config.getoption("--whole-suites") else ["-k", sample]
    environment.python("-m", "pytest", "-q", "--timeout=300", "tests", *chosen, cwd=sdist)


@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_the_installed_product_runs_the_demo(origin, source, wheels, tmp_path):
    environment = environment_for(tmp_path, *PACKAGES)
    if origin == "wheels":
        environment.install(*wheels.glob("*.whl"))
    else:
        environment.link("hatchling", "chardet")
        environment.install("--no-build-isolation", f"git+{source.as_uri()}")
    assert environment.layers() == set(PACKAGES)
    examples = shutil.copytree(source / "examples", tmp_path / "examples")
    small = ["--steps", 6, "--batch-size", 4, "--context", 16, "--sample", 2]
    output = environment.python(examples / "train.py", *small)
    losses = [float(each) for each in re.findall(r"loss +(\d+\.\d+)", output)]
    assert len(losses) > 1, output
    assert losses[-1] < losses[0], output


def rebuild_comm(source, folder, version, interface_step):
    """A later release of mfsdp-comm. Returns the folder of its wheel."""
    package = shutil.copytree(source / "packages" / "mfsdp-comm", folder / version)
    substitute(package / "pyproject.toml", r'(?m)^version = ".*"', f'version = "{version}"')
    backend = package / "src" / "mfsdp_comm" / "_backend.py"
    substitute(backend, r"(?m)^INTERFACE_VERSION = \d+", rf"\g<0> + {interface_step}")
    build(package, "wheel", package / "dist")
    return package / "dist"


def substitute(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count == 1
    path.write_text(text)


def test_comm_is_upgraded_under_a_pinned_backend(source, wheels, tmp_path):
    now = Version(project(source / "packages" / "mfsdp-comm")["version"])
    compatible = f"{now.major}.{now.minor}.{now.micro + 1}"
    breaking = f"{now.major + 1}.0.0" if now.major else f"0.{now.minor + 1}.0"
    pin = f"mfsdp-comm-nccl=={project(source / 'packages' / 'mfsdp-comm-nccl')['version']}"
    environment = environment_for(tmp_path, *_COMM, "mfsdp-comm-nccl")
    environment.install("--find-links", wheels, pin)
    versions, answer = environment.versions(), environment.python("-c", OPEN_NCCL)
    # Without a GPU, the furthest it gets is the backend's own refusal.
    assert re.search("GPU|CUDA|cuda", answer), answer
    assert "interface_version" not in answer

    releases = [
        f"--find-links={rebuild_comm(source, tmp_path, compatible, interface_step=0)}",
        f"--find-links={rebuild_comm(source, tmp_path, breaking, interface_step=1)}",
        f"--find-links={wheels}",
    ]
    environment.install(*releases, "--upgrade", "mfsdp-comm", pin)
    assert environment.versions() == versions | {"mfsdp-comm": compatible}
    assert environment.python("-c", OPEN_NCCL) == answer

    refusal = environment.install(*releases, f"mfsdp-comm=={breaking}", pin, succeeds=False)
    assert "conflicting dependencies" in refusal
    environment.install(*releases, "--no-deps", f"mfsdp-comm=={breaking}")
    mismatch = r"SelectionError .*declares interface_version \d+, but this mfsdp-comm has version"
    assert re.search(mismatch, environment.python("-c", OPEN_NCCL), re.DOTALL)
