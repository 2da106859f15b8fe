"""`mfsdp-fsdp2 bench`: that it compares like with like and reports truly, not how fast it is."""

import json
import math
import multiprocessing
import os
import sys
from functools import partial

import click
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from mfsdp_fsdp2._bench import command
from mfsdp_fsdp2._bench.engines import ENGINES, Engine, build_ddp
from mfsdp_fsdp2._bench.growth import Depth, Sharding, format_depths, format_shardings
from mfsdp_fsdp2._bench.measure import Measurement, rounds_within
from mfsdp_fsdp2._bench.memory import IS_MEASURABLE
from mfsdp_fsdp2._bench.report import compare, format_table
from mfsdp_fsdp2._bench.two_hosts import Link
from mfsdp_fsdp2._bench.workloads import WORKLOADS
from mfsdp_fsdp2._cli import main

MIB = 2**20


def bench(*arguments):
    small = ["--workload", "many-small", "--layers", "2", "--steps", "2"]
    return CliRunner().invoke(main, ["bench", *small, *arguments], catch_exceptions=False)


def rows_of(result):
    (comparison,) = json.loads(result.stdout)["workloads"]
    return {row["engine"]: row for row in comparison["engines"]}


@pytest.fixture
def add_engine(monkeypatch):
    (option,) = (each for each in command.bench.params if "--engine" in each.opts)

    def add(name, build):
        monkeypatch.setitem(ENGINES, name, Engine(name, build))
        monkeypatch.setattr(option, "type", click.Choice(list(ENGINES)))
        return f"--engine={name}"

    return add


def build_with_one_frozen_matrix(workload, backend):
    trainer = build_ddp(workload, backend)
    trainer.optimizer.param_groups[0]["params"].pop(-1)
    return trainer


def build_with_passing_ballast(workload, backend):
    """Each rank holds 100 MiB of its own for an instant of each step."""

    def hold(*_):
        torch.ones(100 * MIB, dtype=torch.uint8)

    trainer = build_ddp(workload, backend)
    trainer.optimizer.register_step_post_hook(hold)
    return trainer


def build_with_shared_ballast(path, workload, backend):
    trainer = build_ddp(workload, backend)
    trainer.model.ballast = torch.from_file(path, True, 100 * MIB, dtype=torch.uint8).fill_(1)
    return trainer


def build_and_die_on_rank_1(workload, backend):
    if dist.get_rank() == 1:
        os._exit(7)
    return build_ddp(workload, backend)


def test_every_engine_trains_the_same_model_on_the_same_data(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)

    result = bench("--json", "--ranks", "3", "--backend", "torch")

    assert result.exit_code == 0, result.output
    assert "zero3 is left out: DeepSpeed is not installed" in result.stderr
    rows = rows_of(result)
    backends = {name: row["backend"] for name, row in rows.items()}
    assert backends == {
        "floor": None,
        "ddp": "gloo",
        "fsdp2": "gloo",
        "attach": "torch",
        "mfsdp": "torch",
    }
    expected = rows["ddp"]["losses"]
    assert len(expected) == 3
    assert expected[-1] < expected[0]
    assert rows["floor"]["losses"] == pytest.approx(expected[:1])
    assert rows["fsdp2"]["losses"] == pytest.approx(expected)
    assert rows["attach"]["losses"] == pytest.approx(expected)
    assert rows["mfsdp"]["losses"] == pytest.approx(expected)
    assert all(len(row["steps_ms"]) == 2 for row in rows.values())


def test_repeating_the_backend_compares_backends():
    result = bench("--json", "--engine=attach", "--backend=shm", "--backend=torch")

    assert result.exit_code == 0, result.output
    first, second = json.loads(result.stdout)["workloads"][0]["engines"]
    assert (first["backend"], second["backend"]) == ("shm", "torch")
    assert first["losses"] == pytest.approx(second["losses"])
    assert "losses agree" in result.stderr


def test_losses_that_disagree_fail_the_run(add_engine):
    result = bench("--engine=ddp", add_engine("faulty", build_with_one_frozen_matrix))

    assert result.exit_code == 1
    assert "many-small: faulty has loss" in result.stderr
    assert "at step 2, but ddp has" in result.stderr


@pytest.mark.skipif(not IS_MEASURABLE, reason="Only Linux reports proportional set sizes")
def test_memory_counts_shared_pages_once_and_each_engine_apart(add_engine, tmp_path):
    private = add_engine("private", build_with_passing_ballast)
    shared = add_engine("shared", partial(build_with_shared_ballast, str(tmp_path / "ballast")))

    rows = rows_of(bench("--json", "--engine=ddp", private, shared))

    plain = rows["ddp"]["peak_mib"]
    assert 0 < plain < 40
    assert rows["private"]["peak_mib"] == pytest.approx(plain + 200, abs=15)
    assert rows["shared"]["peak_mib"] == pytest.approx(plain + 100, abs=15)


def test_a_dead_rank_ends_the_run_and_its_peers(add_engine):
    before = set(multiprocessing.active_children())

    result = bench(add_engine("fragile", build_and_die_on_rank_1))

    assert result.exit_code == 1
    assert "Rank 1 of fragile on many-small died with status 7" in result.stderr
    assert set(multiprocessing.active_children()) <= before


def test_a_backend_that_cannot_be_used_is_refused():
    unknown = bench("--engine=mfsdp", "--backend=pigeon")
    unused = bench("--engine=ddp", "--backend=torch")

    assert unknown.exit_code == 1
    assert "pigeon" in unknown.stderr
    assert "Traceback" not in unknown.stderr
    assert unused.exit_code == 2
    assert "Add --engine mfsdp" in unused.stderr


def test_a_lone_engine_does_not_claim_agreement():
    result = bench("--engine=floor", "--engine=mfsdp")

    assert result.exit_code == 0, result.output
    assert "not compared" in result.stderr


def test_the_slowest_machine_still_times_enough_steps_for_a_spread():
    assert list(rounds_within(seconds=0)) == [0, 1]


def test_the_table_shows_medians_and_their_ratios():
    measurements = [
        Measurement(ENGINES["floor"], None, None, [0.1, 0.1, 0.1], [3.0]),
        Measurement(ENGINES["fsdp2"], "gloo", 9 * MIB, [0.5, 0.7, 0.6], [3.0, 2.0]),
        Measurement(ENGINES["mfsdp"], "shm", 4 * MIB, [9.0, 0.2, 0.1, 0.15, 0.25], [3.0, 2.0]),
    ]

    table = format_table(compare(WORKLOADS["comm-bound"], measurements))

    assert [line.split() for line in table.splitlines()[2:]] == [
        ["floor", "-", "100.0", "0%", "1.00", "6.00", "-", "-"],
        ["fsdp2", "gloo", "600.0", "17%", "6.00", "1.00", "9", "2.000000"],
        ["mfsdp", "shm", "200.0", "50%", "2.00", "3.00", "4", "2.000000"],
    ]


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_losses_that_are_not_finite_never_agree(loss):
    measurements = [
        Measurement(ENGINES[name], "gloo", None, [0.1, 0.1], [3.0, loss])
        for name in ("ddp", "fsdp2")
    ]

    comparison = compare(WORKLOADS["comm-bound"], measurements)

    assert comparison.disagreements[0] == f"comm-bound: ddp has loss {loss} at step 2"
    assert comparison.engines[0].losses == [3.0, None]


def test_growth_compares_two_depths_and_shards_a_405b_model_with_both_engines():
    arguments = ["bench-growth", "--layers=1", "--repeats=1", "--real-ranks=2", "--json"]

    result = CliRunner().invoke(main, arguments, catch_exceptions=False)

    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [each["layers"] for each in report["depths"]] == [1, 10]
    shardings = {each["engine"]: each for each in report["shardings"]}
    assert shardings["fsdp2"]["parameters"] == shardings["mfsdp"]["parameters"] == 405_853_388_800
    assert shardings["mfsdp"]["peak_mib"] < 1024
    [counted] = report["coordination"]
    assert counted["ranks"] == 2 and counted["writes_per_step"] > 0 < counted["descriptors"]


def test_growth_tables_give_the_deep_model_over_the_shallow_one():
    depths = [Depth(2, set_up_ms=100, step_ms=4), Depth(20, set_up_ms=950, step_ms=44)]

    text = format_depths("title", depths) + "\n"
    text += format_shardings([Sharding("mfsdp", 7000, seconds=1.5, peak_mib=300)], 1024)

    rows = [line.split() for line in text.splitlines()]
    assert ["growth", "9.5", "11.0"] in rows
    assert ["mfsdp", "1.50", "300"] in rows
    assert "7,000 meta parameters for 1,024 fake ranks" in text


@pytest.mark.parametrize("other", ["--ranks=4", "--fake-ranks=2", "--backend=shm"])
def test_two_hosts_refuses_options_that_it_would_ignore(other):
    result = bench("--two-hosts=0.7", other)
    assert result.exit_code == 2 and "leave out" in " ".join(result.output.split())


def test_a_slow_link_reports_the_share_that_it_came_to():
    assert Link(100e6, 50e6).describe(floor_ms=4000).endswith("in 50% of the floor's step")
    assert "unlimited" in Link(100e6, None).describe(floor_ms=4000)
