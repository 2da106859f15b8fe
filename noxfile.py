"""Development tasks. `./nox --list` shows them; `./nox -s NAME -- ARGUMENTS` runs one.

The sessions share two environments, because installing torch takes most of the set-up time.
Each adds only what it needs. Most use .nox/dev, with the versions in constraints.txt. Those that
need the newest torch or Python 3.12 use .nox/newest, with those in requirements-newest-torch.txt.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import nox


@dataclass(frozen=True)
class Environment:
    folder: Path
    pins: Path
    python: str | None = None  # A release, or the interpreter that runs nox.

    @property
    def bin(self) -> Path:
        return self.folder / "bin"


ROOT = Path(__file__).resolve().parent
CONSTRAINTS = ROOT / "constraints.txt"
DEV = Environment(ROOT / ".nox" / "dev", CONSTRAINTS)
# Megatron-Core 0.17 and later need Python 3.12.
NEWEST = Environment(ROOT / ".nox" / "newest", ROOT / "requirements-newest-torch.txt", "3.12")
BIN = DEV.bin
PROBES = ROOT / "tests" / "gpu_probes"
# These start many processes, so only `bench_tests` runs them, and CI leaves that out.
BENCHMARK_LAUNCHES = ROOT / "tests" / "test_bench_launch.py"
BENCHMARK_REHEARSALS = ROOT / "tests" / "device" / "test_device_benchmarks.py"
# These mostly wait for programs to start, so `end_to_end` runs them and `tests` does not.
END_TO_END = [
    ROOT / "packages" / "mfsdp-fsdp2" / "tests" / "test_bench.py",
    ROOT / "packages" / "mfsdp-fsdp2" / "tests" / "test_run_command.py",
    ROOT / "packages" / "mfsdp-reshard" / "tests" / "test_reshard_command.py",
    *(
        ROOT / "tests" / f"test_{name}.py"
        for name in (
            "checked_pretrained",
            "command_imports",
            "demo",
            "demo_checkpoints",
            "fine_tuning",
            "huggingface",
            "huggingface_saves",
            "manual_commands",
            "manual_python",
            "plan_with_transformers",
            "reshard_two_hosts",
            "two_hosts",
            "untested_torch",
        )
    ),
]
# What FSDP2's users combine it with. `interop` runs these, to keep `tests` under ten minutes.
INTEROP = [
    ROOT / "packages" / "mfsdp-fsdp2" / "tests" / f"test_{name}.py"
    for name in ("borrowed_placements", "even_chunks", "fsdp2_state", "pipelines", "subclasses")
]
# These kill ranks, wait for timeouts or parse huge files. `faults` runs them, for the same reason.
FAULTS = [
    ROOT / "tests" / "test_reshard_under_faults.py",
    *(
        ROOT / "packages" / f"mfsdp-{package}" / "tests" / f"test_{name}.py"
        for package, name in (
            ("comm", "backend_faults"),
            ("fsdp2", "engine_faults"),
            ("fsdp2", "interrupted_exports"),
            ("fsdp2", "interruptions"),
            ("layout", "layout_limits"),
            ("reshard", "outboxes"),
            ("reshard", "transfer_faults"),
        )
    ),
]
OPERATORS = ROOT / "tests" / "test_operators.py"
# These try many operators, programs, sizes or steps. `sweeps` runs them.
SWEEPS = [
    OPERATORS,
    ROOT / "packages" / "mfsdp-fsdp2" / "tests" / "test_random_programs.py",
    ROOT / "packages" / "mfsdp-fsdp2" / "tests" / "test_zero_copy.py",
    ROOT / "packages" / "mfsdp-layout" / "tests" / "test_layout_advice.py",
    ROOT / "tests" / "test_coordination_growth.py",
    ROOT / "tests" / "test_memory_estimate.py",
]
INTERRUPTIONS = ROOT / "tests" / "test_ctrl_c_at_each_line.py"
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
OTHER_TORCH_RELEASES = ["2.11", "2.12", "2.14", "2.15", "2.16"]
MEGATRON_RELEASES = {
    version.rpartition(".")[0]: version
    for version in ("0.16.1", "0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")
}

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "none"


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, except those of the other sessions. Arguments go to pytest."""
    prepare_tests(session)
    session.env["MFSDP_TEST_MORI_WHEEL"] = str(download_mori(session))
    elsewhere = (BENCHMARK_LAUNCHES, INTERRUPTIONS, *END_TO_END, *INTEROP, *FAULTS, *SWEEPS)
    session.run(BIN / "pytest", *(f"--ignore={path}" for path in elsewhere), *session.posargs)


@nox.session
def interop(session: nox.Session) -> None:
    """Test even shards, tensor subclasses, pipelines and `replicate`. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *INTEROP, *session.posargs)


@nox.session
def faults(session: nox.Session) -> None:
    """Test dying ranks, signals, full disks and damaged files. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *FAULTS, *session.posargs)


@nox.session
def sweeps(session: nox.Session) -> None:
    """Test random programs, operators, plans and the growth of memory. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *SWEEPS, *session.posargs)


@nox.session
def end_to_end(session: nox.Session) -> None:
    """Test the manual, commands, the demo, Hugging Face and two hosts. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *END_TO_END, *session.posargs)


@nox.session
def recovery(session: nox.Session) -> None:
    """Test snapshots, and jobs that lose ranks and hosts. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *(session.posargs or ["tests/recovery"]))


@nox.session
def weight_sync(session: nox.Session) -> None:
    """Test `WeightSync` with real models and between two jobs. Arguments go to pytest."""
    prepare_tests(session)
    session.run(BIN / "pytest", *(session.posargs or ["tests/weight_sync"]))


@nox.session
def interruptions(session: nox.Session) -> None:
    """Raise KeyboardInterrupt at each line of the engine in turn. Arguments go to pytest."""
    prepare(session, "pytest", "pytest-timeout")
    session.run(BIN / "pytest", INTERRUPTIONS, *session.posargs)


@nox.session
def operators(session: nox.Session) -> None:
    """Try all of torch's operator samples on sharded tensors. Takes hours; `sweeps` tries a few."""
    prepare(session, "pytest", "pytest-timeout", "expecttest")
    session.env["MFSDP_TEST_SAMPLES"] = os.environ.get("MFSDP_TEST_SAMPLES", "all")
    session.run(BIN / "pytest", OPERATORS, *session.posargs)


def prepare_tests(session: nox.Session) -> None:
    libraries = ["transformers", "peft", "accelerate", "torchao", "chardet", "expecttest"]
    prepare(session, "pytest", "pytest-timeout", "hypothesis", *libraries)


@nox.session
def bench_tests(session: nox.Session) -> None:
    """Start each benchmark alone and under torchrun, on CPU and simulated. Needs a compiler."""
    prepare(session, "pytest", "pytest-timeout")
    session.run(BIN / "pytest", BENCHMARK_LAUNCHES, *session.posargs)
    session.env["PYTHONPATH"] = str(ROOT / "tests" / "simulator")
    session.run(BIN / "pytest", BENCHMARK_REHEARSALS, *session.posargs)


@nox.session
def simulated(session: nox.Session) -> None:
    """Test the device path on the simulated GPU. Needs a C++ compiler."""
    prepare(session, "pytest", "pytest-timeout", "transformers", "peft", "chardet")
    session.env["PYTHONPATH"] = str(ROOT / "tests" / "simulator")
    session.env["MFSDP_TEST_MORI_WHEEL"] = str(download_mori(session))
    everything = ["tests/device", f"--ignore={BENCHMARK_REHEARSALS}"]
    session.run(BIN / "pytest", *(session.posargs or everything))


@nox.session
def torchrec(session: nox.Session) -> None:
    """Test resharding against TorchRec. `-- bench ARGUMENTS` runs `mfsdp-reshard bench` with it."""
    prepare(session, "pytest", "pytest-timeout", "tensordict", "torchmetrics", "pyre-extensions")
    # Kept where other sessions do not see it, and without the GPU build that it asks for.
    folder = DEV.folder / "torchrec"
    install(session, "--no-deps", "--upgrade", f"--target={folder}", "torchrec", "fbgemm-gpu-cpu")
    session.env["PYTHONPATH"] = str(folder)
    if session.posargs[:1] == ["bench"]:
        session.run(BIN / "mfsdp-reshard", *session.posargs)
    else:
        session.run(BIN / "pytest", ROOT / "tests" / "test_reshard_torchrec.py", *session.posargs)


@nox.session
def huggingface(session: nox.Session) -> None:
    """Test the Hugging Face adapter alone; `end_to_end` includes it. Arguments go to pytest."""
    prepare_tests(session)
    names = ("huggingface", "huggingface_saves", "checked_pretrained", "fine_tuning")
    files = [ROOT / "tests" / f"test_{name}.py" for name in names]
    session.run(BIN / "pytest", *files, *session.posargs)


@nox.session
def trainers(session: nox.Session) -> None:
    """Test unmodified accelerate, Trainer, TRL and Lightning jobs. Arguments go to pytest."""
    prepare_tests(session)
    tests = ROOT / "tests" / "trainers"

    def test_with(name: str, *arguments: str | Path) -> None:
        folder, pins = DEV.folder / f"trainers-{name}", tests / f"{name}.txt"
        # Without our constraints, which name the newest transformers.
        target = ["--no-deps", "--upgrade", f"--target={folder}", f"--requirement={pins}"]
        install(session, *target, inputs=(pins,), environment=Environment(DEV.folder, pins))
        # The pins hide some of the shared environment's packages, and with them their plugins.
        env = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        session.run(BIN / "pytest", "-p", "pytest_timeout", *arguments, env=env)

    test_with("newest", tests, *session.posargs)
    if not session.posargs:
        # accelerate 1.10 loses the optimizer's state in sharded checkpoints, under FSDP2 too.
        files = [tests / "test_accelerate.py", ROOT / "tests" / "test_huggingface.py"]
        test_with("oldest", *files, "-k", "not SHARDED_STATE_DICT and not torch")


@nox.session
def packaging(session: nox.Session) -> None:
    """Build each package and install it alone. `-- --whole-suites` also runs all its tests."""
    prepare(session, "pytest", "pytest-timeout", "hypothesis", "pip>=22.3", "chardet")
    session.run(BIN / "pytest", ROOT / "release" / "test_packaging.py", *session.posargs)


@nox.session
def api(session: nox.Session) -> None:
    """Fail if the public API of release/api-baseline.txt, or of a tagged release, has broken."""
    prepare(session, "pytest", "pytest-timeout", "griffe")
    session.run(BIN / "pytest", ROOT / "release" / "test_public_api.py", *session.posargs)


@nox.session
def newest_torch(session: nox.Session) -> None:
    """Test the engine on the newest supported torch. Installs gigabytes, and needs Python 3.12."""
    prepare(session, "pytest", "pytest-timeout", "hypothesis", environment=NEWEST)
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or every rank would compile torch again
    everything = ["packages/mfsdp-fsdp2", "tests/test_untested_torch.py"]
    session.run(NEWEST.bin / "pytest", *(session.posargs or everything))


@nox.session(venv_backend="venv", reuse_venv=True)
@nox.parametrize("torch", [nox.param(each, id=each) for each in OTHER_TORCH_RELEASES])
def torch_versions(session: nox.Session, torch: str) -> None:
    """Test the packages on another supported release of torch. Installs gigabytes."""
    run_in_own_environment(session, [f"torch=={torch}.*"], ["packages"])


@nox.session(python=["3.10", "3.13"], venv_backend="venv", reuse_venv=True)
def python_versions(session: nox.Session) -> None:
    """Test the packages on the oldest or newest Python. Installs gigabytes."""
    run_in_own_environment(session, ["--constraint", str(CONSTRAINTS), "torch"], ["packages"])


def run_in_own_environment(session: nox.Session, torch: list[str], tests: list[str]) -> None:
    session.install("--no-compile", *torch, "pytest", "pytest-timeout", "hypothesis")
    session.install(*(f"--editable={package}" for package in PACKAGES))
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or every rank would compile torch again
    session.run("pytest", *(session.posargs or tests))


@nox.session
def torchtitan(session: nox.Session) -> None:
    """Test the TorchTitan adapter with the real Trainer. Needs what `newest_torch` needs."""
    test_framework(session, "torchtitan", NEWEST)


@nox.session
@nox.parametrize("release", [nox.param(each, id=each) for each in MEGATRON_RELEASES])
def megatron(session: nox.Session, release: str) -> None:
    """Test the Megatron-Core adapter with the real GPTModel. Arguments go to pytest."""
    environment = DEV if release == "0.16" else NEWEST
    test_framework(session, "megatron", environment, f"megatron-core=={MEGATRON_RELEASES[release]}")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    # The packages ship test helpers, so their types depend on pytest's.
    prepare(session, "ruff", "mypy", "import-linter", "pytest", "types-tqdm")
    check_that_packages_are_listed(session)
    session.run(BIN / "ruff", "check")
    session.run(BIN / "ruff", "format", "--check")
    session.run(BIN / "mypy", *(package.relative_to(ROOT) / "src" for package in PACKAGES))
    session.run(BIN / "lint-imports", "--no-logo")


@nox.session
def demo(session: nox.Session) -> None:
    """Train a language model on two ranks. `./nox -s demo -- --help` lists the options."""
    names_a_model = any(argument.partition("=")[0] == "--model" for argument in session.posargs)
    prepare(session, "chardet", *(["transformers"] if names_a_model else []))
    session.chdir(session.invoked_from)  # Relative paths are the caller's.
    session.run(BIN / "python", ROOT / "examples" / "train.py", *session.posargs)


@nox.session
def plot(session: nox.Session) -> None:
    """Redraw docs/losses.svg, the demo's loss with each quantization and optimizer option."""
    prepare(session, "matplotlib", "chardet")
    session.run(BIN / "python", ROOT / "examples" / "plot_losses.py", ROOT / "docs" / "losses.svg")


@nox.session
def bench(session: nox.Session) -> None:
    """Compare mfsdp with DDP, ZeRO-3 and stock FSDP2. Arguments go to `mfsdp-fsdp2 bench`."""
    prepare_deepspeed(session)
    session.run(BIN / "mfsdp-fsdp2", "bench", *session.posargs)


@nox.session
def deepspeed(session: nox.Session) -> None:
    """Test that the benchmark's ZeRO-3 trains as DDP does. Arguments go to pytest."""
    prepare_deepspeed(session, "pytest", "pytest-timeout")
    session.run(BIN / "pytest", ROOT / "tests" / "test_bench_deepspeed.py", *session.posargs)


def prepare_deepspeed(session: nox.Session, *requirements: str) -> None:
    """Other sessions must not see it: transformers and accelerate act differently if they do."""
    prepare(session, "psutil", "pydantic", *requirements)
    folder = DEV.folder / "deepspeed"
    session.env.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0")  # Its build compiles nothing.
    packages = ["deepspeed", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]
    install(session, "--no-deps", "--upgrade", f"--target={folder}", *packages)
    session.env["PYTHONPATH"] = str(folder)


@nox.session
def bench_cluster(session: nox.Session) -> None:
    """Compare mfsdp with stock FSDP2 on simulated clusters. `-- --help` lists the options."""
    prepare(session)
    session.env["PYTHONPATH"] = str(ROOT / "tests" / "simulator")
    session.run(BIN / "python", "-m", "cluster_bench", *session.posargs)


@nox.session
def chart(session: nox.Session) -> None:
    """Redraw docs/speed.svg. The argument is a file with the output of `bench -- --json`."""
    if len(session.posargs) != 1:
        session.error("Name the file with the benchmark's JSON: ./nox -s chart -- FILE")
    prepare(session, "matplotlib")
    results = Path(session.invoked_from, session.posargs[0])
    session.run(BIN / "python", ROOT / "examples/plot_speed.py", results, ROOT / "docs/speed.svg")


@nox.session
def nvidia(session: nox.Session) -> None:
    """Probe this machine's NVIDIA GPUs, with its own torch. `-- --help` lists the options."""
    run_on_devices(session, "nvidia")


@nox.session
def amd(session: nox.Session) -> None:
    """Test on this machine's AMD GPUs, with its own torch and MORI. Arguments go to pytest."""
    run_on_devices(session, "amd")


@nox.session
def wheels(session: nox.Session) -> None:
    """Fill wheels/, so that `nvidia` and `amd` need no network. Arguments go to `pip download`."""
    session.run(machines_python(), PROBES / "installing.py", *session.posargs)


def test_framework(
    session: nox.Session, name: str, environment: Environment, *release: str
) -> None:
    """The framework goes where other sessions do not see it, without its GPU dependencies."""
    prepare(session, "pytest", "pytest-timeout", environment=environment)
    folder = environment.folder / session.name.replace("(", "-").rstrip(")")
    pins = ROOT / "tests" / "frameworks" / f"{name}.txt"
    target = ["--no-deps", "--upgrade", f"--target={folder}", f"--requirement={pins}"]
    install(session, *target, *release, inputs=(pins,), environment=environment)
    path = os.pathsep.join(map(str, [folder, pins.parent, ROOT / "tests" / "stand_ins"]))
    # The pins hide some of the shared environment's packages, and with them their plugins.
    env = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tests = pins.with_name(f"test_{name}.py")
    pytest = [environment.bin / "pytest", "-p", "pytest_timeout"]
    session.run(*pytest, tests, *session.posargs, env=env)


def run_on_devices(session: nox.Session, vendor: str) -> None:
    session.chdir(session.invoked_from)  # Relative paths are the caller's.
    session.run(machines_python(), PROBES, "--vendor", vendor, *session.posargs)


def machines_python() -> str:
    return os.environ.get("PYTHON") or "python3"


def download_mori(session: nox.Session) -> Path:
    """MORI's wheel, which tests compare with its stand-in. It is read, never installed."""
    folder = ROOT / ".nox" / f"mori-{digest(CONSTRAINTS.read_bytes())}"
    if not any(folder.glob("*.whl")):
        pip = [BIN / "python", "-m", "pip", "download", "--no-deps", "-c", CONSTRAINTS]
        build = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_39_x86_64"]
        session.run(*pip, *build, "--dest", folder, "amd-mori", silent=True)
    return next(folder.glob("*.whl"))


def prepare(session: nox.Session, *requirements: str, environment: Environment = DEV) -> None:
    """Bring a shared environment up to date with our packages and `requirements`."""
    create_environment(session, environment)
    add = functools.partial(install, session, environment=environment)
    # Torch goes first and alone, so that nothing else gets to choose another build of it.
    add("torch")
    add("numpy", "hatchling", "editables")
    editable = [f"--editable={package}" for package in PACKAGES]
    metadata = tuple(package / "pyproject.toml" for package in PACKAGES)
    add("--no-build-isolation", *editable, inputs=metadata)
    if requirements:
        add(*requirements)
    # Tests start our commands, and torchrun, by name.
    session.env["PATH"] = os.pathsep.join([str(environment.bin), os.environ["PATH"]])


def create_environment(session: nox.Session, environment: Environment) -> None:
    """Start afresh when the interpreter changes or the checkout moves."""
    python = find_python(session, environment.python) if environment.python else sys.executable
    stamp = environment.folder / "stamp"
    wanted = f"{output_of(python, '-c', 'import sys; print(sys.version)')} {ROOT}"
    if not stamp.exists() or stamp.read_text() != wanted:
        session.run(python, "-m", "venv", "--clear", environment.folder)
        stamp.write_text(wanted)


def find_python(session: nox.Session, release: str) -> str:
    name = f"python{release}"
    # pyenv puts a command on the PATH for each of its releases, but only the selected ones run.
    for candidate in (name, *output_of("pyenv", "whence", "--path", name).splitlines()):
        if found := output_of(candidate, "-c", "import ensurepip, sys; print(sys.executable)"):
            return found
    session.error(
        f"This session needs Python {release} with its venv module. Put {name} on the PATH, or "
        f"run `pyenv install {release}`."
    )


def output_of(*command: str) -> str:
    """What `command` prints, or nothing if it is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else ""


def install(
    session: nox.Session,
    *arguments: str,
    inputs: tuple[Path, ...] = (),
    environment: Environment = DEV,
) -> None:
    """Run pip, unless its last run with these arguments saw the same pins and `inputs`."""
    stamp = environment.folder / f"stamp-{digest(' '.join(arguments).encode())}"
    wanted = digest(b"".join(path.read_bytes() for path in (environment.pins, *inputs)))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    # Most of torch and transformers is never imported: let Python compile the rest on first use.
    lazily = [] if sys.dont_write_bytecode else ["--no-compile"]
    pip = [environment.bin / "python", "-m", "pip", "install", "--constraint", environment.pins]
    session.run(*pip, *lazily, *arguments, silent=True)
    stamp.write_text(wanted)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def check_that_packages_are_listed(session: nox.Session) -> None:
    """A package that the root pyproject.toml omits would go uninstalled and unchecked."""
    root = nox.project.load_toml(ROOT / "pyproject.toml")
    installed = {entry.partition(" @ ")[0] for entry in root["project"]["dependencies"]}
    checked = root["tool"]["importlinter"]["root_packages"]
    for package in PACKAGES:
        if package.name not in installed or package.name.replace("-", "_") not in checked:
            session.error(f"Add {package.name} to dependencies and root_packages in pyproject.toml")
