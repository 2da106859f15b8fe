"""`mfsdp-comm` on one host. tests/test_two_hosts.py covers several."""

import importlib.util
import json
import os
import socket
import tempfile
import textwrap
from typing import NamedTuple

import pytest
import torch.distributed as dist
from mfsdp_comm import _registry
from mfsdp_comm._cli import main
from mfsdp_comm._errors import SelectionError
from mfsdp_comm._tools.job import Job
from mfsdp_comm.testing import RankPool

PLUG_INS = """
    import os, time
    from mfsdp_comm import TorchBackend

    class Flips(TorchBackend):
        name, interface_version = "flips", 1

        @classmethod
        def diagnose(cls, device):
            return {"firmware": "1.2.3"}

        def _all_gather(self, output, shard, op):
            handle = super()._all_gather(output, shard, op)
            handle.wait()
            if self.rank == 1 and self.registered:
                output[2] = 0
            return handle

    class Hangs(TorchBackend):
        name, interface_version = "hangs", 1

        def _register(self):
            time.sleep(600)

    class Exits(TorchBackend):
        name, interface_version = "exits", 1

        def _register(self):
            os._exit(7)

    class Picky(TorchBackend):
        name, interface_version = "picky", 1
        preflight_shard_bytes = 17 << 20

        def _open(self):
            super()._open()
            if self.global_ranks == (1, 3):
                raise ValueError("not on odd ranks")

        def _all_gather(self, output, shard, op):
            if shard.nbytes >= self.preflight_shard_bytes:
                raise RuntimeError("the large path is broken")
            return super()._all_gather(output, shard, op)

    class Absent(TorchBackend):
        name, interface_version = "absent", 1

        @classmethod
        def unavailable_reason(cls, device):
            return "no adapter. Fit one."
"""


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    (tmp_path / "faulty_backends.py").write_text(textwrap.dedent(PLUG_INS))
    (tmp_path / "exits_on_import.py").write_text("raise SystemExit('no driver')")
    metadata = tmp_path / "faulty-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    names = ("flips", "hangs", "exits", "picky", "absent")
    entries = [f"{name} = faulty_backends:{name.title()}" for name in names]
    (metadata / "entry_points.txt").write_text(
        "\n".join(["[mfsdp.backends]", "broken = exits_on_import:Backend", *entries])
    )
    monkeypatch.syspath_prepend(tmp_path)


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def json(self):
        return json.loads(self.output)


def run_here(arguments, environment):
    dist.destroy_process_group()
    os.environ.update(environment)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        os.dup2(output.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        output.seek(0)
        errors.seek(0)
        return Outcome(stopped.value.code, output.read(), errors.read())


def command(line, **environment):
    """Runs in a pool's process, which has imported torch already."""
    arguments = line.split() + ([] if line.startswith("backends") else ["--device", "cpu"])
    with RankPool(1) as pool:
        return pool.run(run_here, arguments, environment)[0]


def test_backends_says_why_each_can_or_cannot_run(plug_ins):
    outcome = command("backends --json")
    found = {each["name"]: each for each in outcome.json["backends"]}

    assert outcome.status == 1
    assert [found[name]["state"] for name in ("shm", "torch")] == ["usable"] * 2
    assert found["absent"] == {
        "name": "absent",
        "package": "faulty 1",
        "state": "unusable",
        "detail": "no adapter. Fit one.",
    }
    assert found["broken"]["state"] == "broken" and "no driver" in found["broken"]["detail"]


@pytest.mark.parametrize("names, status", [("shm torch", 0), ("shm absent", 1), ("smh", 1)])
def test_backends_fails_if_a_named_one_cannot_run(plug_ins, names, status):
    outcome = command(f"backends {names}")
    assert outcome.status == status
    assert [line.split()[0] for line in outcome.output.splitlines()] == names.split()


@pytest.mark.parametrize(
    "name, package", [("mori", "mori"), ("rccl_sdma", "nccl"), ("misspelled", "nccl")]
)
def test_install_commands_use_paths_and_not_pypi(monkeypatch, name, package):
    monkeypatch.setattr(_registry, "installed", dict)
    with pytest.raises(SelectionError, match=f"`pip install ./packages/mfsdp-comm-{package}`"):
        _registry.find(name)


def test_preflight_passes_and_names_the_backend_that_ran():
    outcome = command("preflight --backend auto --ranks 3 --size 64K", MFSDP_COLOUR="green")
    assert outcome.status == 0, outcome
    for phrase in ("rank 0, rank 1, rank 2", "MFSDP_COLOUR: green", "within the node, on shm"):
        assert phrase in outcome.output


@pytest.mark.parametrize(
    "arguments, ranks, cause",
    [
        ("flips", [1], "all_gather of 6 x bfloat16 gave wrong bits in 1 of 6 elements, first at 2"),
        ("hangs --timeout 2", [0, 1], "did not finish within 2 s"),
        ("exits", [0, 1], "died with status 7"),
        ("absent", [0, 1], "no adapter. Fit one."),
        ("smh", [0, 1], "unknown backend"),
    ],
)
def test_preflight_names_the_node_the_cause_and_the_cure(plug_ins, arguments, ranks, cause):
    outcome = command(f"preflight --json --size 64K --backend {arguments}")
    (failure,) = outcome.json["failures"]

    assert outcome.status == 1 and not outcome.json["ok"]
    assert failure["node"].startswith("node 0") and failure["ranks"] == ranks
    assert cause in failure["cause"] and failure["cure"]
    assert outcome.json["facts"].get("flips: firmware") == ("1.2.3" if ranks == [1] else None)


def test_preflight_takes_a_backends_path_for_large_shards(plug_ins):
    (failure,) = command("preflight --json --backend picky").json["failures"]
    assert "the large path is broken" in failure["cause"]


def test_preflight_tries_the_shard_groups_that_it_is_given(plug_ins):
    line = "preflight --json --size 64K --backend picky --ranks 4 --shard-ranks 2"
    assert command(line).json["passed"][1:] == [
        f"collectives within the node, on torch: node 0 ({socket.gethostname()})",
        "collectives in shard groups, on picky: all nodes",
    ]
    (failure,) = command(f"{line} --shard-stride 2").json["failures"]
    assert failure["ranks"] == [1, 3] and "not on odd ranks" in failure["cause"]


@pytest.mark.parametrize(
    "arguments, status, phrase",
    [
        ("--shard-ranks 2 --shard-stride 2", 1, "2 ranks do not divide into groups"),
        ("--shard-stride 2", 2, "needs --shard-ranks"),
        ("--shard-ranks 2 --hsdp", 2, "Leave out --hsdp"),
    ],
)
def test_preflight_refuses_impossible_shard_groups(arguments, status, phrase):
    outcome = command(f"preflight {arguments}")
    assert outcome.status == status and phrase in outcome.output + outcome.errors


def test_preflight_finds_a_wrong_interface_before_using_it():
    outcome = command("preflight", GLOO_SOCKET_IFNAME="nowhere0")
    assert outcome.status == 1
    assert "Cause: GLOO_SOCKET_IFNAME names 'nowhere0'" in outcome.output


def test_bench_uses_the_definitions_of_nccl_tests():
    operations = "--operation all_gather --operation reduce_scatter --operation all_reduce"
    outcome = command(f"bench --json --backend shm --ranks 3 --size 4K --seconds 1e-3 {operations}")
    rows = outcome.json["results"]

    assert outcome.status == 0
    assert [row["contender"] for row in rows] == ["local", "shm", "torch.distributed"] * 3
    for row in rows:
        assert row["bytes"] == 4092  # Rounded down to whole elements for each rank.
        assert row["algorithm_gb_per_s"] == pytest.approx(4.092 / row["microseconds"])
        share = 4 / 3 if row["operation"] == "all_reduce" else 2 / 3
        assert row["bus_gb_per_s"] == pytest.approx(share * row["algorithm_gb_per_s"])


def test_bench_beside_matrix_products():
    outcome = command("bench --backend shm --gemm --size 4K --seconds 1e-3 --operation all_gather")
    (row,) = [line.split() for line in outcome.output.splitlines() if " shm  " in line]
    assert outcome.status == 0 and "gemm slowdown" in outcome.output
    assert len(row) == 10 and all(float(slowdown) > 0 for slowdown in row[-2:])


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="mpi4py is not installed")
def test_bench_beside_mpich():
    outcome = command("bench --json --mpich --size 4K --seconds 1e-3")
    assert outcome.status == 0, outcome
    assert [row["contender"] for row in outcome.json["results"]].count("mpich") == 2


@pytest.mark.parametrize(
    "arguments, status, phrase",
    [
        ("--backend flips --size 4K", 1, "With flips on rank 1, all_gather of 1024 x float32 gave"),
        ("--backend absent", 1, "rank 0, rank 1: no adapter"),
        ("--size 4X", 2, "not a size"),
    ],
)
def test_bench_fails_with_the_reason(plug_ins, arguments, status, phrase):
    outcome = command(f"bench {arguments}")
    assert outcome.status == status and phrase in outcome.errors


@pytest.mark.parametrize("store_is_kept", [False, True])
def test_the_restart_count_parts_keys_only_in_a_kept_store(store_is_kept, tmp_path, monkeypatch):
    """In a new store, nodes whose agents have counted different restarts must still meet."""
    job = Job(0, 2, 0, "node 0", "cpu", tmp_path / "store")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(store_is_kept))
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    first = job.connect("board", 5)
    first.set("note", "")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert job.connect("board", 5).check(["note"]) is not store_is_kept
