"""Hugging Face's Trainer, with checkpoints that hold every rank's shards."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint import state_dict as states

from ..._safetensors.staging import Staging
from .._adapting import refuse
from . import _checkpoints as checkpoints
from ._accelerate import adapt
from ._checkpoints import SCHEDULER, SHARDS, STATE
from ._pretrained import export
from ._ranks import first_ranks_value, telling_peers, together
from ._shard import check_sharded, is_adapted


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` for a model from `shard_model` or `load_sharded`."""

    def __init__(self, model: nn.Module, args: Any, *others: Any, **options: Any) -> None:
        check_sharded(model, "Trainer")
        _check_arguments(args, options)
        super().__init__(model, args, *others, **options)
        adapt(self.accelerator)

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        """`resume_from_checkpoint=True` takes the newest checkpoint that is whole."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _newest_whole(Path(self.args.output_dir))
        elif resume_from_checkpoint:
            _check_whole(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *others, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Export the model. Call it on every rank."""

        def write_settings(folder: Path) -> None:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / "training_args.bin")

        export(self.model, Path(output_dir or self.args.output_dir), {}, write_settings)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Trainer writes to a staging folder, where it finds no older checkpoint to delete."""
        run = Path(self._get_output_dir(trial))
        checkpoint = run / f"checkpoint-{self.state.global_step}"
        occasion = f"Saving {checkpoint}"
        with telling_peers(occasion), Staging(run) as staging:
            with together(occasion):
                if self.args.should_save:
                    staging.begin()
            best = _best_checkpoint(self.state, checkpoint)
            with _writing_to(self, staging.path):
                super()._save_checkpoint(model, trial)
            with together(occasion):
                pass  # Every rank has now written its files.
            with together(occasion):
                if self.args.should_save:
                    _commit(staging, checkpoint, self.state, best)
            self.state.best_model_checkpoint = best
            with together(occasion):
                if self.args.push_to_hub:
                    self._push_from_checkpoint(str(checkpoint))
                if self.args.should_save:
                    for old in checkpoints.surplus(checkpoint, best, self.args.save_total_limit):
                        staging.remove(old)

    def _save_scaler(self, output_dir: str) -> None:
        with together(f"Saving to {output_dir}"):
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        # Otherwise a rank could still be writing while the first one cleans up after a failure.
        with together(f"Saving to {output_dir}"):
            super()._save_rng_state(output_dir)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Shards are already where they belong, which may be the CPU."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = states.get_optimizer_state_dict(self.model, self._plain_optimizer())
        state = {"model": self._trained_state(), "optimizer": optimizer}
        dcp.save(state, checkpoint_id=Path(output_dir, SHARDS))  # type: ignore[attr-defined]
        with together(f"Saving to {output_dir}"):
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        state = self._trained_state()
        dcp.load({"model": state}, checkpoint_id=_shards_in(resume_from_checkpoint))  # type: ignore[attr-defined]
        self.model.load_state_dict(state, strict=False)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder, optimizer = _shards_in(checkpoint), self._plain_optimizer()
        state: Any = states.get_optimizer_state_dict(self.model, optimizer)
        # A parameter that never had a gradient has no state, and must resume without.
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
        owners = {key.rsplit(".", depth)[0] for key in stored for depth in (1, 2)}
        state["state"] = {
            name: each
            for name, each in state["state"].items()
            if f"optimizer.state.{name}" in owners
        }
        dcp.load({"optimizer": state}, checkpoint_id=folder)  # type: ignore[attr-defined]
        options = states.StateDictOptions(strict=False)
        states.set_optimizer_state_dict(self.model, optimizer, state, options=options)
        scheduler = torch.load(Path(checkpoint, SCHEDULER), weights_only=True)
        self.lr_scheduler.load_state_dict(scheduler)

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
            optimizer = optimizer.optimizer
        return optimizer

    def _trained_state(self) -> dict[str, Any]:
        """Frozen weights are left out: a resumed job has loaded them as the first one did."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, each in parameters if not each.requires_grad}
        return {name: each for name, each in self.model.state_dict().items() if name not in frozen}


def adopt_other_trainers() -> None:
    """Give our methods to any `transformers.Trainer`, such as TRL's, that is handed our model.

    It would otherwise wrap the model in DDP, and save one rank's shards. Trainers of other models
    are left alone, and so are those under accelerate's FSDP plug-in, which knows about shards.
    """
    set_up = transformers.Trainer.create_accelerator_and_postprocess

    @functools.wraps(set_up)
    def set_up_and_adopt(trainer: Any) -> None:
        set_up(trainer)
        if isinstance(trainer, Trainer) or trainer.is_fsdp_enabled or not is_adapted(trainer.model):
            return
        check_sharded(trainer.model, type(trainer).__name__)
        _check_arguments(trainer.args, {})
        adapt(trainer.accelerator)
        theirs: type = type(trainer)
        trainer.__class__ = _with_our_methods(theirs)

    transformers.Trainer.create_accelerator_and_postprocess = set_up_and_adopt


@functools.cache
def _with_our_methods(theirs: type) -> type:
    """Ours come after a subclass's own, which reach them through `super()`."""
    if theirs is transformers.Trainer:
        return Trainer
    return type(theirs.__name__, (theirs, Trainer), {"__module__": theirs.__module__})


def _best_checkpoint(state: Any, newest: Path) -> str | None:
    """What Trainer would record, if it could see the real folders."""
    best = newest.with_name(f"checkpoint-{state.best_global_step}")
    exists = bool(state.best_global_step) and (best == newest or best.is_dir())
    exists = first_ranks_value(exists, "finding the best checkpoint")
    return str(best) if exists else state.best_model_checkpoint


@contextlib.contextmanager
def _writing_to(trainer: Any, run: Path) -> Iterator[None]:
    """Within the block, `trainer` saves checkpoints in `run`, and uploads none."""
    stand_ins = {
        "_get_output_dir": lambda trial: str(run),
        "_push_from_checkpoint": lambda checkpoint_folder: None,
    }
    own = vars(trainer)  # which comes before a subclass's methods too
    hidden = {name: own[name] for name in stand_ins if name in own}
    best = trainer.state.best_model_checkpoint
    try:
        own.update(stand_ins)
        yield
    finally:
        for name in stand_ins:
            own.pop(name, None)
        own.update(hidden)
        trainer.state.best_model_checkpoint = best  # It may have been pointed into `run`.


def _commit(staging: Staging, checkpoint: Path, state: Any, best: str | None) -> None:
    staged = staging.path / checkpoint.name
    if (staged / SHARDS).is_dir() and checkpoints.flaw_of_shards(staged):
        raise ValueError(
            f"The first rank cannot see every rank's part of {checkpoint}. Set output_dir to a "
            "folder on a disk that all ranks share."
        )
    state = copy.copy(state)
    state.best_model_checkpoint = best
    state.save_to_json(str(staged / STATE))
    earlier = checkpoints.training_files(checkpoint)
    staging.commit(path.relative_to(checkpoint.parent) for path in earlier)


def _newest_whole(run: Path) -> str:
    name = None
    with together(f"Resuming from {run}"):
        if dist.get_rank() == 0:
            Staging(run).settle()
            newest, flaws = checkpoints.newest_whole(run)
            name = newest.name
            lines = [f"Resuming from {newest}, the newest whole checkpoint.", *flaws]
            print("mfsdp:", *lines, file=sys.stderr, flush=True)
    return str(run / first_ranks_value(name, "choosing a checkpoint"))


def _check_whole(checkpoint: Path) -> None:
    occasion = f"Loading {checkpoint}"
    flaw = None
    with together(occasion):
        if dist.get_rank() == 0:
            flaw = checkpoints.flaw_of(checkpoint)
    if flaw := first_ranks_value(flaw, "checking a checkpoint"):
        raise ValueError(f"{flaw} resume_from_checkpoint=True takes the newest whole checkpoint.")


def _shards_in(checkpoint: str) -> Path:
    folder = Path(checkpoint, SHARDS)
    with together(f"Loading {checkpoint}"):
        if dist.get_rank() == 0 and (flaw := checkpoints.flaw_of_shards(folder.parent)):
            raise ValueError(flaw)
    with together(f"Loading {checkpoint}"):
        if not (folder / ".metadata").is_file():
            raise ValueError(
                f"Rank {dist.get_rank()} cannot see {folder}, though the first rank can. Keep "
                "checkpoints on a disk that all ranks share."
            )
    return folder


def _check_arguments(args: Any, options: dict[str, Any]) -> None:
    if args.world_size != dist.get_world_size():
        raise ValueError(
            f"TrainingArguments sees {args.world_size} of the {dist.get_world_size()} ranks, so "
            "ranks would train on the same batches. Start the job with torchrun, and on CPUs "
            "pass use_cpu=True."
        )
    sharded = "the model is already sharded"
    refuse(
        "mfsdp's Trainer",
        {
            ("fsdp", sharded): args.fsdp,
            ("deepspeed", sharded): args.deepspeed,
            ("model_init", "pass a sharded model"): options.get("model_init"),
            ("auto_find_batch_size", "ranks would choose apart"): args.auto_find_batch_size,
            ("save_on_each_node", "save to a shared disk"): args.save_on_each_node,
            ("fp16_full_eval or bf16_full_eval", "give shard_model an mp_policy"): (
                args.fp16_full_eval or args.bf16_full_eval
            ),
            ("save_only_model with load_best_model_at_end", "drop one"): (
                args.save_only_model and args.load_best_model_at_end
            ),
        },
    )
