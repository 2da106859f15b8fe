"""Compiles the C++ half, once for each version of its sources and of torch, and starts it."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock
import torch

NAME = "simulated_gpu_native"
SOURCES = Path(__file__).with_name("csrc")
CACHE = Path(os.environ.get("SIMULATED_GPU_CACHE") or SOURCES.parents[3] / ".nox" / "simulated-gpu")

# Kernels and collectives take time, but compute nothing and touch no memory.
IS_DRY = os.environ.get("SIMULATED_GPU_DRY") == "1"
DEVICE_COUNT = int(os.environ.get("SIMULATED_GPU_COUNT", "8"))


def compile_to(library):
    print("Compiling the simulated GPU, which takes about a minute.", file=sys.stderr)
    home, unfinished = Path(torch.__file__).parent, library.with_suffix(".part")
    headers = [home / "include", home / "include/torch/csrc/api/include"]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
    command += ["-fvisibility=hidden", "-DUSE_DISTRIBUTED", f"-DTORCH_EXTENSION_NAME={NAME}"]
    command += [f"-isystem{each}" for each in (*headers, sysconfig.get_path("include"))]
    command += [SOURCES / "module.cpp", "-o", unfinished, f"-L{home / 'lib'}"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
    unfinished.replace(library)


def load():
    inputs = [[path.read_text() for path in sorted(SOURCES.iterdir())], torch.__version__]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    library = CACHE / f"{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):  # ranks start together
            if not library.exists():
                compile_to(library)
    spec = importlib.util.spec_from_file_location(NAME, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


torch.utils.rename_privateuse1_backend("sim")
native = load()
native.start(DEVICE_COUNT, IS_DRY)
