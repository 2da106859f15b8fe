"""Installs the packages and the test tools in a folder, so the machine's Python stays as it is.

Run as a script, it fills wheels/ for a machine with no network. Arguments go to `pip download`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "wheels"
SITE = ROOT / ".nox" / "gpu"
# Our own wheels are built on the spot, with hatchling: carried ones could be out of date.
TOOLS = ["hatchling", "pytest", "pytest-timeout", "chardet"]
TOOLS += [
    "safetensors",
    "click",
    "tqdm",
    "xxhash",
]  # What our packages need beside torch and NumPy.


def install():
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else []
    print(f"Installing into {SITE}" + (f" from {WHEELS}" if source else ""), flush=True)
    shutil.rmtree(SITE, ignore_errors=True)
    # With --target, a second installation would replace the first one's bin/.
    tools, ours = SITE / "tools", SITE / "mfsdp"
    pip("install", *source, f"--target={tools}", "--no-compile", "--no-warn-conflicts", *TOOLS)
    prepend("PYTHONPATH", tools)
    packages = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
    pip("install", "--no-index", "--no-deps", "--no-build-isolation", f"--target={ours}", *packages)
    prepend("PYTHONPATH", ours)
    prepend("PATH", ours / "bin")


def download(arguments):
    """An interrupted download leaves no half-filled folder for `install` to rely on."""
    with tempfile.TemporaryDirectory() as draft:
        pip("download", "--only-binary=:all:", f"--dest={draft}", *arguments, "nox", *TOOLS)
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(draft, WHEELS)
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{WHEELS} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB.")


def pip(verb, *arguments):
    command = [sys.executable, "-m", "pip", verb, "-qq", "-c", ROOT / "constraints.txt", *arguments]
    if subprocess.run(command).returncode:
        raise SystemExit(
            f"pip {verb} failed. With no network, or after a change to constraints.txt, fill "
            f"{WHEELS} on a connected machine: ./nox -s wheels"
        )


def prepend(variable, *folders):
    entries = [*map(str, folders), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


if __name__ == "__main__":
    download(sys.argv[1:])
