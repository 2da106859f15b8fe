"""Development tasks. `./nox --list` shows them; `./nox -s NAME -- ARGUMENTS` runs one.

The sessions share one environment, because installing torch takes most of the set-up time.
Each adds only what it needs, at the versions in constraints.txt.
"""

import hashlib
import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".nox" / "dev"
BIN = ENVIRONMENT / "bin"
CONSTRAINTS = ROOT / "constraints.txt"
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "none"


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest."""
    prepare(session, "pytest", "pytest-timeout", "hypothesis", "transformers", "peft", "accelerate")
    session.run(BIN / "pytest", *session.posargs)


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
    prepare(session, *(["transformers"] if names_a_model else []))
    session.chdir(session.invoked_from)  # Relative paths are the caller's.
    session.run(BIN / "python", ROOT / "examples" / "train.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Compare mfsdp with DDP and stock FSDP2. Arguments go to `mfsdp-fsdp2 bench`."""
    prepare(session)
    session.run(BIN / "mfsdp-fsdp2", "bench", *session.posargs)


def prepare(session: nox.Session, *requirements: str) -> None:
    """Bring the shared environment up to date with our packages and `requirements`."""
    create_environment(session)
    # Torch goes first and alone, so that nothing else gets to choose another build of it.
    install(session, "torch")
    install(session, "numpy", "hatchling", "editables")
    editable = [f"--editable={package}" for package in PACKAGES]
    metadata = tuple(package / "pyproject.toml" for package in PACKAGES)
    install(session, "--no-build-isolation", *editable, inputs=metadata)
    if requirements:
        install(session, *requirements)
    # Tests start our commands, and torchrun, by name.
    session.env["PATH"] = os.pathsep.join([str(BIN), os.environ["PATH"]])


def create_environment(session: nox.Session) -> None:
    """Start afresh when the interpreter changes or the checkout moves."""
    stamp = ENVIRONMENT / "stamp"
    wanted = f"{sys.version} {ROOT}"
    if not stamp.exists() or stamp.read_text() != wanted:
        session.run(sys.executable, "-m", "venv", "--clear", ENVIRONMENT)
        stamp.write_text(wanted)


def install(session: nox.Session, *arguments: str, inputs: tuple[Path, ...] = ()) -> None:
    """Run pip, unless its last run with these arguments saw the same pins and `inputs`."""
    stamp = ENVIRONMENT / f"stamp-{digest(' '.join(arguments).encode())}"
    wanted = digest(b"".join(path.read_bytes() for path in (CONSTRAINTS, *inputs)))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    # Most of torch and transformers is never imported: let Python compile the rest on first use.
    lazily = [] if sys.dont_write_bytecode else ["--no-compile"]
    pip = [BIN / "python", "-m", "pip", "install", "--constraint", CONSTRAINTS, *lazily]
    session.run(*pip, *arguments, silent=True)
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
