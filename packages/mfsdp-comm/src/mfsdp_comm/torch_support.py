"""What happens on a release of torch that is newer than any we have tested."""

import functools
import operator
import pkgutil
import warnings

import torch

__all__ = ["require_names"]

_NEWEST_TESTED = (2, 16)


def require_names(package: str, names: str) -> None:
    """On an untested torch, raise ImportError unless it has all the `names`, and otherwise warn.

    Call it before importing any of them. `names` are dotted paths, separated by white space.
    `torch.nn.Module()._modules` stands for an attribute that only instances have.
    """
    major, minor, *_ = torch.__version__.split(".")
    if (int(major), int(minor)) <= _NEWEST_TESTED:
        return
    if missing := [name for name in names.split() if not _exists(name)]:
        raise ImportError(
            f"{package} needs {', '.join(missing)}, which torch {torch.__version__} does not have. "
            f"Upgrade {package}, or install a tested torch: {_cure()}."
        )
    _warn_once()


def _exists(name: str) -> bool:
    path, _, attribute = name.partition("().")
    try:
        found = pkgutil.resolve_name(path)
        if attribute:
            operator.attrgetter(attribute)(found())
    except (ImportError, AttributeError):
        return False
    return True


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"mfsdp has not been tested with torch {torch.__version__}, and relies on private parts of "
        f"it. Compare a short run with an unsharded one, or install a tested torch: {_cure()}.",
        stacklevel=3,
    )


def _cure() -> str:
    return "pip install 'torch=={}.{}.*'".format(*_NEWEST_TESTED)
