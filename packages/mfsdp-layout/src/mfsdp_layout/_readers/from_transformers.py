"""Asks transformers for the parameters of an architecture that we do not know.

That runs in a child process, which can be kept offline and given a time limit. So the caller
never imports torch.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from .._integers import Shape
from .architectures import MAX_LAYERS

_SECONDS = 120
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
# These name code or kernels to fetch. None changes the shapes of the unquantized model.
_NAMES_CODE = re.compile(r"auto_map|quantization_config|trust_remote_code|.*_implementation.*")
_COUNTS_MODULES = re.compile(r"(\w+_)?(layers?|experts|depth)")


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("transformers", "torch")))


def ask_transformers(document: dict[str, Any]) -> dict[str, Shape]:
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps(_cleaned(document)).encode(),
            capture_output=True,
            cwd=Path(__file__).parents[2],  # `-m` imports from here, so not a downloaded folder.
            env=os.environ | _OFFLINE,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        reason = f"it took over {_SECONDS} seconds"
    else:
        if done.returncode == 0:
            shapes = json.loads(done.stdout.splitlines()[-1])
            return {name: tuple(shape) for name, shape in shapes.items()}
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1].rstrip(".") if lines else f"exit status {done.returncode}"
    raise ValueError(
        f"transformers cannot build this model: {reason}. Pass the model's safetensors, or a JSON "
        "of names and shapes."
    )


def _cleaned(document: dict[str, Any]) -> dict[str, Any]:
    for key, value in document.items():
        if _COUNTS_MODULES.fullmatch(key) and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f'"{key}" is {value:,}; the limit is {MAX_LAYERS:,}.')
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in document.items()
        if not _NAMES_CODE.fullmatch(key)
    }


def build_on_meta(document: dict[str, Any]) -> dict[str, Shape]:
    """The child's work. It uses only the classes that come with transformers."""
    import torch
    import transformers

    if (family := document["model_type"]) not in transformers.CONFIG_MAPPING:
        raise LookupError(
            f"version {transformers.__version__} does not know {family[:100]!r}, and code that "
            "comes with a model is never run"
        )
    config = transformers.CONFIG_MAPPING[family].from_dict(document)
    with torch.device("meta"):
        for name in map(str, config.architectures or ()):
            named = getattr(transformers, name, None)
            if getattr(named, "config_class", None) is type(config):
                model = named(config)  # type: ignore[misc]
                break
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


if __name__ == "__main__":
    try:
        print(json.dumps(build_on_meta(json.load(sys.stdin))))
    except Exception as error:  # A bad value can raise anything in a model's constructor.
        sys.exit(" ".join(str(error).split())[:300] or type(error).__name__)
