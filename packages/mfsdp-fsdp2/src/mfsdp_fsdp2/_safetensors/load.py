"""Fills each rank's shards from safetensors files."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from mfsdp_layout.models import read_index
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _compat as compat
from .._state.unit import Unit, sharded_units
from .._tensor import any_sharding_of, as_bytes
from .common import agreeing, aliases, runtimes_of
from .file_names import INDEX, check_not_half_replaced
from .matching import INTEGERS, Header, check_match, read_headers

_Tensors = list[tuple[list[str], torch.Tensor]]


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> list[str]:
    """Fill a sharded model from a safetensors file, an index or a folder. Call it on every rank.

    Each rank reads only its own rows, and whatever is on the meta device is materialized. Tied
    weights need only one of their names. With `strict=False`, tensors that only the model or only
    the files have are passed over. Returns the names of the model's tensors that were not loaded.

    Floats are converted to the model's dtype. Whatever `strict` is, these are refused before
    anything changes: quantized weights that the model does not hold in the same form, and values
    that its dtypes cannot represent.
    """
    units = sharded_units(model, "load_safetensors")
    with contextlib.ExitStack() as files:
        for runtime in runtimes_of(units):
            files.enter_context(runtime.claim())
        together = files.enter_context(agreeing(units, "load_safetensors"))
        with together():
            tensors = aliases(model)
            stored, headers = _open_all(Path(path), files, tensors)
            check_match(tensors, headers, strict, path)
            _check_meta(tensors, stored, units)
            for names, tensor in tensors:
                _check_values(tensor, [n for n in names if n in stored], stored, headers, path)
        for unit in units:
            for module in unit.modules():
                if any(each.is_meta for each in (*module.parameters(), *module.buffers())):
                    module.to_empty(device=unit.settings.home(unit.mesh.device))
        if any(unit.settings.offload for unit in units):
            for buffer in model.buffers():
                buffer.data = buffer.to(units[0].mesh.device)
        missing = []
        with together(), torch.no_grad():
            for names, tensor in aliases(model):
                name = next((name for name in names if name in stored), None)
                if name is None:
                    missing.append(names[0])
                else:
                    _read_into(tensor, stored[name], name)
    return missing


def _open_all(
    path: Path, files: contextlib.ExitStack, tensors: _Tensors
) -> tuple[dict[str, Any], dict[str, Header]]:
    """The open file that holds each tensor, and what its header says of it."""
    found, index = _find_files(path)
    stored: dict[str, Any] = {}
    headers: dict[str, Header] = {}
    homes: dict[str, Path] = {}
    for file in found:
        check_not_half_replaced(file)
        for name, header in read_headers(file).items():
            if homes.setdefault(name, file) != file:
                raise ValueError(
                    f"Several files hold {name!r}: {homes[name]} and {file}. Keep the files of one "
                    "save in a folder, or name a file or an index."
                )
            headers[name] = header
        try:
            opened = files.enter_context(safe_open(file, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
        stored.update(dict.fromkeys(opened.keys(), opened))
    if index is not None:
        wanted = [name for names, _ in tensors for name in names]
        # Some writers list both names of a tied weight, but store only one.
        found_as_any = {n for names, _ in tensors if homes.keys() & names for n in names}
        spare = found_as_any - homes.keys()
        for name in [*index, *wanted]:
            if index.get(name) != homes.get(name) and name not in spare:
                raise ValueError(
                    f"The index of {path} puts {name!r} in {index.get(name, 'no file')}, but it is "
                    f"in {homes.get(name, 'none of them')}. The index and the files are from "
                    "different saves: fetch or save them again."
                )
    return stored, headers


def _find_files(path: Path) -> tuple[list[Path], dict[str, Path] | None]:
    """The files to read, and the index that names them."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        for name in ("model.safetensors", INDEX):  # as Hugging Face chooses
            if (path / name).exists():
                return _find_files(path / name)
        # Hidden files include the "._NAME" companions that macOS leaves on other file systems.
        if files := sorted(path.glob("[!.]*.safetensors")):
            return files, None
        raise FileNotFoundError(f"{path} holds no .safetensors file.")
    if path.suffix != ".json":
        return [path], None
    index = read_index(path)
    for file in (files := sorted(set(index.values()))):
        if not file.exists():
            raise FileNotFoundError(f"{path} names {file}, which does not exist. Fetch it.")
    return files, index


def _check_meta(tensors: _Tensors, stored: dict[str, Any], units: list[Unit]) -> None:
    modules = [module for unit in units for module in unit.modules()]
    inside = {id(each) for module in modules for each in (*module.parameters(), *module.buffers())}
    for names, tensor in tensors:
        if tensor.is_meta and id(tensor) not in inside and not stored.keys().isdisjoint(names):
            raise ValueError(f"{names[0]!r} is on the meta device, outside any sharded module.")


def _check_values(
    tensor: torch.Tensor,
    names: list[str],
    stored: dict[str, Any],
    headers: dict[str, Header],
    path: Any,
) -> None:
    """Reads this rank's rows ahead of the load, but only where a header cannot tell."""
    for name in names:
        if _may_not_fit(headers[name].dtype, tensor.dtype) and not _fits(
            _own_part(tensor, stored[name], name), tensor.dtype
        ):
            raise ValueError(
                f"{name!r} in {path} has {headers[name].dtype} values that the model's "
                f"{tensor.dtype} cannot hold. Build the model with a wider dtype."
            )
    for name in names[1:]:
        pair = (_own_part(tensor, stored[each], each) for each in (names[0], name))
        if not torch.equal(*(_bytes(each.to(tensor.dtype)) for each in pair)):
            raise ValueError(
                f"{names[0]!r} and {name!r} differ in {path}, but the model ties them. Build it "
                "untied, as with tie_word_embeddings=False."
            )


def _bytes(values: torch.Tensor) -> torch.Tensor:
    """For comparing: as a number, NaN differs from itself."""
    return as_bytes(values.clone(memory_format=torch.contiguous_format))


def _may_not_fit(stored: torch.dtype, wanted: torch.dtype) -> bool:
    if stored == wanted or stored in INTEGERS or wanted in INTEGERS:
        return stored != wanted
    # bfloat16 has float32's range, but for rounding.
    return torch.finfo(stored).max > 2 * torch.finfo(wanted).max


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    cast = values.to(dtype)
    if {values.dtype, dtype} & INTEGERS:  # A round trip alone would miss a change of sign.
        same = torch.equal(cast.to(values.dtype), values)
        return same and torch.equal(cast.double(), values.double())
    return torch.equal(cast.isinf(), values.isinf())


def _own_part(tensor: torch.Tensor, file: Any, name: str) -> torch.Tensor:
    """The stored values that this rank will keep, or all if those are not one box."""
    part: torch.Tensor
    if (
        not isinstance(tensor, DTensor)
        or not tensor.ndim
        or (sharding := any_sharding_of(tensor)) is None
    ):
        part = file.get_tensor(name)
    elif compat.local_tensor(tensor).numel():
        part = file.get_slice(name)[tuple(slice(each.start, each.stop) for each in sharding.box)]
    else:
        part = torch.empty(0, device="cpu")
    return part


def _read_into(tensor: torch.Tensor, file: Any, name: str) -> None:
    if not isinstance(tensor, DTensor):
        tensor.copy_(file.get_tensor(name))
    elif (sharding := any_sharding_of(tensor)) is None:  # a rank's part is not one box
        mesh, placements = tensor.device_mesh, tensor.placements
        whole = file.get_tensor(name)
        tensor.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))
    elif not tensor.ndim:
        compat.local_tensor(tensor).copy_(sharding.local_copy(file.get_tensor(name)))
    elif compat.local_tensor(tensor).numel():
        compat.local_tensor(tensor).copy_(_own_part(tensor, file, name))
