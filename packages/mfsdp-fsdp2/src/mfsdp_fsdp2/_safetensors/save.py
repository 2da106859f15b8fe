"""Exports a sharded model as safetensors files."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from mfsdp_comm.control import GroupChannel
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .._state.unit import Unit, sharded_units
from .._tensor import any_sharding_of, make_dtensor
from .common import Together, agreeing, aliases, runtimes_of
from .file_names import INDEX
from .staging import Staging

_LARGEST_FILE = 4 * 2**30


def save_safetensors(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Export a sharded model in the layout that Hugging Face reads. Call it on every rank.

    The first rank writes the files one at a time, each about one rank's share of the model. Tied
    weights are stored once. After a failure or a kill, `folder` holds the old export or the new.
    """
    units = sharded_units(model, "save_safetensors")
    with contextlib.ExitStack() as claims:
        for runtime in runtimes_of(units):
            claims.enter_context(runtime.claim())
        together = claims.enter_context(agreeing(units, "save_safetensors"))
        _save(model, units, claims.enter_context(Staging(Path(folder))), together)


def _save(model: nn.Module, units: list[Unit], staging: Staging, together: Together) -> None:
    tensors = {names[0]: tensor for names, tensor in aliases(model)}
    meshes = [tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor)]
    writes = dist.get_rank() == min(int(mesh.mesh.min()) for mesh in [units[0].mesh.mesh, *meshes])
    files = _split_into_files(tensors, units[0].mesh.size)
    with together():
        if unset := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"{unset[0]!r} is on the meta device, so there is nothing to save.")
        if writes:
            staging.begin()
    axes = {axis.group: axis for unit in units for mesh in unit.meshes() for axis in mesh.axes}
    for group, axis in axes.items():  # or the gathers below would hang
        GroupChannel(group).check_in_step(axis.device)
    for file, names in files.items():
        whole = {}
        for name in names:
            tensor = _gather(tensors[name].detach())
            if writes:
                whole[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                whole[name].copy_(tensor)
        with together():
            if writes:
                save_file(whole, staging.path / file, metadata={"format": "pt"})
    with together():
        if writes:
            if len(files) > 1:
                _write_index(staging.path, files, sum(map(_nbytes, tensors.values())))
            staging.commit()


def _gather(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if (sharding := any_sharding_of(tensor)) is None:
        return tensor.full_tensor()
    local = compat.as_plain(compat.local_tensor(tensor))
    return make_dtensor(local, sharding, stock=False).full_tensor()


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def _split_into_files(tensors: dict[str, torch.Tensor], ranks: int) -> dict[str, list[str]]:
    limit = min(sum(map(_nbytes, tensors.values())) / ranks, _LARGEST_FILE)
    parts: list[list[str]] = [[]]
    filled = 0
    for name, tensor in tensors.items():
        if parts[-1] and filled + _nbytes(tensor) > limit:
            parts.append([])
            filled = 0
        parts[-1].append(name)
        filled += _nbytes(tensor)
    if len(parts) == 1:
        return {"model.safetensors": parts[0]}
    return {
        f"model-{number:05}-of-{len(parts):05}.safetensors": names
        for number, names in enumerate(parts, 1)
    }


def _write_index(folder: Path, files: dict[str, list[str]], total: int) -> None:
    weight_map = {name: file for file, names in files.items() for name in names}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
