"""TorchTitan's real Trainer on both routes. Run with `./nox -s torchtitan`."""

import torchtitan_job as job  # isort: skip

import importlib
import shutil
import sys
from unittest import mock

import pytest
import torch
import torchtitan_recipe
from mfsdp_comm.testing import _pool, ranks
from mfsdp_fsdp2.integrations import torchtitan as adapter
from safetensors.torch import load_file
from torchtitan.components.optim import EMA
from torchtitan.components.validator import Validator
from torchtitan.distributed import cuda_graph

# Otherwise each rank would spend longer importing the framework than training.
_pool._PRELOADED.append(job.__name__)

ROUTES = ["engine", "attach"]
SAVING = {"checkpointer.load_only": False, "checkpointer.interval": 2}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    job.write_assets(folder)
    return folder


@pytest.fixture(scope="module")
def seed(assets, tmp_path_factory):
    """Weights that one unsharded process drew. On CPU, stock shards would draw others."""
    output = tmp_path_factory.mktemp("seed")
    settings = {"create_seed_checkpoint": True, "checkpointer.load_only": False}
    ranks(1).run(job.train, assets, output, settings=settings, timeout=200)
    return str(output / "checkpoint" / "step-0")


@pytest.fixture(scope="module")
def train(assets, seed, tmp_path_factory):
    def run(route, settings=None, *, size=2, output=None, fn=job.train, **options):
        settings = {"checkpointer.initial_load_path": seed} | (settings or {})
        output = output or tmp_path_factory.mktemp("output")
        return ranks(size).run(fn, assets, output, route, settings, timeout=200, **options)[0]

    return run


@pytest.fixture(scope="module")
def stock(train, tmp_path_factory):
    """A run without mfsdp, which saves at step 2 and exports for Hugging Face at the end."""
    output = tmp_path_factory.mktemp("stock")
    run = train(None, SAVING | {"checkpointer.last_save_in_hf": True}, output=output)
    assert (run["backends"], run["on_engine"]) == (set(), False)
    assert run["steps"][job.STEPS][0] < run["steps"][1][0] - 0.5
    return run | {"checkpoints": output / "checkpoint"}


def assert_same_steps(run, reference, steps=range(1, job.STEPS + 1), tolerance=1e-5):
    """Gradient norms are compared too, because Adam hides a wrong scale from the loss."""
    assert list(run["steps"]) == list(steps)
    for step in steps:
        assert run["steps"][step] == pytest.approx(reference["steps"][step], rel=tolerance)


@pytest.mark.parametrize("route", ROUTES)
def test_trains_as_without_mfsdp_and_stock_fsdp_resumes_from_it(train, stock, route, tmp_path):
    run = train(route, SAVING, output=tmp_path)
    assert (run["backends"], run["on_engine"]) == ({"shm"}, route == "engine")
    assert_same_steps(run, stock)

    for resuming in (route, None):
        resumed = train(resuming, {"checkpointer.load_step": 2}, output=tmp_path)
        assert_same_steps(resumed, stock, steps=[3, 4])


def test_engine_resumes_from_a_run_without_mfsdp(train, stock, tmp_path):
    shutil.copytree(stock["checkpoints"] / "step-2", tmp_path / "checkpoint" / "step-2")
    assert_same_steps(train("engine", output=tmp_path), stock, steps=[3, 4])


def test_engine_draws_the_weights_of_an_unsharded_model(train, stock):
    assert_same_steps(train("engine", {"checkpointer.initial_load_path": None}), stock)


@pytest.mark.parametrize("route", ROUTES)
def test_trains_on_mori(train, stock, route):
    run = train(route, fn=job.train_on_mori)
    assert (run["backends"], run["on_engine"]) == ({"mori"}, route == "engine")
    assert run["mori_gathers"] >= 6 * job.STEPS
    assert_same_steps(run, stock)


@pytest.mark.parametrize("route, options", [("engine", {"strategy": "zero2"}), ("attach", {})])
def test_override_arguments_take_effect(train, stock, route, options):
    run = train(route, backend="torch", **options)
    assert run["backends"] == {"torch"}
    assert (run["gathers"] < 12 * job.STEPS) == bool(options)
    assert_same_steps(run, stock)


def with_everything(config):
    config.model.enable_weight_tying = True
    config.optim.ema = EMA.Config(decays=[0.9])
    config.validator = Validator.Config(freq=1, steps=1, dataloader=config.dataloader)
    config.training.num_tokens_per_train_step = 4 * job.TOKENS
    config.parallelism.fsdp_defer_gradient_reduction = True
    config.training.steps = 2


def test_engine_with_tying_ema_validation_and_accumulation(train):
    run, reference = (train(route, adjust=with_everything) for route in ("engine", None))
    assert_same_steps(run, reference, steps=[1, 2])
    assert len(reference["validation"]) == 2
    assert run["validation"] == pytest.approx(reference["validation"], rel=1e-5)


def test_engine_on_a_hybrid_mesh_in_bf16(train):
    settings = {
        "parallelism.data_parallel_replicate_degree": 2,
        "training.mixed_precision_param": "bfloat16",
        "training.steps": 2,
    }
    run, reference = (train(route, settings, size=4) for route in ("engine", None))
    assert_same_steps(run, reference, steps=[1, 2], tolerance=1e-3)


def test_engine_loads_and_exports_hugging_face_weights(train, stock, tmp_path):
    source = stock["checkpoints"] / f"step-{job.STEPS}"
    settings = SAVING | {
        "checkpointer.initial_load_path": str(source),
        "checkpointer.initial_load_in_hf": True,
        "checkpointer.last_save_in_hf": True,
        "training.steps": 1,
    }
    train("engine", settings, adjust=without_learning, output=tmp_path)
    (exported,) = (tmp_path / "checkpoint" / "step-1").glob("*.safetensors")
    (original,) = source.glob("*.safetensors")
    torch.testing.assert_close(load_file(exported), load_file(original), rtol=0, atol=0)


def without_learning(config):
    config.optim.optimizer.optimizers[0].lr = 0.0


def refusal(assets, output, route, settings, graphs=False, **options):
    with (
        mock.patch.object(cuda_graph, "cuda_graphs_supported", lambda: graphs),
        pytest.raises(ValueError, match="does not support") as caught,
    ):
        job.train(assets, output, route, settings, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "route, settings, options, named",
    [
        ("engine", {"parallelism.tensor_parallel_degree": 2}, {}, "tensor_parallel_degree"),
        ("engine", {"parallelism.fsdp_symm_mem_scope": "all"}, {}, "fsdp_symm_mem_scope"),
        ("attach", {"parallelism.fsdp_symm_mem_scope": "all"}, {}, "fsdp_symm_mem_scope"),
        ("engine", {}, {"graphs": True}, "training.disable_cuda_graphs=True"),
        ("attach", {}, {"graphs": True}, "training.disable_cuda_graphs=True"),
        (
            "engine",
            {"parallelism.fsdp_reshard_after_forward": "always"},
            {"strategy": "zero2"},
            "'always' with strategy='zero2'",
        ),
    ],
)
def test_refuses_an_option_by_name_on_every_rank(assets, tmp_path, route, settings, options, named):
    messages = ranks(2).run(refusal, assets, tmp_path, route, settings, **options)
    assert all(named in message for message in messages)


def test_refuses_what_is_not_a_plain_models_config(assets, tmp_path):
    recipe = job.recipe(assets, tmp_path)
    with pytest.raises(TypeError, match=r"Pass the recipe's `config.model`"):
        adapter.engine(recipe)
    with pytest.raises(ValueError, match="already uses mfsdp"):
        adapter.attach(adapter.engine(recipe.model))


def test_refuses_another_release():
    with (
        mock.patch.dict(sys.modules),
        mock.patch("importlib.metadata.version", return_value="0.40.1"),
        pytest.raises(ImportError, match=r"torchtitan 0\.4\.x, not 0\.40\.1"),
    ):
        del sys.modules[adapter.__name__]
        importlib.import_module(adapter.__name__)


def use_example(config):
    """The example's recipe, less what needs a GPU or TorchTitan's repository."""
    example = torchtitan_recipe.llama3_on_mfsdp(seq_len=job.TOKENS)
    config.model = job.for_cpu(example.model)
    config.training.disable_cuda_graphs = example.training.disable_cuda_graphs


def test_the_example_trains_on_the_engine(train, stock):
    run = train(None, adjust=use_example)
    assert run["on_engine"]
    assert_same_steps(run, stock)
