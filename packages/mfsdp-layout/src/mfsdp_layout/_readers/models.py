"""Reads a model's names and shapes from whichever file or folder the user has."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._integers import Shape
from . import from_transformers
from .architectures import FAMILIES, shapes_from_config, ties_embeddings
from .files import blaming, check_count, check_names, files_in_index, read_json
from .safetensors_header import Stored, read_header, stored_shape

ROOT = "(root)"
_BLOCK = re.compile(r"(?:.*?\.)??[0-9]{1,9}(?=\.)", re.DOTALL)
_CONFIG_KEYS = {"model_type", "architectures", "hidden_size"}
_KINDS = "a safetensors file, its index, a folder, a config.json or a JSON of names and shapes"


class Model(NamedTuple):
    shapes: dict[str, Shape]
    notes: tuple[str, ...] = ()


def read_model(path: Path) -> Model:
    with blaming(path):
        model = _read_folder(path) if path.is_dir() else _read_file(path)
        if not model.shapes:
            raise ValueError("It holds no tensors.")
        return model


def find_config(path: Path) -> dict[str, Any]:
    """The Hugging Face configuration of the language model at `path`, or {} if it has none."""
    if path.is_file() and path.suffix.lower() != ".safetensors":
        document = read_json(path)
        if "weight_map" not in document:
            return _text_config(document)
    beside = (path if path.is_dir() else path.parent) / "config.json"
    return _text_config(read_json(beside)) if beside.exists() else {}


def _text_config(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(document.get("model_type"), str):
        return {}
    inner = document.get("text_config")
    return document | inner if isinstance(inner, dict) else document


def split_into_units(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """One unit per block, which is a name up to its first number, then the root with the rest."""
    units: dict[str, dict[str, Shape]] = {}
    for name, shape in shapes.items():
        block = _BLOCK.match(name)
        units.setdefault(block[0] if block else ROOT, {})[name] = shape
    return {unit: units[unit] for unit in sorted(units, key=_unit_order)}


def _unit_order(unit: str) -> tuple[bool, str, int]:
    stem, _, number = unit.rpartition(".")
    return (True, "", 0) if unit == ROOT else (False, stem, int(number))


def _read_folder(folder: Path) -> Model:
    # Hidden files include the "._NAME" companions that macOS leaves on other file systems.
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    files = sorted(folder.glob("[!.]*.safetensors"))
    usual = [folder / "model.safetensors", folder / "model.safetensors.index.json"]
    for path in usual:
        if path in files + indexes and files:
            return read_model(path)
    if len(indexes) > 1:
        raise ValueError(f"It holds {len(indexes)} safetensors indexes. Pass the one to use.")
    if files:
        return read_model(indexes[0]) if indexes else _read_weights(files, folder)
    if (folder / "config.json").exists():
        return read_model(folder / "config.json")
    raise ValueError("It holds no safetensors files and no config.json.")


def _read_file(path: Path) -> Model:
    if path.suffix.lower() == ".safetensors":
        return _read_weights([path], path.parent)
    document = read_json(path, _KINDS)
    if isinstance(document.get("weight_map"), dict):
        return _read_index(files_in_index(document, path.parent), path.parent)
    if document.keys() & _CONFIG_KEYS:
        notes = ("The configuration is quantized; it is counted as if it were not.",)
        return Model(_read_config(document), notes * ("quantization_config" in document))
    check_names(document)
    return Model({name: stored_shape(name, shape) for name, shape in document.items()})


def _read_config(document: dict[str, Any]) -> dict[str, Shape]:
    family = document.get("model_type")
    if family in FAMILIES:
        return shapes_from_config(document)
    if isinstance(family, str) and from_transformers.is_installed():
        return from_transformers.ask_transformers(document)
    cure = "Install transformers and torch" if isinstance(family, str) else 'Add "model_type"'
    raise ValueError(
        f"Unknown architecture: model_type is {reprlib.repr(family)}, not one of "
        f"{', '.join(FAMILIES)}. {cure}, or pass the model's safetensors or a JSON of names and "
        "shapes."
    )


def _read_index(files: Mapping[str, Path], folder: Path) -> Model:
    names_in: dict[Path, list[str]] = {}
    for name, file in files.items():
        names_in.setdefault(file, []).append(name)
    tensors = {}
    for file, names in names_in.items():
        if file.suffix != ".safetensors":
            raise ValueError(f"It puts {names[0]!r} in {file}, which is not a safetensors file.")
        header = read_header(file)
        for name in names:
            if name not in header:
                raise ValueError(f"It puts {name!r} in {file}, which has no such tensor.")
            tensors[name] = header[name]
    return _as_model({name: tensors[name] for name in files}, folder)


def _read_weights(files: Sequence[Path], folder: Path) -> Model:
    tensors: dict[str, Stored] = {}
    for file in files:
        with blaming(file):
            header = read_header(file)
            if repeated := sorted(header.keys() & tensors.keys()):
                raise ValueError(f"Another file also holds {repeated[0]!r}. Pass one, or an index.")
        tensors.update(header)
        check_count(len(tensors))
    return _as_model(tensors, folder)


def _as_model(tensors: Mapping[str, Stored], folder: Path) -> Model:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    notes = []
    if _stores_tied_head(shapes, folder / "config.json"):
        del shapes["lm_head.weight"]
        notes.append("config.json ties lm_head.weight to the embedding, so it is counted once.")
    if integers := sum(
        not tensor.dtype.startswith(("F", "BF", "C")) for tensor in tensors.values()
    ):
        notes.append(f"Integer tensors ({integers}) are counted as parameters, as stored.")
    if any(re.search(r"\.experts\.[0-9]", name) for name in shapes):
        notes.append(
            "Experts are counted apart, as stored. transformers 5 stacks them: to plan "
            "that, pass config.json."
        )
    return Model(shapes, tuple(notes))


def _stores_tied_head(shapes: Mapping[str, Shape], config: Path) -> bool:
    head = shapes.get("lm_head.weight")
    if not any("embed" in name and shape == head for name, shape in shapes.items()):
        return False
    with blaming(config):
        return config.exists() and ties_embeddings(read_json(config))
