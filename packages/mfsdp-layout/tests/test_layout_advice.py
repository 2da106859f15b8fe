"""The options that `mfsdp-layout plan` names, and what it recommends."""

import ast
import json
import sys
from pathlib import Path

import pytest
from mfsdp_layout._cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
LLAMA, MIXTRAL = EXAMPLES / "llama-3-8b.json", EXAMPLES / "mixtral-8x7b.json"
QWEN = EXAMPLES / "qwen2.5-72b.json"


@pytest.fixture
def plan(capsys):
    def plan(model, flags):
        assert main(["plan", str(model), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def needed(report):
    return report.get("peak_bytes", report["bytes_per_rank"]["total"])


def test_mixtral_on_64_gpus_is_told_how_to_fit(capsys):
    main(["plan", str(MIXTRAL), "--world-size=64", "--device-gib=80"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    assert "total, without activations 98.55 GiB" in lines
    assert "--whole-tensors 24.16 GiB 0.00% fits" in lines


@pytest.mark.parametrize(
    "model, flags, expected",
    [
        (MIXTRAL, "--world-size 64", "--cut-experts"),
        (MIXTRAL, "--world-size 8 --max-lanes 2", "--max-lanes 3"),
        (LLAMA, "--world-size 512 --block-size 128", "--block-size"),
        (LLAMA, "--world-size 8 --seq-len 16384 --device-gib 80", "--checkpointing"),
        (LLAMA, "--world-size 8 --seq-len 4096 --micro-batch 8 --device-gib 80", "--micro-batch 1"),
        (QWEN, "--world-size 64 --strategy zero2 --device-gib 80", "--strategy zero3"),
        (QWEN, "--world-size 64 --replicas 8 --device-gib 80", "--spread-optimizer"),
        (QWEN, "--world-size 8 --seq-len 4096 --device-gib 80", "--checkpointing --cpu-offload"),
        (QWEN, "--world-size 8 --device-gib 80", "--cpu-offload"),
        (QWEN, "--world-size 8 --seq-len 4096 --device-gib 80", "--world-size 32 --checkpointing"),
        (MIXTRAL, "--world-size 512 --seq-len 1024 --device-gib 8", "--expert-parallel"),
        (MIXTRAL, "--world-size 512 --expert-parallel 2 --device-gib 5", "--expert-parallel"),
    ],
)
def test_each_option_that_is_named_helps_as_much_as_it_says(plan, model, flags, expected):
    report = plan(model, flags)

    assert any(each["flags"].startswith(expected) for each in report["remedies"])
    assert report["fits"] is None or any(each["fits"] for each in report["remedies"])
    for remedy in report["remedies"]:
        cured = plan(model, f"{flags} {remedy['flags']}")
        assert (needed(cured), cured["fits"]) == (remedy["bytes"], remedy["fits"])
        assert needed(cured) < needed(report)


def test_no_option_is_named_without_a_problem(plan):
    assert plan(LLAMA, "--world-size 8 --seq-len 4096 --device-gib 80")["remedies"] == []


@pytest.mark.parametrize(
    "model, flags, expected",
    [
        (LLAMA, "--world-size 8 --seq-len 4096", ""),
        (LLAMA, "--world-size 8 --seq-len 16384", "--checkpointing"),
        (LLAMA, "--world-size 8 --seq-len 512 --accumulate 8 --device-gib 140", "--strategy zero1"),
        (LLAMA, "--world-size 1 --seq-len 4096", "--cpu-offload"),
        (MIXTRAL, "--world-size 64 --seq-len 4096", "--cut-experts"),
    ],
)
def test_the_recommendation_fits_and_reproduces(plan, model, flags, expected):
    best = plan(model, f"--device-gib 80 {flags}")["recommendation"]
    followed = plan(model, f"--device-gib 80 {flags} {best['flags']}")

    assert best["flags"] == expected
    assert followed["fits"] and followed["peak_bytes"] == best["bytes"]
    assert followed["recommendation"]["code"] == best["code"]


def test_a_slow_network_is_spared_unless_the_user_has_chosen(plan):
    flags = "--world-size 64 --seq-len 4096 --network-gbit 100"
    given = plan(LLAMA, flags)
    followed = plan(LLAMA, f"{flags} {given['recommendation']['flags']}")

    def network(report):
        return sum(each["between_nodes"] for each in report["traffic"].values())

    assert network(followed) < 0.7 * network(given)
    assert plan(LLAMA, f"{flags} --replicas 1 --strategy zero3")["recommendation"]["flags"] == ""


def test_nothing_is_recommended_if_nothing_fits(plan):
    report = plan(QWEN, "--world-size 8 --seq-len 1000000 --device-gib 80")

    assert report["recommendation"]["code"] is None
    assert not any(each["fits"] for each in report["remedies"])


def test_experts_too_large_to_gather_lead_to_a_recommendation(plan, capsys):
    flags = "--world-size 512 --seq-len 1024 --device-gib 8"
    main(["plan", str(MIXTRAL), *flags.split()])
    cure = capsys.readouterr().out.partition("For a recommendation, add ")[2]

    assert "expert_mesh" in plan(MIXTRAL, f"{flags} {cure}")["recommendation"]["code"]


def test_a_recommendation_of_offload_says_what_the_host_needs(capsys):
    main(["plan", str(QWEN), "--world-size=8", "--seq-len=4096"])

    # An eighth of 72.7 billion parameters, at 16 bytes each.
    assert "Each rank also keeps 135.48 GiB in the host's memory." in capsys.readouterr().out


def test_two_placements_are_a_usage_error():
    assert main(["plan", str(LLAMA), "--world-size=8", "--block-size=2", "--whole-tensors"]) == 2


def test_traffic_of_tensor_and_expert_parallelism_matches_a_count_by_hand(plan):
    flags = "--world-size 16 --seq-len 1000 --tensor-parallel 2 --expert-parallel 8"
    traffic = plan(MIXTRAL, flags)["traffic"]

    hidden = 32 * 4 * 1000 * 4096 * 2  # blocks, collectives, tokens, width and bytes
    assert traffic["tensor_parallel"] == {"sent": hidden, "between_nodes": 0}
    assert traffic["expert_parallel"] == {"sent": 2 * hidden * 7 // 8, "between_nodes": hidden}


def test_names_stay_text_in_the_code(plan, tmp_path):
    name = 'x\'):\n""" \\ {exit()} # \x1b\ud800é'
    shapes = {f"{name}.0.{key}.weight": [8, 8] for key in ("up", "down")}
    shapes |= {f"{name}emb.weight": [16, 8], "head.weight": [16, 8]}
    (tmp_path / "m.json").write_text(json.dumps(shapes))

    report = plan(tmp_path / "m.json", "--world-size 1 --seq-len 8 --shard-embedding")

    code = report["recommendation"]["code"]
    strings = [e.value for e in ast.walk(ast.parse(code)) if isinstance(e, ast.Constant)]
    assert sorted(strings) == [name, f"{name}emb", "zero3"]
    assert code.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_advice(plan, tmp_path, encoding):
    (tmp_path / "config.json").write_text(MIXTRAL.read_text(), encoding, newline="\r\n")
    flags = "--world-size 8 --seq-len 4096"

    assert plan(tmp_path, flags) | {"model": str(MIXTRAL)} == plan(MIXTRAL, flags)


def test_an_unknown_architecture_needs_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')

    assert main(["plan", str(tmp_path), "--world-size=8"]) == 1
    assert "Install transformers and torch" in capsys.readouterr().err
