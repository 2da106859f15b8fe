"""Finds what other libraries have put in place of FSDP2's internals."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterator

import torch

_PACKAGE = "torch.distributed.fsdp._fully_shard"
# Each module, and the class in it that frameworks patch.
_INTERNALS = {
    "_fsdp_collectives": None,
    "_fsdp_common": None,
    "_fsdp_init": None,
    "_fsdp_param": "FSDPParam",
    "_fsdp_param_group": "FSDPParamGroup",
    "_fsdp_state": "FSDPState",
}
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_TRUSTED = {*sys.stdlib_module_names, "typing_extensions", "mfsdp_fsdp2"}


def patched_fsdp2_internals() -> list[str]:
    """Judged by where the code comes from, since a patch may be older than our import."""
    return [
        f"{owner}.{name}"
        for owner, namespace in _namespaces()
        for name, value in list(vars(namespace).items())
        if _is_foreign(value)
    ]


def _namespaces() -> Iterator[tuple[str, object]]:
    for name, class_name in _INTERNALS.items():
        if module := sys.modules.get(f"{_PACKAGE}.{name}"):
            yield name, module
            if class_name and hasattr(module, class_name):
                yield class_name, getattr(module, class_name)


def _is_foreign(value: object) -> bool:
    if isinstance(value, property):
        return _is_foreign(value.fget) or _is_foreign(value.fset)
    if isinstance(value, (staticmethod, classmethod, types.MethodType)):
        return _is_foreign(value.__func__)
    if isinstance(value, (functools.partial, functools.partialmethod)):
        return _is_foreign(value.func)
    if isinstance(value, types.FunctionType):
        # Not `__module__`, which `functools.wraps` copies. Edited source that was run with `exec`
        # may have torch's globals, but not its file.
        package = str(value.__globals__.get("__name__")).partition(".")[0]
        if package in _TRUSTED or value.__code__.co_filename.startswith(_TORCH_FOLDER):
            return _is_foreign(getattr(value, "__wrapped__", None))  # what a decorator hides
        return True
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and kind.__module__.partition(".")[0] not in {"torch", *_TRUSTED}
