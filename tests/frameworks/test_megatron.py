"""Megatron-Core's real GPTModel on both routes. Run with `./nox -s megatron`."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import manual
import megatron_job as job
import pytest
from megatron.core import package_info
from megatron.core.distributed import TorchFullyShardedDataParallelConfig
from mfsdp_comm.testing import _pool, ranks
from mfsdp_fsdp2.integrations import megatron as adapter

# Otherwise each rank would spend longer importing the framework than training.
_pool._PRELOADED.append(job.__name__)

ROUTES = ["engine", "attach"]
MODELS = {"plain": {}, "gated": job.GATED, "tied": {"tied": True}}
FIRST, LAST, ALL = [1, 2], [3, 4], [1, 2, 3, 4]
STOCK_INTERLEAVES = package_info.MINOR < 19
if_stock_interleaves = pytest.mark.skipif(not STOCK_INTERLEAVES, reason="Megatron has mended it")


def train(size, *arguments, fn=job.train, **options):
    return ranks(size).run(fn, *arguments, timeout=200, **options)[0]


@pytest.fixture(scope="module")
def unsharded():
    """For each model, a run in one process with no wrapper at all."""
    runs = {name: train(1, None, ALL, settings) for name, settings in MODELS.items()}
    for run in runs.values():
        assert run["steps"][4][0] < run["steps"][1][0] - 0.3
    return runs


def assert_same_steps(run, reference, steps):
    """Gradient norms are compared too, because Adam hides a wrong scale from the loss."""
    assert list(run["steps"]) == steps
    for step in steps:
        assert run["steps"][step] == pytest.approx(reference["steps"][step], rel=1e-5)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("route", ROUTES)
def test_trains_saves_and_resumes_as_without_mfsdp(unsharded, route, model, tmp_path):
    run = train(2, route, FIRST, MODELS[model], save=tmp_path)
    assert (run["backends"], run["on_engine"]) == ({"shm"}, route == "engine")
    assert_same_steps(run, unsharded[model], FIRST)
    resumed = train(2, route, LAST, MODELS[model], load=tmp_path, in_place=True)
    assert_same_steps(resumed, unsharded[model], LAST)


@pytest.mark.parametrize(
    "model, writer, reader",
    [
        ("gated", (2, "engine"), (3, "engine")),
        ("gated", (3, "engine"), (1, None)),
        ("gated", (1, None), (2, "engine")),
        ("plain", (3, "engine"), (2, "stock")),
        ("plain", (2, "stock"), (3, "engine")),
        *[("gated", (2, "stock"), (3, "engine"))] * (not STOCK_INTERLEAVES),
    ],
    ids=str,
)
def test_checkpoints_move_between_wrappers_and_sizes(unsharded, model, writer, reader, tmp_path):
    train(*writer, FIRST, MODELS[model], save=tmp_path)
    assert_same_steps(train(*reader, LAST, MODELS[model], load=tmp_path), unsharded[model], LAST)


@if_stock_interleaves
def test_engine_undoes_the_stock_wrappers_interleaving_when_told(unsharded, tmp_path):
    train(2, "stock", FIRST, job.GATED, save=tmp_path)
    told = train(3, "engine", LAST, job.GATED, load=tmp_path, metadata={"stock_fsdp2_ranks": 2})
    assert_same_steps(told, unsharded["gated"], LAST)
    # The fault is Megatron's: its unsharded model misreads the same checkpoint.
    misread = train(1, None, LAST, job.GATED, load=tmp_path)
    assert misread["steps"][3] != pytest.approx(unsharded["gated"]["steps"][3], rel=1e-4)


def follow_the_manual(folder):
    ddp_config = TorchFullyShardedDataParallelConfig()
    for use_engine in (False, True):
        gpt = job.build(**job.GATED)
        given = {"config": gpt.config, "ddp_config": ddp_config, "gpt": gpt, "folder": folder}
        names = manual.find("docs/frameworks.md", "use_engine").run(
            given | {"use_engine": use_engine}
        )
        assert bool(job.units_in(names["model"])) == use_engine
    names["dist_checkpointing"] = job.dist_checkpointing
    before = [each.full_tensor() for each in gpt.parameters()]
    manual.find("docs/frameworks.md", "stock_fsdp2_ranks").run(names)
    for old, new in zip(before, gpt.parameters(), strict=True):
        assert 0 < (new.full_tensor() - old).abs().max() < 0.011  # One step of Adam.


@if_stock_interleaves
def test_the_manuals_examples(tmp_path):
    train(2, "stock", [1], job.GATED, save=tmp_path)
    ranks(2).run(follow_the_manual, tmp_path)


def describe_gated_model():
    model = job.wrap("engine", job.build(**job.GATED))
    with pytest.warns(UserWarning, match="stock_fsdp2_ranks"):
        model.sharded_state_dict()
    with pytest.raises(ValueError, match="must be a number of ranks, not 0"):
        model.sharded_state_dict(metadata={"stock_fsdp2_ranks": 0})


def test_engine_warns_of_the_interleaving():
    ranks(2).run(describe_gated_model)


def test_engine_on_even_chunks_writes_the_same_checkpoint(unsharded, tmp_path, monkeypatch):
    monkeypatch.setenv("MFSDP_PLACEMENT", "even")
    train(3, "engine", [1], job.GATED, save=tmp_path)
    (later := tmp_path / "later").mkdir()
    train(2, "engine", [2], job.GATED, load=tmp_path, save=later)
    assert_same_steps(train(1, None, LAST, job.GATED, load=later), unsharded["gated"], LAST)


@pytest.mark.parametrize("route", ROUTES)
def test_a_loss_summed_over_tokens(unsharded, route):
    run = train(2, route, FIRST, {"calculate_per_token_loss": True})
    assert_same_steps(run, unsharded["plain"], FIRST)


def test_engine_with_recomputation(unsharded):
    settings = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    assert_same_steps(train(2, "engine", ALL, settings), unsharded["plain"], ALL)


@pytest.mark.parametrize("route", ROUTES)
def test_trains_on_mori(unsharded, route):
    run = train(2, route, ALL, fn=job.train_on_mori)
    assert (run["backends"], run["on_engine"]) == ({"mori"}, route == "engine")
    assert run["mori_gathers"] >= 4 * len(ALL)
    assert_same_steps(run, unsharded["plain"], ALL)


@pytest.mark.parametrize("route", ROUTES)
def test_backend_argument_takes_effect(route):
    assert train(2, route, [1], backend="torch")["backends"] == {"torch"}


def test_strategy_argument_takes_effect(unsharded):
    ddp_config = TorchFullyShardedDataParallelConfig(reshard_after_forward=False)
    run = train(2, "engine", ALL, ddp_config=ddp_config, strategy="zero1")
    assert_same_steps(run, unsharded["plain"], ALL)
    with pytest.raises(RuntimeError, match="contradicts reshard_after_forward=True"):
        train(1, "engine", ALL, strategy="zero1")


def refusal(route, owner, option, value):
    model, ddp_config = job.build(), TorchFullyShardedDataParallelConfig()
    setattr({"config": model.config, "ddp": ddp_config}[owner], option, value)
    with pytest.raises(ValueError, match=f"does not support {option} "):
        job.wrap(route, model, ddp_config)


@pytest.mark.parametrize(
    "route, owner, option, value",
    [
        ("engine", "ddp", "use_distributed_optimizer", True),
        ("attach", "config", "gradient_accumulation_fusion", True),
        ("attach", "config", "cuda_graph_impl", "local"),
        ("attach", "config", "expert_model_parallel_size", 2),
        ("engine", "config", "fp8_param", True),
    ],
)
def test_refuses_an_option_by_name_on_every_rank(route, owner, option, value):
    ranks(2).run(refusal, route, owner, option, value)


def import_beside(version):
    with mock.patch.dict(sys.modules), mock.patch("importlib.metadata.version", lambda _: version):
        del sys.modules[adapter.__name__]
        return importlib.import_module(adapter.__name__)


def test_refuses_an_older_release_and_warns_of_a_newer():
    with pytest.raises(ImportError, match=r"megatron-core 0\.16 or later, not 0\.15\.3"):
        import_beside("0.15.3")
    with pytest.warns(UserWarning, match=r"megatron-core up to 0\.21, not 0\.22\.0"):
        assert import_beside("0.22.0").EngineDataParallel


@pytest.mark.filterwarnings("error")
def test_the_installed_release_gets_no_warning():
    import_beside(package_info.__version__)


def run_example(folder):
    job.join_groups(1, 1)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "megatron_gpt.py"))
    return example["train"]("cpu", folder)


def test_the_example_trains_and_saves(tmp_path):
    losses = train(2, tmp_path, fn=run_example)
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / ".metadata").exists()


def test_engine_with_tensor_parallelism(tmp_path):
    settings = job.GATED | {"tensor_model_parallel_size": 2, "qk_layernorm": True}
    reference = train(2, None, ALL, settings)
    assert_same_steps(train(4, "engine", FIRST, settings, save=tmp_path), reference, FIRST)
    for reader in (4, "engine"), (2, None):
        assert_same_steps(train(*reader, LAST, settings, load=tmp_path), reference, LAST)


PIPELINE = {"pipeline_model_parallel_size": 2}
INTERLEAVED = PIPELINE | {
    "virtual_pipeline_model_parallel_size": 2,
    "overlap_p2p_comm": True,
    "batch_p2p_comm": False,
}


@pytest.mark.parametrize(
    "route, model, pipeline",
    [
        pytest.param("engine", "plain", PIPELINE, id="engine-1F1B"),
        pytest.param("engine", "tied", PIPELINE, id="engine-1F1B-tied"),
        pytest.param("attach", "tied", PIPELINE, id="attach-1F1B-tied"),
        pytest.param("engine", "tied", INTERLEAVED, id="engine-interleaved-tied"),
    ],
)
def test_pipelines(unsharded, route, model, pipeline, tmp_path_factory):
    """Stages draw other weights than a whole model, so they start from its checkpoint."""
    start, end = (tmp_path_factory.mktemp(name) for name in ("start", "end"))
    train(1, None, [1], MODELS[model], save=start)
    run = train(4, route, [2, 3], MODELS[model] | pipeline, load=start, save=end, in_place=True)
    assert (run["backends"], run["on_engine"]) == ({"shm"}, route == "engine")
    assert_same_steps(run, unsharded[model], [2, 3])
    assert_same_steps(train(1, None, [4], MODELS[model], load=end), unsharded[model], [4])
