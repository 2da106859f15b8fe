"""Loads and saves safetensors without any rank holding the whole model."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm.control import Control, GroupChannel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from . import _compat as compat
from ._runtime.runtime import Runtime, locate
from ._state.unit import Unit, units_in
from ._tensor import any_sharding_of, make_dtensor

_INDEX = "model.safetensors.index.json"
_EXPORTED = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_LARGEST_FILE = 4 * 2**30
_Together = Callable[[], contextlib.AbstractContextManager[None]]


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> list[str]:
    """Fill a sharded model from a safetensors file, an index or a folder. Call it on every rank.

    Each rank reads only its own rows, and whatever is on the meta device is materialized. Tied
    weights need only one of their names. With `strict=False`, tensors that only the model or only
    the files have are passed over. Returns the names of the model's tensors that were not loaded.
    """
    units = _units(model, "load_safetensors")
    with contextlib.ExitStack() as files:
        for runtime in _runtimes(units):
            files.enter_context(runtime.claim())
        together = files.enter_context(_agreeing(units, "load_safetensors"))
        with together():
            stored = _open_all(Path(path), files)
            _check_match(_aliases(model), stored, strict, path)
        for unit in units:
            for module in unit.modules():
                if any(each.is_meta for each in (*module.parameters(), *module.buffers())):
                    module.to_empty(device=unit.settings.home(unit.mesh.device))
        if any(unit.settings.offload for unit in units):
            for buffer in model.buffers():
                buffer.data = buffer.to(units[0].mesh.device)
        missing = []
        with together(), torch.no_grad():
            for names, tensor in _aliases(model):
                name = next((name for name in names if name in stored), None)
                if name is None:
                    missing.append(names[0])
                elif tensor.is_meta:
                    raise ValueError(f"{name!r} is on the meta device, outside any sharded module.")
                else:
                    _read_into(tensor, stored[name], name)
    return missing


def save_safetensors(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Export a sharded model in the layout that Hugging Face reads. Call it on every rank.

    The first rank writes the files one at a time, each about one rank's share of the model. Tied
    weights are stored once. An earlier export in `folder` is replaced only when all are written.
    """
    units = _units(model, "save_safetensors")
    with contextlib.ExitStack() as claims:
        for runtime in _runtimes(units):
            claims.enter_context(runtime.claim())
        together = claims.enter_context(_agreeing(units, "save_safetensors"))
        _save(model, units, Path(folder), together)


def _save(model: nn.Module, units: list[Unit], folder: Path, together: _Together) -> None:
    tensors = {names[0]: tensor for names, tensor in _aliases(model)}
    meshes = [tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor)]
    writes = dist.get_rank() == min(int(mesh.mesh.min()) for mesh in [units[0].mesh.mesh, *meshes])
    files = _split_into_files(tensors, units[0].mesh.size)
    with together():
        if unset := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"{unset[0]!r} is on the meta device, so there is nothing to save.")
        if writes:
            folder.mkdir(parents=True, exist_ok=True)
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
                save_file(whole, folder / f"{file}.partial", metadata={"format": "pt"})
    with together():
        if writes:
            _commit(folder, files, sum(map(_nbytes, tensors.values())))


def _gather(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if (sharding := any_sharding_of(tensor)) is None:
        return tensor.full_tensor()
    local = compat.as_plain(compat.local_tensor(tensor))
    return make_dtensor(local, sharding, stock=False).full_tensor()


def _units(model: nn.Module, caller: str) -> list[Unit]:
    if units := units_in(model):
        return units
    raise ValueError(f"{caller} needs a model that mfsdp's fully_shard has sharded.")


def _runtimes(units: list[Unit]) -> list[Runtime]:
    return list(dict.fromkeys(locate(unit)[0] for unit in units))


@contextlib.contextmanager
def _agreeing(units: list[Unit], occasion: str) -> Iterator[_Together]:
    """Yields a way to make blocks that fail on all ranks if they fail on any."""
    # Not over the model's backends: after Ctrl-C or a fault has broken them, saving matters most.
    channels = [GroupChannel(axis.group) for axis in units[0].mesh.axes]
    try:
        yield functools.partial(_together, Control(*channels), occasion)
    except BaseException as error:
        for channel in channels:  # peers may be waiting for this rank
            channel.abort(f"{type(error).__name__} in {occasion}: {error}")
        raise


@contextlib.contextmanager
def _together(control: Control, occasion: str) -> Iterator[None]:
    error: Exception | None = None
    try:
        yield
    except (ValueError, OSError) as caught:
        error = caught
    except SafetensorError as caught:
        error = ValueError(f"{occasion} failed: {caught}")
    control.raise_together(error, occasion)


def _aliases(model: nn.Module) -> list[tuple[list[str], torch.Tensor]]:
    """Each tensor of the state dictionary once, with all its names."""
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"{name!r} is not a tensor, and safetensors holds nothing else. "
                "Use torch.distributed.checkpoint for this model."
            )
        local = compat.local_tensor(value) if isinstance(value, DTensor) else value
        if not compat.holds_one_array(local):
            raise ValueError(
                f"{name!r} is a {type(local).__name__}, whose values are not one array as in "
                "safetensors. Save and load each rank's state_dict() with torch.save instead."
            )
        found.setdefault(id(value), ([], value))[0].append(name)
    return list(found.values())


def _open_all(path: Path, files: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    stored: dict[str, Any] = {}
    for file in _find_files(path):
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
        for name in ("model.safetensors", _INDEX):  # as Hugging Face chooses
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


def _commit(folder: Path, files: dict[str, list[str]], total: int) -> None:
    written = list(files)
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{_INDEX}.partial").write_text(json.dumps(index, indent=2))
        written.append(_INDEX)
    for file in written:
        (folder / f"{file}.partial").replace(folder / file)
    for old in folder.iterdir():  # a loader would prefer an earlier export's single file
        if _EXPORTED.fullmatch(old.name) and old.name not in written:
            old.unlink()
