"""Saving and resuming, with plain torch.distributed.checkpoint. Each save is all or nothing.

The ranks write `step-N.partial/`. Once all are done, rank 0 adds `record.json`, with the run's
identity and each file's checksum, and renames the folder to `step-N/`. Only then does it delete the
earlier step. `latest.json` is a copy of the newest record. Earlier versions wrote only that file,
without checksums.
"""

import io
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from mfsdp_layout.models import read_json
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from .options import InputError

LATEST = "latest.json"
RECORD = "record.json"
PARTIAL = ".partial"

# What a resumed run must share with the saved one, by the name of the option that sets it.
Identity = dict[str, str | int]


class Saved(NamedTuple):
    """The newest whole step, or 0, and why anything newer was passed over."""

    step: int = 0
    notes: tuple[str, ...] = ()


def find(folder: Path, identity: Identity) -> Saved:
    """Refuses another run's checkpoint, and a folder that has only damaged ones."""
    steps, damage = recorded_steps(folder), []
    for step in steps:
        try:
            record = read_record(folder, step)
            saved = dict(record["identity"])
            verify(folder / f"step-{step}", record)
        except Exception as error:  # Unpickling damaged metadata can raise any kind.
            damage.append(f"step-{step}: {reason(error)}")
            continue
        check_identity(folder, saved, identity)
        return Saved(step, passed_over(folder, step, damage))
    if damage or (folder / LATEST).exists():
        raise InputError(
            f"The checkpoint in {folder} is damaged ({'; '.join(damage) or LATEST}). Restore it "
            "from a copy, or give --checkpoint another folder to start afresh."
        )
    return Saved(0, passed_over(folder, 0, []))


def load(folder: Path, step: int, model: nn.Module, optimizer: Optimizer) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=folder / f"step-{step}")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def save(
    folder: Path, step: int, model: nn.Module, optimizer: Optimizer, identity: Identity
) -> None:
    weights, moments = get_state_dict(model, optimizer)
    draft = folder / f"step-{step}{PARTIAL}"
    try:
        with together():
            if dist.get_rank() == 0:
                remove_drafts(folder)
        with together():
            metadata = dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=draft)
        with together():
            if dist.get_rank() == 0:
                names = {".metadata", *(e.relative_path for e in metadata.storage_data.values())}
                files = {name: checksum(draft / name) for name in sorted(names)}
                commit(draft, {"step": step, "identity": identity, "files": files})
    except InputError as error:
        if dist.get_rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)
        dist.barrier()  # torchrun ends all ranks when one exits.
        raise InputError(
            f"Saving step {step} in {folder} failed ({error}). Make room there, on a disk that "
            "all ranks see, and run again: it resumes from the newest whole step."
        ) from None


@contextmanager
def together() -> Iterator[None]:
    """A failure to write on any rank fails all."""
    failures: list[str | None] = [None] * dist.get_world_size()
    own = None
    try:
        yield
    except OSError as error:
        own = reason(error)
    except dcp.CheckpointException as error:
        own = reason(next(iter(error.failures.values()))[0])
    dist.all_gather_object(failures, own)
    if failure := next(filter(None, failures), None):
        raise InputError(failure)


def commit(draft: Path, record: dict[str, Any]) -> None:
    folder, whole = draft.parent, draft.with_suffix("")
    latest = folder / f"{LATEST}{PARTIAL}"
    for path in (draft / RECORD, latest):
        path.write_text(json.dumps(record))
        flush(path)
    flush(draft)
    earlier = [folder / f"step-{step}" for step in recorded_steps(folder)]
    discard(whole)  # If there is one, it is damaged or unfinished: the run started before it.
    draft.rename(whole)
    flush(folder)
    for path in set(earlier) - {whole}:
        discard(path)
    latest.replace(folder / LATEST)
    remove_drafts(folder)


def discard(path: Path) -> None:
    """Rename it, so that a half-deleted step is never taken for a damaged one."""
    if path.exists():
        path.rename(f"{path}.old{PARTIAL}")


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(f"step-*{PARTIAL}"):
        shutil.rmtree(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def recorded_steps(folder: Path) -> list[int]:
    """The steps whose saves finished, newest first. Any other `step-N/` may not be ours."""
    names = (path.parent.name for path in folder.glob(f"step-*/{RECORD}"))
    steps = {int(name[5:]) for name in names if re.fullmatch("step-[1-9][0-9]*", name)}
    return sorted(steps | ({latest_step(folder)} - {0}), reverse=True)


def latest_step(folder: Path) -> int:
    try:
        return int(read_json(folder / LATEST)["step"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return 0


def read_record(folder: Path, step: int) -> dict[str, Any]:
    own = folder / f"step-{step}" / RECORD
    record = read_json(own if own.exists() else folder / LATEST)
    if record["step"] != step:
        raise ValueError(f"its record is for step {record['step']}")
    return record


def verify(path: Path, record: dict[str, Any]) -> None:
    """torch would load changed bytes without a word."""
    for name, expected in record.get("files", {}).items():
        if (found := checksum(path / name)) != expected:
            raise ValueError(
                f"{name} has {found['bytes']:,} bytes, not {expected['bytes']:,}"
                if found["bytes"] != expected["bytes"]
                else f"{name} has changed since it was saved"
            )
    if "files" not in record:
        verify_archives(path)


def verify_archives(path: Path) -> None:
    """For a record without checksums: each item is a zip archive, which has its own."""
    for item in dcp.FileSystemReader(path).read_metadata().storage_data.values():
        with (path / item.relative_path).open("rb") as file:
            file.seek(item.offset)
            content = file.read(item.length)
        if len(content) < item.length:
            raise ValueError(f"{item.relative_path} is cut short")
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise ValueError(f"{item.relative_path} has changed since it was saved")


def checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def check_identity(folder: Path, saved: Identity, identity: Identity) -> None:
    for option, value in identity.items():
        if saved.get(option) != value:
            raise InputError(
                f"The checkpoint in {folder} is for another {option}: {saved.get(option)}, not "
                f"{value}. Use the same to resume, or give --checkpoint another folder."
            )


def passed_over(folder: Path, step: int, damage: list[str]) -> tuple[str, ...]:
    notes = [f"Passing over a damaged checkpoint in {folder} ({each})" for each in damage]
    recorded = {f"step-{each}" for each in recorded_steps(folder)}
    for path in sorted(folder.glob("step-*")):
        match = re.fullmatch(rf"step-([0-9]+)({re.escape(PARTIAL)})?", path.name)
        if match and int(match[1]) > step and path.name not in recorded:
            notes.append(f"Passing over {path}, whose save did not finish")
    return tuple(notes)


def reason(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
