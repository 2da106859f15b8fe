"""TorchTitan's real Trainer on both routes. Run with `./nox -s torchtitan`."""

import torchtitan_job as job  # isort: skip

import functools
import importlib
import shutil
import sys
from unittest import mock

import pytest
import spmd_types as spmd
import torch
import torchtitan_recipe
from mfsdp_comm.testing import _pool, ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2.integrations import torchtitan as adapter
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import DataParallelMeshDims
from torchtitan.components.optim import EMA, DistMuon
from torchtitan.components.validator import Validator
from torchtitan.distributed import cuda_graph, flex_shard

# Otherwise each rank would spend longer importing the framework than training.
_pool._PRELOADED.append(job.__name__)

ROUTES = ["engine", "attach"]
SAVING = {"checkpointer.load_only": False, "checkpointer.interval": 2}
# The position in the data is per rank. Every step reads the same text, so it does not matter.
ON_OTHER_RANKS = {"checkpointer.exclude_from_loading": ["dataloader"]}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    job.write_assets(folder)
    return folder


@pytest.fixture(scope="module")
def train(assets, tmp_path_factory):
    def launch(size, fn, output, *arguments, **options):
        runs = ranks(size).run(fn, assets, output, *arguments, timeout=200, **options)
        # Of a pipeline's stages, only the last knows the loss.
        return max(runs, key=lambda run: list(run["steps"].values()))

    @functools.cache
    def seed(model):
        """Weights that one unsharded process drew. On CPU, stock shards would draw others."""
        output = tmp_path_factory.mktemp("seed")
        settings = {"create_seed_checkpoint": True, "checkpointer.load_only": False}
        launch(1, job.train, output, settings=settings, model=model)
        return str(output / "checkpoint" / "step-0")

    def run(route, settings=None, *, size=2, output=None, fn=job.train, model=job.llama, **options):
        settings = {"checkpointer.initial_load_path": seed(model)} | (settings or {})
        output = output or tmp_path_factory.mktemp("output")
        return launch(size, fn, output, route, settings, model=model, **options)

    return run


@pytest.fixture(scope="module")
def unsharded(train, tmp_path_factory):
    """One process without mfsdp, which saves at step 2 and exports for Hugging Face at the end."""

    @functools.cache
    def of(model):
        output = tmp_path_factory.mktemp("unsharded")
        settings = SAVING | {"checkpointer.last_save_in_hf": True}
        run = train(None, settings, size=1, output=output, model=model)
        assert (run["backends"], run["on_engine"]) == (set(), False)
        assert run["steps"][job.STEPS][0] < run["steps"][1][0] - 0.5
        return run | {"checkpoints": output / "checkpoint"}

    return of


@pytest.fixture(scope="module")
def stock(unsharded):
    return unsharded(job.llama)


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
    assert_same_steps(train("engine", ON_OTHER_RANKS, output=tmp_path), stock, steps=[3, 4])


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


PIPELINE = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
TENSOR = {"tensor_parallel_degree": 2}
CONTEXT = {"context_parallel_degree": 2}
EXPERT = {"expert_parallel_degree": 2}
# All on four ranks. Data parallelism takes those that are left.
PARALLELISMS = {
    "tensor": (job.llama, TENSOR),
    "context": (job.llama, CONTEXT),
    "1F1B": (job.llama, PIPELINE),
    "interleaved": (job.llama, PIPELINE | {"pipeline_parallel_schedule": "Interleaved1F1B"}),
    "ZBV": (job.llama, PIPELINE | {"pipeline_parallel_schedule": "ZBVZeroBubble"}),
    "no expert": (job.experts, {}),
    "expert and tensor": (job.experts, EXPERT | TENSOR),
    "expert and pipeline": (job.experts, EXPERT | PIPELINE),
}


@pytest.mark.parametrize("model, parallelism", PARALLELISMS.values(), ids=PARALLELISMS)
def test_engine_with_model_parallelism(train, unsharded, model, parallelism, tmp_path):
    """Two steps, and then one process without mfsdp carries on from the checkpoint."""
    options = {"model": model, "output": tmp_path}
    settings = SAVING | {"training.steps": 2, "checkpointer.last_save_model_only": False}
    if "ZBVZeroBubble" in parallelism.values():
        settings["activation_remat"] = None  # It cannot run a layer's backward twice.
    run = train("engine", settings, size=4, parallelism=parallelism, **options)
    assert run["on_engine"]
    assert_same_steps(run, unsharded(model), steps=[1, 2])
    assert_same_steps(train(None, ON_OTHER_RANKS, size=1, **options), unsharded(model), [3, 4])


def test_attach_with_expert_and_tensor_parallelism(train, unsharded):
    options = {"model": job.experts, "parallelism": EXPERT | TENSOR}
    run = train("attach", {"training.steps": 2}, size=4, **options)
    assert (run["backends"], run["on_engine"]) == ({"shm"}, False)
    assert_same_steps(run, unsharded(job.experts), steps=[1, 2])


@pytest.mark.parametrize(
    "model, size, parallelism", [(job.llama, 2, {}), (job.experts, 4, EXPERT | TENSOR)]
)
def test_engine_loads_and_exports_hugging_face_weights(
    train, unsharded, model, size, parallelism, tmp_path
):
    source = unsharded(model)["checkpoints"] / f"step-{job.STEPS}"
    settings = SAVING | {
        "checkpointer.initial_load_path": str(source),
        "checkpointer.initial_load_in_hf": True,
        "checkpointer.last_save_in_hf": True,
        "training.steps": 1,
    }
    options = {"model": model, "size": size, "parallelism": parallelism}
    train("engine", settings, adjust=without_learning, output=tmp_path, **options)
    (exported,) = (tmp_path / "checkpoint" / "step-1").glob("*.safetensors")
    (original,) = source.glob("*.safetensors")
    torch.testing.assert_close(load_file(exported), load_file(original), rtol=0, atol=0)


def without_learning(config):
    config.optim.optimizer.optimizers[0].lr = 0.0


def with_muon(config):
    names = [f"layers.{index}.attention.wo.weight" for index in range(len(config.model.layers))]
    layout = flex_shard.ComputeLayout(
        shardings_by_mesh_axis={"dp_shard": flex_shard.Owned()}, compute_dtype=torch.bfloat16
    )
    muon = DistMuon.Config(
        pattern=r"attention\.wo",
        bucket_configs=(flex_shard.BucketConfig(name="all", patterns=tuple(names)),),
        compute_sharding_by_fqn=dict.fromkeys(names, layout),
    )
    config.optim.optimizer.optimizers.insert(0, muon)
    config.training.steps = 2


def refuse_muon(assets, output):
    with pytest.raises(NotImplementedError, match="unsupported storage placement 'RowShard'"):
        job.train(assets, output, "engine", adjust=with_muon)


def test_engine_runs_muon_on_even_chunks_only(assets, train, tmp_path, monkeypatch):
    ranks(2).run(refuse_muon, assets, tmp_path)
    monkeypatch.setenv("MFSDP_PLACEMENT", "even")
    run, reference = (train(route, adjust=with_muon) for route in ("engine", None))
    assert_same_steps(run, reference, steps=[1, 2])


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


def shard_misannotated():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dp, tp = (spmd.MeshAxis.of(group) for group in mesh.get_all_groups())
    whole = {"mesh": mesh, "dp_mesh_dims": DataParallelMeshDims(shard="dp")}
    for types, options, message in [
        ({dp: spmd.R, tp: spmd.R}, {"mesh": mesh["dp"]}, "name its data-parallel dimensions"),
        ({dp: spmd.I, tp: spmd.R}, whole, "has the spmd_types annotation"),
        ({dp: spmd.R, tp: spmd.P}, whole, "has the spmd_types annotation"),
        ({dp: spmd.R}, whole, "has the spmd_types annotation None"),
    ]:
        layer = torch.nn.Linear(4, 4, bias=False)
        spmd.assert_type(layer.weight, types)
        with pytest.raises(ValueError, match=f"'weight' .*{message}"):
            fully_shard(layer, **options)


def test_refuses_annotations_that_would_leave_a_gradient_wrong():
    ranks(4).run(shard_misannotated)


def import_beside(version):
    with (
        mock.patch.dict(sys.modules),
        mock.patch("importlib.metadata.version", lambda _: version),
        mock.patch("torchtitan.config.override", lambda **_: lambda function: function),
    ):
        del sys.modules[adapter.__name__]
        return importlib.import_module(adapter.__name__)


def test_refuses_an_older_release_and_warns_of_a_newer():
    with pytest.raises(ImportError, match=r"torchtitan 0\.4 or later, not 0\.3\.0"):
        import_beside("0.3.0")
    with pytest.warns(UserWarning, match=r"torchtitan up to 0\.4, not 0\.40\.1"):
        assert import_beside("0.40.1").engine


def use_example(config):
    """The example's recipe, less what needs a GPU or TorchTitan's repository."""
    example = torchtitan_recipe.llama3_on_mfsdp(seq_len=job.TOKENS)
    config.model = job.for_cpu(job.smaller(example.model))
    config.training.disable_cuda_graphs = example.training.disable_cuda_graphs


def test_the_example_trains_on_the_engine(train, stock):
    run = train(None, adjust=use_example)
    assert run["on_engine"]
    assert_same_steps(run, stock)
