"""save_pretrained and Trainer, killed or out of disk space at each step of a save."""

import contextlib
import io
import json
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from file_steps import (
    WORK,
    assert_tidy,
    at_step,
    before_each_step,
    contents,
    copy_folder,
    failure_of,
    file_size_limit,
    fill_disk,
    from_first_rank,
    kill,
    left_by_kills,
    listing,
    press_ctrl_c,
)
from fsdp_harness import on_ranks
from mfsdp_comm.testing import RankDied, ranks
from mfsdp_fsdp2 import save_safetensors

transformers = pytest.importorskip("transformers")

import peft  # noqa: E402
from mfsdp_fsdp2.integrations import huggingface  # noqa: E402
from test_huggingface import launched, load_plain, trainer_for  # noqa: E402, F401
from tiny_transformers import assert_same_weights, build, byte_tokenizer, lora, tokens  # noqa: E402

SMALL = {"num_hidden_layers": 1}


def adapted(model, rank):
    config = lora()
    config.r, config.init_lora_weights = rank, False
    return peft.get_peft_model(model, config)


def saving(how, model):
    """A function that saves `model` to a folder."""
    huggingface.shard_model(model)
    if how == "save_safetensors":
        return lambda folder: save_safetensors(model, folder)
    if how == "save_model":

        def save(folder):
            trainer = trainer_for(model, folder)
            trainer.processing_class = byte_tokenizer()
            trainer.save_model()

        return save
    options = {"max_shard_size": "5KB"} if how == "parts" else {}
    return lambda folder: huggingface.save_pretrained(model, folder, **options)


def logits(model):
    with torch.no_grad():
        return model.eval()(tokens(7)).logits


def assert_old_then_new(copies, load, old, new):
    """Loads one copy for each set of names, links and bytes that a reader can find."""
    distinct = {(listing(copy), frozenset(contents(copy).items())): copy for copy in copies}
    expected, states = [logits(old), logits(new)], []
    for copy in list(distinct.values())[dist.get_rank() :: 2]:
        actual = logits(load(copy))
        states.append([torch.equal(actual, each) for each in expected].index(True))
    assert states == sorted(states) and set(states) == {0, 1}


@pytest.mark.parametrize(
    "first, second",
    [
        ("one", "one"),
        ("one", "parts"),
        ("parts", "one"),
        ("parts", "parts"),
        ("parts", "save_safetensors"),
        ("save_safetensors", "parts"),
        ("one", "save_model"),
    ],
)
@on_ranks()
def test_config_and_weights_change_together(first, second, tmp_path):
    # With the other's config, either's weights would load and compute something else.
    changes = {} if second == "save_safetensors" else {"hidden_act": "relu"}
    old, new = (lambda: build(**SMALL)), (lambda: build(seed=1, **SMALL | changes))
    folder, save = tmp_path / "export", saving(second, new())
    if dist.get_rank() == 0:
        old().config.save_pretrained(folder)
        (folder / "README.md").write_text("Mine")
    saving(first, old())(folder)
    before = contents(folder)
    for limit in (100, 1500):  # which stop the config, and the weights
        with file_size_limit(limit):
            assert "too large" in str(failure_of(lambda: save(folder)))
        assert_tidy(folder)
        assert contents(folder) == before

    copies = left_by_kills(folder, lambda: save(folder))
    after = contents(folder)
    assert_tidy(folder)
    assert all(contents(copy) in (before, after) for copy in copies)
    assert_old_then_new(copies, load_plain, old(), new())
    save(tmp_path / "fresh")
    assert after.keys() == {*contents(tmp_path / "fresh"), *before.keys() - weights_in(before)}
    assert after["README.md"] == b"Mine"


def weights_in(files):
    return {name for name in files if "safetensors" in name}


@on_ranks()
def test_adapters_change_together_and_keep_the_model_card(tmp_path):
    def two_adapters(rank):
        model = adapted(build(**SMALL), rank)
        model.add_adapter("second", lora())
        return model

    folder, save = tmp_path / "export", saving("one", two_adapters(4))
    saving("one", two_adapters(2))(folder)
    if dist.get_rank() == 0:
        (folder / "README.md").write_text("My own words")
    before = contents(folder)
    copies = left_by_kills(folder, lambda: save(folder))
    after = contents(folder)
    assert b"My own words" in after["README.md"] and "second/adapter_config.json" in after
    assert all(contents(copy) in (before, after) for copy in copies)
    assert_old_then_new(
        copies,
        lambda copy: peft.PeftModel.from_pretrained(build(**SMALL), copy),
        two_adapters(2),
        two_adapters(4),
    )


@on_ranks()
def test_an_adapter_joins_its_base_model(tmp_path):
    folder = tmp_path / "export"
    saving("one", build(**SMALL))(folder)
    save = saving("one", adapted(load_plain(folder), 2))
    copies = left_by_kills(folder, lambda: save(folder))
    assert_old_then_new(copies, load_plain, build(**SMALL), load_plain(folder))


@on_ranks()
def test_variants_are_replaced_apart(tmp_path):
    model = huggingface.shard_model(build(**SMALL))
    huggingface.save_pretrained(model, tmp_path, max_shard_size="5KB")
    usual = weights_in(contents(tmp_path))
    huggingface.save_pretrained(model, tmp_path, variant="ema", max_shard_size="5KB")
    huggingface.save_pretrained(model, tmp_path, variant="ema")
    assert weights_in(contents(tmp_path)) == {*usual, "model.ema.safetensors"}


@on_ranks()
def test_earlier_safetensors_do_not_hide_a_new_file_of_another_format(tmp_path):
    def sharded_adapter(rank):
        return huggingface.shard_model(adapted(build(**SMALL), rank))

    huggingface.save_pretrained(sharded_adapter(2), tmp_path)
    huggingface.save_pretrained(sharded_adapter(4), tmp_path, safe_serialization=False)
    actual = peft.PeftModel.from_pretrained(build(**SMALL), tmp_path)
    assert torch.equal(logits(actual), logits(adapted(build(**SMALL), 4)))


# Trainer


def new_trainer(folder, **arguments):
    """Dropout makes the result depend on each rank's random state."""
    model = huggingface.shard_model(build(attention_dropout=0.3, **SMALL))
    settings = {"save_steps": 1, "save_total_limit": 1, "gradient_accumulation_steps": 1}
    trainer = trainer_for(model, folder, **settings | arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(folder, resume=None, **arguments):
    trainer = new_trainer(folder, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def resume(folder, **arguments):
    """The trainer after its run, and what it said."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer = trained(folder, True, **arguments)
    return trainer, from_first_rank(said.getvalue())


def assert_same_run(actual, expected):
    for one, other in zip(actual.model.parameters(), expected.model.parameters(), strict=True):
        assert torch.equal(one.to_local(), other.to_local())


def save_again(trainer):
    trainer._save_checkpoint(trainer.model, None)


def folders_in(folder):
    return from_first_rank(sorted(path.name for path in folder.glob("*") if path.name != WORK))


@on_ranks()
def test_a_kill_at_each_step_of_training_with_checkpoints(tmp_path):
    folder, whole = tmp_path / "run", {}

    class Recording(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            (name,) = folders_in(folder)
            whole[name] = contents(folder / name)

    trainer = new_trainer(folder)
    trainer.add_callback(Recording)
    distinct = {}
    for copy in left_by_kills(folder, trainer.train):
        names = folders_in(copy)
        assert all(contents(copy / name) == whole[name] for name in names)
        assert names or not any(distinct)
        distinct[tuple(names)] = copy
    assert len(distinct) == 6
    for names in [("checkpoint-1",), ("checkpoint-1", "checkpoint-2")]:
        resumed, said = resume(distinct[names])
        assert f"Resuming from {distinct[names] / names[-1]}, the newest whole" in said
        assert_same_run(resumed, trainer)
        assert_tidy(distinct[names])
        assert folders_in(distinct[names]) == ["checkpoint-3"]


@pytest.mark.parametrize("only_model", [False, True])
@on_ranks()
def test_saving_again_at_the_same_step(only_model, tmp_path):
    folder = tmp_path / "run"
    other = trained(tmp_path / "other", max_steps=1, seed=5, save_only_model=only_model)
    trained(folder, max_steps=1)
    if dist.get_rank() == 0:
        for name in ("mine.txt", "rng_state_2.pth", "shards/__2_0.distcp"):
            (folder / "checkpoint-1" / name).touch()
    before, other.args.output_dir = contents(folder), str(folder)
    copies = left_by_kills(folder, lambda: save_again(other))
    after = contents(folder)
    assert after.keys() == {*contents(tmp_path / "other"), "checkpoint-1/mine.txt"}
    assert {[before, after].index(contents(copy)) for copy in copies} == {0, 1}
    assert_tidy(folder)
    if only_model:
        with pytest.raises((ValueError, RuntimeError), match=r"No valid checkpoint.*only_model"):
            resume(folder)
    else:
        assert_same_run(loaded(folder), other)


def loaded(folder):
    trainer = new_trainer(folder)
    trainer._load_from_checkpoint(str(folder / "checkpoint-1"))
    return trainer


@pytest.mark.filterwarnings("ignore:Could not delete")
@pytest.mark.parametrize("rank", [0, 1])
@on_ranks()
def test_a_full_disk_at_each_step_of_a_checkpoint(rank, tmp_path):
    folder, start = tmp_path / "run", tmp_path / "start"
    trainer = trained(folder, max_steps=1)
    old = contents(copy_folder(folder, start) / "checkpoint-1")
    trainer.state.global_step, steps = 2, [[], []]
    with before_each_step(folder, lambda event, _: steps[rank].append(event), rank):
        save_again(trainer)
    dist.all_gather_object(steps, steps[rank])
    new = contents(folder / "checkpoint-2")
    faults = [
        *(at_step(folder, step, fill_disk, rank) for step in range(len(steps[rank]))),
        *(file_size_limit(size, rank) for size in (100, 12000)),
        at_step(folder, len(steps[rank]) - 1, press_ctrl_c, rank),
    ]
    failures = 0
    for fault in faults:
        copy_folder(start, folder)
        with fault:
            error = failure_of(lambda: save_again(trainer))
        names = folders_in(folder)
        assert names and (error or "checkpoint-2" in names)
        for name in names:
            found = contents(folder / name)
            assert found == old if name == "checkpoint-1" else found.keys() == new.keys()
        if error and names == ["checkpoint-1"]:
            failures += 1
            assert_tidy(folder)
    assert failures >= 5


def die_in_checkpoint(folder, victim, step):
    trainer = new_trainer(folder)
    save_random_state = trainer._save_rng_state

    def die_or_save(output_dir):
        if (dist.get_rank(), trainer.state.global_step) == (victim, step):
            kill()
        save_random_state(output_dir)

    trainer._save_rng_state = die_or_save
    trainer.train(resume_from_checkpoint=step > 2)


def check_resume(folder):
    resumed, said = resume(folder / "run")
    assert "checkpoint-2, the newest whole" in said
    assert_same_run(resumed, trained(folder / "uninterrupted"))
    assert_tidy(folder / "run")


def test_real_kills_of_each_rank(tmp_path):
    for victim, step in [(1, 2), (0, 3)]:
        outcomes = ranks(2).run_each(die_in_checkpoint, tmp_path / "run", victim, step)
        assert isinstance(outcomes[victim], RankDied)
        assert isinstance(outcomes[1 - victim], Exception)
        assert [each.name for each in tmp_path.glob("run/check*")] == [f"checkpoint-{step - 1}"]
    ranks(2).run(check_resume, tmp_path)


@on_ranks()
def test_the_best_checkpoint_outlives_the_limit_and_a_resume(tmp_path):
    best = {
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
        "metric_for_best_model": "step",
        "greater_is_better": False,
    }
    folder, stopped, kept = tmp_path / "run", tmp_path / "stopped", []

    class Recording(transformers.TrainerCallback):
        def on_save(self, args, state, *_, **__):
            kept.append(folders_in(folder))
            stored = json.loads((folder / kept[-1][-1] / "trainer_state.json").read_text())
            assert stored["best_model_checkpoint"] == str(folder / "checkpoint-1")
            if state.global_step == 2:
                copy_folder(folder, stopped)

    def run(resume):
        trainer = new_trainer(folder, **best)
        trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
        trainer.add_callback(Recording)
        trainer.train(resume)
        assert_same_weights(trainer.model, load_plain(folder / "checkpoint-1"))

    run(None)
    copy_folder(stopped, folder)
    run(True)
    steps = [[int(name[-1]) for name in names] for names in kept]
    assert steps == [[1], [1, 2], [1, 3], [1, 3]]


@on_ranks()
def test_only_a_committed_checkpoint_is_uploaded(tmp_path):
    trainer, uploads = trained(tmp_path, max_steps=1), []
    trainer.state.global_step, trainer.args.push_to_hub = 2, True
    trainer._push_from_checkpoint = lambda folder: uploads.append((folder, Path(folder).is_dir()))
    save_again(trainer)
    assert uploads == [(str(tmp_path / "checkpoint-2"), True)]


@on_ranks()
def test_ranks_that_do_not_share_a_disk_are_refused(tmp_path):
    with pytest.raises(ValueError, match="save_on_each_node"):
        new_trainer(tmp_path, save_on_each_node=True)
    with pytest.raises((ValueError, RuntimeError), match="a disk that all ranks share"):
        trained(tmp_path / str(dist.get_rank()))


@on_ranks()
def test_checkpoints_of_the_first_release_whole_and_broken(tmp_path):
    def fresh(folder, **arguments):
        return trainer_for(huggingface.shard_model(build(**SMALL)), folder, **arguments)

    folder, broken = tmp_path / "run", tmp_path / "run" / "checkpoint-9"
    if dist.get_rank() == 0:
        with tarfile.open(Path(__file__).with_name("data") / "trainer-v1.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    trainer = fresh(folder, save_steps=3, save_total_limit=2)
    names = ["trainer_state.json", "scheduler.pt", "shards/.metadata", "shards/__1_0.distcp"]
    for name in [*names, "rng_state_1.pth"]:
        for fault in ("missing", "cut short"):
            path = copy_folder(folder / "checkpoint-2", broken) / name
            if dist.get_rank() == 0:
                path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-30])
            with pytest.raises(ValueError, match=f"is incomplete, because {name} is {fault}"):
                trainer.train(str(broken))
    with pytest.raises(ValueError, match="checkpoint-5 is not a folder"):
        trainer.train(str(folder / "checkpoint-5"))

    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer.train(True)
    news = from_first_rank(said.getvalue())
    assert "checkpoint-2, the newest whole" in news and "checkpoint-9 is incomplete" in news
    assert folders_in(folder) == ["checkpoint-2", "checkpoint-3"]
    plain = trainer_for(build(**SMALL), tmp_path, transformers.Trainer, save_strategy="no")
    plain.train()
    assert_same_weights(trainer.model, plain.model)
