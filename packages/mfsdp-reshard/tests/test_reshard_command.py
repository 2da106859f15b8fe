"""`mfsdp-reshard plan` and `bench`."""

import json
import math

import pytest
import torch
from click.testing import CliRunner
from mfsdp_reshard._cli import main

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
SHAPES = {"0.weight": [64, 32], "1.weight": [64, 32], "bias": [64], "scale": []}


@pytest.fixture
def plan(tmp_path):
    def run(model, arguments):
        (path := tmp_path / "model.json").write_text(json.dumps(model))
        return CliRunner().invoke(main, ["plan", str(path), *arguments.split()])

    return run


def test_bytes_by_rank_and_by_link(plan):
    arguments = "--from shard0:4 --to shard1:4 --ranks-per-node 2 --dtype float32 --json"
    result = json.loads(plan({"w": [8, 8]}, arguments).stdout)

    assert result["ranks"][3] == {"rank": 3, "node": 1, "kept": 16, "sent": 48, "received": 48}
    assert result["links"] == [
        {"from_node": 0, "to_node": 1, "bytes": 64},
        {"from_node": 1, "to_node": 0, "bytes": 64},
    ]
    assert (result["bytes_kept"], result["bytes_within_nodes"]) == (64, 64)


@pytest.mark.parametrize("old", ["rows:8", "blocks16:8", "tensors:8", "replicate:2,rows:4"])
def test_a_trainer_feeds_each_inference_node_once_in_the_narrower_dtype(plan, old):
    arguments = f"--from {old} --to replicate:16@8 --dtype float32 --to-dtype bfloat16 --json"
    result = json.loads(plan(SHAPES, arguments).stdout)

    size = 2 * sum(map(math.prod, SHAPES.values()))
    assert (result["bytes_across_nodes"], result["bytes_within_nodes"]) == (2 * size, 14 * size)


def test_the_tables_say_what_they_leave_out(plan):
    text = plan(SHAPES, "--from rows:16 --to replicate:16 --rows 3").stdout

    assert "Across nodes       8.1 KiB   (the least possible: 8.1 KiB)" in text
    assert "The 3 busiest of 16 ranks" in text


def test_a_70b_model_on_1024_ranks_crosses_nodes_at_the_minimum(plan):
    result = json.loads(
        plan(LLAMA_70B, "--from rows:1024 --to replicate:64,shard0:16 --json").stdout
    )

    # Each of 64 replicas needs the model once, less what its own two nodes hold.
    size = 2 * 70_553_706_496
    assert result["nodes"] == 128
    assert result["bytes_across_nodes"] == result["least_bytes_across_nodes"]
    assert 63 * size <= result["bytes_across_nodes"] < 64 * size
    sent = [rank["sent"] for rank in result["ranks"]]
    assert max(sent) < 1.5 * sum(sent) / len(sent)


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        (SHAPES, "shard:4", "Cannot read the axis 'shard:4'"),
        (SHAPES, "rows:0", "Cannot read the axis"),
        (SHAPES, "rows:2@x", "Cannot read the first rank"),
        (SHAPES, "rows:2,shard1:2", "only with replicate"),
        (SHAPES, "rows:99999", "the most is 4,096"),
        ([], "rows:2", "not a JSON object"),
    ],
)
def test_bad_input_gets_a_message(plan, model, layout, message):
    result = plan(model, f"--from {layout} --to rows:2")

    assert result.exit_code
    assert message in result.stderr


def test_the_benchmark_times_every_rival():
    arguments = "bench --case large --shrink 32 --repeats 1 --json"
    result = CliRunner().invoke(
        main, arguments.split(), env=dict.fromkeys(["PYTHONHASHSEED", "LOCAL_WORLD_SIZE"])
    )

    times = json.loads(result.stdout)["milliseconds"]["large"]
    assert {
        "transfer",
        "transfer over gloo",
        "kept plan",
        "raw exchange",
        "redistribute",
    } <= times.keys()
    assert min(times.values()) > 0


def test_the_benchmark_moves_llamas_tensors_between_any_number_of_ranks():
    arguments = "bench --case llama-8b --shrink 32 --ranks 3 --repeats 1"
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)

    assert result.exit_code == 0
    assert "3 ranks of one thread" in result.stdout and "redistribute" in result.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU")
def test_the_benchmark_refuses_an_absent_device():
    result = CliRunner().invoke(main, ["bench", "--device", "cuda"])

    assert result.exit_code == 1
    assert "sees no cuda device" in result.stderr
