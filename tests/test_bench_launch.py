"""The benchmarks on CPU: under torchrun, on fake ranks, and what they refuse."""

import json
import math
from dataclasses import replace

import pytest
import torch
from bench_commands import output_of, rows_of, run_on_two_nodes, run_under_torchrun
from click.testing import CliRunner
from mfsdp_comm._cli import main as comm_command
from mfsdp_comm._tools.bench import cluster, llama_8b
from mfsdp_fsdp2._bench.llama import outline_llama
from mfsdp_fsdp2._bench.workloads import WORKLOADS
from mfsdp_fsdp2._cli import main
from mfsdp_reshard._cli import main as reshard_command

SMALL = "--workload many-small --layers 1 --json"


def invoke(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_two_nodes_train_as_two_ranks_of_one_host_do():
    line = f"mfsdp-fsdp2 bench {SMALL} --steps 2 --engine mfsdp --backend torch"

    first, second = map(output_of, run_on_two_nodes(line))

    report, alone = json.loads(first), json.loads(invoke(line.partition(" ")[2]).stdout)
    assert (report["ranks"], report["device"], second) == (2, "cpu", "")
    assert rows_of(report)["mfsdp"]["losses"] == rows_of(alone)["mfsdp"]["losses"]


def test_muon_under_torchrun():
    done = run_under_torchrun(f"mfsdp-fsdp2 bench-muon {SMALL} --steps 1")

    rows = rows_of(json.loads(output_of(done)))
    assert list(rows) == ["fsdp2", "mfsdp RowAtomic", "mfsdp TensorAtomic"]


def test_growth_under_torchrun():
    options = f"{SMALL} --repeats 1 --ranks 4 --real-ranks 2"
    done = run_under_torchrun(f"mfsdp-fsdp2 bench-growth {options}")

    report = json.loads(output_of(done))
    assert (report["ranks"], report["training_ranks"]) == (4, 2)
    assert [each["layers"] for each in report["fsdp2_depths"]] == [1, 10]


def test_collectives_under_torchrun():
    done = run_under_torchrun("mfsdp-comm bench --device cpu --size 4K --seconds 1e-3 --json")

    report = json.loads(output_of(done))
    assert (report["ranks"], len(report["results"])) == (2, 6)


def test_resharding_several_cases_on_two_nodes():
    line = "mfsdp-reshard bench --case large --case llama-8b --shrink 32 --repeats 1 --json"

    first, second = map(output_of, run_on_two_nodes(line))

    assert (list(json.loads(first)["milliseconds"]), second) == (["large", "llama-8b"], "")


@pytest.mark.parametrize(
    ("command", "options", "status", "phrase"),
    [
        (comm_command, "--workload llama-8b", 1, "smaller messages with --size"),
        (comm_command, "--workload llama-8b --size 4K", 2, "Leave out --size"),
        (reshard_command, "--case llama-8b", 1, "needs about 75 GiB on this host, which has 8"),
    ],
)
def test_collectives_and_resharding_refuse_with_a_cure(
    command, options, status, phrase, monkeypatch
):
    monkeypatch.setattr(cluster, "_host_bytes", lambda: 8 * 2**30)

    result = CliRunner().invoke(command, f"bench --device cpu {options}".split())

    assert result.exit_code == status
    assert phrase in result.stderr


def test_bf16_is_close_to_fp32_but_not_the_same(monkeypatch):
    line = f"bench {SMALL} --steps 2 --tokens 8 --engine fsdp2 --engine mfsdp"
    exact = rows_of(json.loads(invoke(line).stdout))
    monkeypatch.setitem(WORKLOADS, "many-small", replace(WORKLOADS["many-small"], bf16=True))

    for engine, row in rows_of(json.loads(invoke(line).stdout)).items():
        assert row["losses"] == pytest.approx(exact[engine]["losses"], rel=1e-2)
        assert row["losses"] != pytest.approx(exact[engine]["losses"], rel=1e-6)


def test_fake_ranks_say_so_and_claim_no_agreement():
    result = invoke(f"bench {SMALL} --steps 2 --fake-ranks 8 --engine fsdp2 --engine mfsdp")

    report = json.loads(result.stdout)
    assert (result.exit_code, report["ranks"], report["fake"]) == (0, 8, True)
    assert rows_of(report)["fsdp2"]["backend"] == "fake"
    assert "not compared" in result.stderr


def test_every_benchmark_has_the_shapes_of_llama_3_8b():
    shapes = [tuple(each.shape) for each in outline_llama(WORKLOADS["llama-8b"]).parameters()]

    assert sum(map(math.prod, shapes)) == 8_030_261_248
    assert sorted(shapes) == sorted(llama_8b.ROOT + llama_8b.LAYERS * llama_8b.BLOCK)


@pytest.mark.parametrize("command", ["bench", "bench-muon", "bench-growth"])
def test_a_model_that_cannot_fit_is_refused(command):
    result = invoke(f"{command} --workload llama-8b --layers 10000")

    assert result.exit_code == 1
    assert "llama-8b on 2 ranks needs about" in result.stderr
    assert "Use --device cuda" in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU")
@pytest.mark.parametrize("command", ["bench", "bench-muon", "bench-growth"])
def test_an_absent_device_is_refused(command):
    result = invoke(f"{command} --device cuda")

    assert result.exit_code == 1
    assert "sees no cuda device" in result.stderr


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--fake-ranks 8 --ranks 2", "use no --ranks"),
        ("--workload llama-8b --engine ddp", "Use --engine fsdp2, attach or mfsdp"),
    ],
)
def test_options_that_conflict_are_refused(options, cure):
    result = invoke(f"bench {options}")

    assert result.exit_code == 2
    assert cure in result.stderr


def test_one_nodes_refusal_stops_the_other_with_the_reason():
    fits, too_large = (f"mfsdp-fsdp2 bench {SMALL} --layers {count}" for count in (1, 10**8))

    for done in run_on_two_nodes(fits, too_large):
        assert done.returncode == 1
        assert "On node 1" in done.stderr and "needs about" in done.stderr
