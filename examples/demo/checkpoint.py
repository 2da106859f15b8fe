"""Saving and resuming, with plain torch.distributed.checkpoint.

A folder holds the state in `step-N/`, and `latest.json`, which names that step and its run. The
record is replaced only once the new state is complete, so a crash leaves a usable checkpoint.
"""

import json
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from .options import InputError

RECORD = "latest.json"

# What a resumed run must share with the saved one, by the name of the option that sets it.
Identity = dict[str, str | int]


def saved_step(folder: Path, identity: Identity) -> int:
    """Return the step saved in `folder`, or 0 if there is none. Refuses another run's."""
    if not (folder / RECORD).exists():
        return 0
    try:
        record = json.loads((folder / RECORD).read_text())
        step, saved = int(record["step"]), dict(record["identity"])
        dcp.FileSystemReader(folder / f"step-{step}").read_metadata()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The checkpoint in {folder} is damaged ({error}). Give --checkpoint another folder."
        ) from None
    for option, value in identity.items():
        if saved.get(option) != value:
            raise InputError(
                f"The checkpoint in {folder} is for another {option}: {saved.get(option)}, not "
                f"{value}. Use the same to resume, or give --checkpoint another folder."
            )
    return step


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
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{step}")
    if dist.get_rank() == 0:
        previous = saved_step(folder, identity)
        draft = folder / f"{RECORD}.new"
        draft.write_text(json.dumps({"step": step, "identity": identity}))
        draft.replace(folder / RECORD)
        if previous:
            shutil.rmtree(folder / f"step-{previous}")
