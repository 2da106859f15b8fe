"""A state's plain values as bytes that load without running any code."""

import hashlib
import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._errors import some
from .votes import SnapshotError


def encode(values: Mapping[str, Any]) -> bytes:
    """Loads them once, so that a value which `restore` would refuse is found now."""
    if (content := _round_trip(dict(values))) is not None:
        return content
    unsafe = (f"{k!r} ({type(v).__name__})" for k, v in values.items() if _round_trip(v) is None)
    raise SnapshotError(
        f"{some(unsafe)} could not be loaded safely. Use tensors, numbers, strings, bytes, lists "
        "and dictionaries, or allow the class with torch.serialization.add_safe_globals."
    )


def decode(content: bytes) -> Any:
    allowed = torch.serialization.get_safe_globals()  # These must stay allowed afterwards.
    harmless: list[Any] = [bytes, frozenset, io.BytesIO, numpy_value]
    with torch.serialization.safe_globals([each for each in harmless if each not in allowed]):
        return torch.load(io.BytesIO(content), weights_only=True, map_location="cpu", mmap=False)


def numpy_value(content: bytes, is_scalar: bool) -> Any:
    """Stored files name this function. NumPy's own pickles are not safe to load."""
    array = np.load(io.BytesIO(content), allow_pickle=False)
    return array[()] if is_scalar else array


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not (type(value) is np.ndarray or isinstance(value, np.generic)):
            return NotImplemented
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return numpy_value, (file.getvalue(), isinstance(value, np.generic))


_PICKLE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def fingerprint(value: Any) -> str:
    """Equal for equal values. A pickle also depends on which of its objects are the same."""
    return hashlib.sha256(repr(_canonical(value)).encode()).hexdigest()[:32]


def _round_trip(value: Any) -> bytes | None:
    file = io.BytesIO()
    try:
        torch.save(value, file, pickle_module=_PICKLE)
        decode(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError, ValueError):
        return None
    return file.getvalue()


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Mapping):
        return {"items": [_canonical(item) for item in value.items()]}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(fingerprint, value))}
    if isinstance(value, list | tuple):
        return [_canonical(each) for each in value]
    return {"pickle": pickle.dumps(value)}
