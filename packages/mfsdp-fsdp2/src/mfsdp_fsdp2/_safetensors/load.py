"""Fills each rank's shards from safetensors files."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _compat as compat
from .._tensor import any_sharding_of
from .common import INDEX, agreeing, aliases, runtimes_of, sharded_units
from .file_names import check_not_half_replaced


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> list[str]:
    """Fill a sharded model from a safetensors file, an index or a folder. Call it on every rank.

    Each rank reads only its own rows, and whatever is on the meta device is materialized. Tied
    weights need only one of their names. With `strict=False`, tensors that only the model or only
    the files have are passed over. Returns the names of the model's tensors that were not loaded.
    """
    units = sharded_units(model, "load_safetensors")
    with contextlib.ExitStack() as files:
        for runtime in runtimes_of(units):
            files.enter_context(runtime.claim())
        together = files.enter_context(agreeing(units, "load_safetensors"))
        with together():
            stored = _open_all(Path(path), files)
            _check_match(aliases(model), stored, strict, path)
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
                elif tensor.is_meta:
                    raise ValueError(f"{name!r} is on the meta device, outside any sharded module.")
                else:
                    _read_into(tensor, stored[name], name)
    return missing


def _open_all(path: Path, files: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    stored: dict[str, Any] = {}
    for file in _find_files(path):
        check_not_half_replaced(file)
        try:
            opened = files.enter_context(safe_open(file, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
        for name in opened.keys():  # noqa: SIM118
            if stored.setdefault(name, opened) is not opened:
                raise ValueError(f"Several files in {path} hold {name!r}. Name one, or an index.")
    return stored


def _find_files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        for name in ("model.safetensors", INDEX):  # as Hugging Face chooses
            if (path / name).exists():
                return _find_files(path / name)
        if files := sorted(path.glob("*.safetensors")):
            return files
        raise FileNotFoundError(f"{path} holds no .safetensors file.")
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return sorted(path.parent / name for name in names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a safetensors index with a weight_map.") from error


def _check_match(
    tensors: list[tuple[list[str], torch.Tensor]], stored: dict[str, Any], strict: bool, path: Any
) -> None:
    known = {name: tensor for names, tensor in tensors for name in names}
    for name in sorted(known.keys() & stored.keys()):
        shape = tuple(stored[name].get_slice(name).get_shape())
        if shape != known[name].shape:
            raise ValueError(
                f"{name!r} has shape {shape} in {path} but {tuple(known[name].shape)} in the "
                "model. Build the model from the configuration that these weights belong to."
            )
    missing = [names[0] for names, _ in tensors if stored.keys().isdisjoint(names)]
    unexpected = [name for name in stored if name not in known]
    if (missing or unexpected) and (strict or len(missing) == len(tensors)):
        raise ValueError(
            f"{path} does not match the model: it lacks {len(missing)} tensors {missing[:3]} and "
            f"has {len(unexpected)} others {unexpected[:3]}."
            + (" Pass strict=False to load the rest." if len(missing) < len(tensors) else "")
        )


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
        box = tuple(slice(indices.start, indices.stop) for indices in sharding.box)
        compat.local_tensor(tensor).copy_(file.get_slice(name)[box])
