"""Decides from names, shapes and dtypes whether stored tensors are a model's weights."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from mfsdp_layout.models import read_header
from torch import nn

FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}
INTEGERS |= {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
DEQUANTIZE = "Load the model's unquantized weights, or dequantize these with their scales first."

_MASKS_AND_COUNTS = {torch.bool, torch.int32, torch.int64}
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
# What quantizers store in a layer, in place of its weight or beside it.
_OF_A_LAYER = re.compile(
    r"qweight|qzeros|g_idx|scales|scale_weight|scale_inv|SCB|absmax|quant_map|W_q|codebooks"
)
# And what they append to a tensor's name, as in `weight_scale_inv` or `weight.absmax`.
_OF_A_TENSOR = re.compile(
    r"(?:_|\._?)(?:(?:global_|inv_)?scales?(?:_inv|_2)?|scaling_factor|zero_point|zeros|blocks"
    r"|packed|q?data|(?:nested_)?(?:absmax|quant_map)|quant_state(?:\.\w+)?|SCB)$"
)


class Header(NamedTuple):
    """What is known of a stored tensor before it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def read_headers(file: Any) -> dict[str, Header]:
    """Within limits of time and memory, which the safetensors package does not keep."""
    headers = {}
    for name, (shape, dtype) in read_header(file).items():
        if dtype not in _DTYPES:
            raise ValueError(f"{name!r} is {dtype[:40]} in {file}, which torch lacks. {DEQUANTIZE}")
        headers[name] = Header(shape, _DTYPES[dtype])
    return headers


def check_match(
    tensors: list[tuple[list[str], torch.Tensor]],
    stored: Mapping[str, Header],
    strict: bool,
    path: Any,
) -> None:
    known = {name: tensor for names, tensor in tensors for name in names}
    shared = sorted(known.keys() & stored.keys())
    missing = [names[0] for names, _ in tensors if stored.keys().isdisjoint(names)]
    unexpected = [name for name in stored if name not in known]
    # Dtypes come first: packing changes a shape too, and its cure is not another configuration.
    for name in shared:
        check_dtype(name, stored[name].dtype, known[name], path)
    layers = {_layer(name) for name in known}
    for name in unexpected:
        if is_quantization_state(name, known, layers):
            raise dropped_state(name, path)
    _check_codes_are_complete([*missing, *unexpected], {n: stored[n] for n in shared}, path)
    for name in shared:
        if stored[name].shape != known[name].shape:
            raise ValueError(
                f"{name!r} has shape {stored[name].shape} in {path} but {tuple(known[name].shape)} "
                "in the model. Build the model from the configuration that these weights belong to."
            )
    if (missing or unexpected) and (strict or not shared):
        raise ValueError(
            f"{path} does not match the model: it lacks {len(missing)} tensors {missing[:3]} and "
            f"has {len(unexpected)} others {unexpected[:3]}. Build the model from the "
            "configuration that these weights belong to."
        )


def check_dtype(name: str, stored: torch.dtype, tensor: torch.Tensor, path: Any) -> None:
    """Refuse a cast that would change what the values mean."""
    wanted = tensor.dtype
    if stored == wanted or (stored in FLOATS and wanted in FLOATS):
        return
    if wanted.is_complex and (stored in FLOATS or stored.is_complex):
        return
    if stored in INTEGERS and wanted in INTEGERS:
        return
    # Scripts that convert a file to half precision often convert its masks and counts too.
    either = {stored, wanted}
    is_mask_or_count = either & _MASKS_AND_COUNTS and not isinstance(tensor, nn.Parameter)
    if is_mask_or_count and either & FLOATS and not holds_codes(name, Header((), wanted)):
        return
    cure = "Build the model with that dtype, or convert the file as the model expects."
    if wanted in FLOATS and not stored.is_complex:
        cure = f"They look quantized. {DEQUANTIZE}"
    raise ValueError(
        f"{name!r} is {stored} in {path} but {wanted} in the model, and a cast would give wrong "
        f"values. {cure}"
    )


def is_quantization_state(name: str, tensors: Container[str], layers: Container[str]) -> bool:
    """Whether `name` is the scales or the packed form of one of these tensors or layers."""
    layer, _, last = name.rpartition(".")
    if _OF_A_LAYER.fullmatch(last) and layer in layers:
        return True
    suffix = _OF_A_TENSOR.search(name)
    return suffix is not None and name[: suffix.start()] in tensors


def dropped_state(name: str, path: Any) -> ValueError:
    return ValueError(
        f"{path} is quantized: it holds {name!r}, which the model has no place for, and without "
        f"which the weights would be wrong. {DEQUANTIZE}"
    )


def _check_codes_are_complete(
    unmatched: list[str], loaded: Mapping[str, Header], path: Any
) -> None:
    """Scales go by many names, so a layer of quantized codes must match in all but its bias."""
    codes = {_layer(name): name for name, header in loaded.items() if holds_codes(name, header)}
    for name in unmatched:
        # Some are a level down, as in `weight.scale` and `weight_quantizer.amax`.
        layer = re.sub(r"(^|\.)weight\w*$", "", _layer(name))
        if (code := codes.get(_layer(name)) or codes.get(layer)) and not name.endswith("bias"):
            raise ValueError(
                f"{code!r} in {path} is quantized ({loaded[code].dtype}), and only one of the file "
                f"and the model has {name!r}, which may be its scale. Build the model with the "
                "quantized layers that these weights belong to."
            )


def holds_codes(name: str, header: Header) -> bool:
    """Whether a tensor is a quantized weight. Other integers are masks, counts and indices."""
    if header.dtype in (torch.bool, torch.int64) or header.dtype.is_complex:
        return False
    is_weight = name.endswith(("weight", "proj", "_blocks", "_packed"))
    is_integer = header.dtype in INTEGERS - {torch.int8}
    return is_weight if is_integer else header.dtype not in FLOATS


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
