"""transformers' `from_pretrained`, with the checks of `load_safetensors`.

It needs only transformers. Without a `quantization_config` that it knows, transformers casts
quantized codes to floats and drops their scales.
"""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from mfsdp_layout.models import read_index, read_json

from .._safetensors import matching
from .._safetensors.matching import Header

__all__ = ["from_pretrained"]

_WHERE = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(model_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    """Call `model_class.from_pretrained`, but raise `ValueError` rather than load wrong values."""
    stored = _stored(name, options)
    try:
        model = model_class.from_pretrained(name, **options)
    except (RuntimeError, ValueError):
        # Packed weights have other shapes, for which it suggests ignoring them.
        _check_quantization(stored, {}, name)
        raise
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    _check_quantization(stored, state, name)
    for key, tensor in state.items():
        if key in stored:
            matching.check_dtype(key, stored[key].dtype, tensor, name)
    if any(each.dtype in matching.FLOATS - {torch.float16} for each in stored.values()):
        _check_overflow(model, name)
    return model


def _stored(name: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Header]:
    """The tensors that transformers will only cast: none if one of its quantizers reads them."""
    find = functools.partial(_find, name, options)
    config, adapter = map(_settings, map(find, ("config.json", "adapter_config.json")))
    if not config and (base := adapter.get("base_model_name_or_path")):
        elsewhere = {key: options[key] for key in options.keys() - {"revision", "subfolder"}}
        config = _settings(_find(base, elsewhere, "config.json"))
        find = functools.partial(_find, base, elsewhere)
    if isinstance(given := options.get("config"), transformers.PretrainedConfig):
        config = given.to_dict()
    if options.get("gguf_file"):
        return {}

    headers: dict[str, Header] = {}
    for candidate in _weight_names(config, options):
        if file := find(candidate):
            is_index = file.suffix == ".json"
            for part in sorted(set(read_index(file).values())) if is_index else [file]:
                found = find(os.path.relpath(part, file.parent)) if is_index else part
                headers |= _headers(found or part)
            break
    return {} if _has_quantizer(config) else headers


def _settings(file: Path | None) -> dict[str, Any]:
    return read_json(file, allow_repeats=True) if file else {}


def _find(name: str | os.PathLike[str], options: Mapping[str, Any], file: str) -> Path | None:
    """Downloads into the cache that `from_pretrained` will read."""
    found = transformers.utils.cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **{key: options[key] for key in _WHERE if key in options},
    )
    return Path(found) if found else None


def _weight_names(config: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """In the order in which transformers looks for them."""
    if explicit := config.get("transformers_weights"):
        return [explicit]
    kinds = {True: "model.safetensors", False: "pytorch_model.bin"}
    chosen, variant = options.get("use_safetensors"), options.get("variant")
    names = [
        file + ending
        for is_safe, file in kinds.items()
        if chosen in (None, is_safe)
        for ending in ("", ".index.json")
    ]
    return [f".{variant}.".join(each.rsplit(".", 1)) for each in names] if variant else names


def _headers(file: Path) -> dict[str, Header]:
    if file.suffix != ".bin":
        return matching.read_headers(file)
    try:
        state = torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        return {}  # It holds more than tensors, and transformers decides whether to trust it.
    return {k: Header(tuple(v.shape), v.dtype) for k, v in state.items() if torch.is_tensor(v)}


def _has_quantizer(config: Mapping[str, Any]) -> bool:
    text = config.get("text_config") or {}
    settings = config.get("quantization_config") or text.get("quantization_config")
    if not settings:
        return False
    from transformers.quantizers import AutoHfQuantizer  # slow to import

    return bool(AutoHfQuantizer.supports_quant_method(settings))


def _check_quantization(
    stored: Mapping[str, Header], state: Mapping[str, torch.Tensor], name: Any
) -> None:
    """transformers renames and merges tensors, so those without a namesake are judged alone."""
    layers = {key.rpartition(".")[0] for key in stored if key.endswith("weight")}
    own = {key.rpartition(".")[2] for key in state}
    dtypes = {tensor.dtype for tensor in state.values()}
    for key, header in stored.items():
        if key in state:
            continue
        is_used = key.rpartition(".")[2] in own
        if not is_used and matching.is_quantization_state(key, stored, layers):
            raise matching.dropped_state(key, name)
        if header.dtype not in dtypes and matching.holds_codes(key, header):
            raise ValueError(
                f"{key!r} is {header.dtype} in {name}, whose config names no quantization that "
                f"transformers knows. {matching.DEQUANTIZE}"
            )


def _check_overflow(model: torch.nn.Module, name: Any) -> None:
    for key, parameter in model.named_parameters():
        if parameter.dtype == torch.float16 and not parameter.is_meta and parameter.isinf().any():
            raise ValueError(
                f"{key!r} in {name} has values that torch.float16 cannot hold. Load it with "
                "dtype=torch.bfloat16 or torch.float32."
            )
