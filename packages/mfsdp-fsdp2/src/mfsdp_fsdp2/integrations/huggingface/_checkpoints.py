"""The checkpoint folders of a Trainer: which are whole, which to resume from, which to delete."""

from __future__ import annotations

import json
import pickle
import re
import zipfile
from pathlib import Path

import torch.distributed.checkpoint as dcp

# Within a checkpoint's folder
SHARDS = "shards"
SCHEDULER = "scheduler.pt"
STATE = "trainer_state.json"


def checkpoints_in(run: Path) -> list[Path]:
    """By step, lowest first."""
    found = [each for each in run.glob("*") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted(filter(Path.is_dir, found), key=lambda each: int(each.name.partition("-")[2]))


def training_files(checkpoint: Path) -> list[Path]:
    """What a save at the same step must not inherit, if it has fewer ranks or only the model."""
    patterns = (f"{SHARDS}/*", "rng_state*.pth", SCHEDULER, "scaler.pt")
    return [path for pattern in patterns for path in checkpoint.glob(pattern)]


def newest_whole(run: Path) -> tuple[Path, list[str]]:
    """The checkpoint to resume from, and what is wrong with each later one."""
    flaws: list[str] = []
    for checkpoint in reversed(checkpoints_in(run)):
        if (flaw := flaw_of(checkpoint)) is None:
            return checkpoint, flaws
        flaws.append(flaw)
    raise ValueError(" ".join([f"No valid checkpoint found in output directory ({run}).", *flaws]))


def flaw_of(checkpoint: Path) -> str | None:
    """Why training cannot resume from `checkpoint`, as a sentence."""
    if not checkpoint.is_dir():
        return f"{checkpoint} is not a folder."
    if not _is_json(checkpoint / STATE):
        if (checkpoint / SHARDS).is_dir():
            return _incomplete(checkpoint, STATE)
        return (
            f"{checkpoint} has no complete {SHARDS!r} folder and no {STATE}: its save was cut "
            "short, or it is only an export."
        )
    if flaw := flaw_of_shards(checkpoint):
        return flaw
    # Each rank writes a file of shards, even an empty one.
    ranks = len([each for each in (checkpoint / SHARDS).glob("__*_0.distcp") if each.exists()])
    seeds = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    for name in (SCHEDULER, *seeds):
        if not zipfile.is_zipfile(checkpoint / name):  # which looks at the file's end
            return _incomplete(checkpoint, name)
    return None


def flaw_of_shards(checkpoint: Path) -> str | None:
    folder = checkpoint / SHARDS
    if not checkpoint.is_dir():
        return f"{checkpoint} is not a folder."
    if not _has_shards(checkpoint):
        return (
            f"{checkpoint} has no complete {SHARDS!r} folder: it was written by another Trainer, "
            "or with save_only_model. To start from its weights alone, give it to load_sharded."
        )
    try:
        pieces = dcp.FileSystemReader(folder).read_metadata().storage_data.values()  # type: ignore[attr-defined]
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return _incomplete(checkpoint, f"{SHARDS}/.metadata")
    sizes: dict[str, int] = {}
    for piece in pieces:
        end = piece.offset + piece.length
        sizes[piece.relative_path] = max(end, sizes.get(piece.relative_path, 0))
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            return _incomplete(checkpoint, f"{SHARDS}/{name}")
    return None


def surplus(newest: Path, best: str | None, limit: int | None) -> list[Path]:
    """The checkpoints beside `newest` that exceed `limit`: broken ones, and then the oldest."""
    found = checkpoints_in(newest.parent)
    if limit is None or not 0 < limit < len(found):
        return []
    times = {each: each.stat().st_mtime for each in found}
    if max(times.values()) - min(times.values()) >= 1:  # as Trainer tells whether times are real
        found.sort(key=times.__getitem__)
    kept = {newest.name, best and Path(best).name}
    others = [each for each in found if each.name not in kept]
    return sorted(others, key=_was_finished)[: len(found) - limit]


def _was_finished(checkpoint: Path) -> bool:
    return flaw_of(checkpoint) is None if _has_shards(checkpoint) else _is_json(checkpoint / STATE)


def _has_shards(checkpoint: Path) -> bool:
    return any(each.exists() for each in (checkpoint / SHARDS).glob("*"))


def _incomplete(checkpoint: Path, name: str) -> str:
    fault = "cut short" if (checkpoint / name).exists() else "missing"
    return (
        f"{checkpoint} is incomplete, because {name} is {fault}. Saving, copying or deleting it "
        "was interrupted."
    )


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True
