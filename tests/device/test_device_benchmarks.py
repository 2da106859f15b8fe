"""Rehearses every benchmark: small workloads for real, and Llama-8B with nothing computed."""

import json

import pytest
import torch
from bench_commands import output_of, rows_of, run_alone, run_under_torchrun
from device_harness import DEVICE, gpu, on_devices
from mfsdp_comm._tools.bench import meters

pytestmark = pytest.mark.simulated

MIB = 2**20
PARAMETERS = 8_030_261_248
BLOCK, ROOT = 218_112_000, 1_050_677_248
DRY = {"SIMULATED_GPU_DRY": "1"}
TWO_GPUS = {"SIMULATED_GPU_COUNT": "2"}


def report_of(run, line, **environment):
    done = run(f"{line} --device {DEVICE} --json", **TWO_GPUS | environment)
    report = json.loads(output_of(done))
    assert (report["device"], report["device_name"]) == (DEVICE, "Simulated GPU")
    return report


def table_of(line):
    text = output_of(run_alone(f"{line} --device {DEVICE}", **TWO_GPUS))
    assert "Simulated GPU" in text.splitlines()[0]
    assert "allocated MiB  reserved MiB  idle MiB" in text
    return text


def check_memory(memory, least_idle_bytes):
    assert least_idle_bytes / MIB <= memory["idle_allocated_mib"]
    assert memory["idle_allocated_mib"] < memory["peak_allocated_mib"]
    assert memory["peak_allocated_mib"] <= memory["peak_reserved_mib"]


@on_devices(2)
def test_the_clock_stops_only_when_side_streams_have_finished():
    def work():
        with gpu.stream(gpu.Stream()):
            gpu._sleep(10**6)
            return gpu.current_stream().record_event()

    _, finished = meters.timed(torch.device(DEVICE, gpu.current_device()), work)

    assert finished.query()


@on_devices(2)
def test_weighing_gives_the_fullest_rank_and_leaves_out_earlier_garbage():
    device = torch.device(DEVICE, gpu.current_device())
    before = meters.weigh(device, lambda: None)
    cycle = [torch.empty(512 * MIB, dtype=torch.uint8, device=device)]
    cycle.append(cycle)
    del cycle

    nbytes = 64 * MIB * torch.distributed.get_rank()
    memory = meters.weigh(device, lambda: torch.empty(nbytes, dtype=torch.uint8, device=device))

    assert memory.peak_allocated_mib == pytest.approx(before.peak_allocated_mib + 64, abs=1)
    assert memory.peak_reserved_mib < before.peak_reserved_mib + 128


def test_every_engine_trains_to_the_losses_of_ddp():
    line = f"mfsdp-fsdp2 bench --workload many-small --layers 1 --steps 2 --device {DEVICE}"

    done = run_alone(line, **TWO_GPUS)

    lines = output_of(done).splitlines()
    assert "Simulated GPU" in lines[0] and "reserved MiB" in lines[3]
    assert [line.split()[:2] for line in lines[4:]] == [
        ["floor", "-"],
        ["ddp", "simcl"],
        ["fsdp2", "simcl"],
        ["attach", "torch"],
        ["mfsdp", "torch"],
    ]
    assert "losses agree" in done.stderr


def test_llama_8b_as_the_first_of_8_fake_ranks_fits_one_gpu():
    line = "mfsdp-fsdp2 bench --workload llama-8b --fake-ranks 8 --steps 2"

    rows = rows_of(report_of(run_alone, line, **DRY))

    assert list(rows) == ["fsdp2", "mfsdp"]
    for row in rows.values():
        check_memory(row["device_memory"], least_idle_bytes=12 * PARAMETERS / 8)
        assert row["device_memory"]["peak_reserved_mib"] < 60 * 1024
    # Weights and AdamW's moments, and nothing else.
    idle = rows["fsdp2"]["device_memory"]["idle_allocated_mib"]
    assert idle == pytest.approx(12 * PARAMETERS / 8 / MIB, rel=0.01)


def test_llama_8b_as_the_first_of_512_fake_ranks():
    line = "mfsdp-fsdp2 bench --workload llama-8b --fake-ranks 512 --steps 2 --layers 1"

    rows = rows_of(report_of(run_alone, line, **DRY))

    idle = rows["fsdp2"]["device_memory"]["idle_allocated_mib"]
    assert idle == pytest.approx(12 * (BLOCK + ROOT) / 512 / MIB, abs=4)


@pytest.mark.parametrize(
    ("command", "bytes_per_block", "bytes_of_root"),
    [("bench --steps 2", 12, 12), ("bench-muon --steps 1", 12, 8)],
)
def test_llama_8b_under_torchrun(command, bytes_per_block, bytes_of_root):
    line = f"mfsdp-fsdp2 {command} --workload llama-8b --layers 1"

    report = report_of(run_under_torchrun, line, **DRY)

    assert report["ranks"] == 2 and len(rows_of(report)) >= 2
    for row in rows_of(report).values():
        check_memory(
            row["device_memory"], 0.99 * (bytes_per_block * BLOCK + bytes_of_root * ROOT) / 2
        )


def test_muon():
    text = table_of("mfsdp-fsdp2 bench-muon --workload many-small --layers 1 --steps 1")

    assert "mfsdp TensorAtomic" in text


def test_growth():
    text = table_of("mfsdp-fsdp2 bench-growth --layers 1 --repeats 1 --ranks 4 --real-ranks 2")

    assert "under mfsdp, on 2 ranks" in text and "under fsdp2, on 2 ranks" in text


def test_growth_of_llama_8b_under_torchrun_holds_one_model_at_a_time():
    line = "mfsdp-fsdp2 bench-growth --workload llama-8b --layers 1 --repeats 1 --ranks 4"

    report = report_of(run_under_torchrun, f"{line} --real-ranks 2", **DRY)

    for key in ("depths", "fsdp2_depths"):
        shallow, deep = (each["device_memory"]["idle_allocated_mib"] for each in report[key])
        # Seven more blocks, at 12 bytes a parameter, or 16 with gradients, on two ranks.
        assert 11.9 < (deep - shallow) * MIB / (7 * BLOCK / 2) < 20


def test_collectives_beside_matrix_products():
    line = "mfsdp-comm bench --size 4K --seconds 1e-3 --operation all_gather --gemm"

    rows = report_of(run_alone, line, **DRY)["results"]

    assert all(row["gemm_slowdown"] > 0 for row in rows)


def test_collectives():
    assert "torch.distributed" in table_of("mfsdp-comm bench --size 4K --seconds 1e-3")


def test_collectives_of_llama_8b_under_torchrun():
    line = "mfsdp-comm bench --workload llama-8b --seconds 1e-3"

    report = report_of(run_under_torchrun, line, **DRY)

    local, ours, stock = (report["results"][start::3] for start in range(3))
    assert [(row["dtype"], row["bytes"]) for row in ours] == [
        ("bfloat16", 2 * BLOCK),
        ("bfloat16", 2 * ROOT),
        ("float32", 4 * BLOCK),
        ("float32", 4 * ROOT),
    ]
    step = sum(n * row["microseconds"] for n, row in zip((64, 1, 32, 1), ours, strict=True))
    assert report["step_ms"]["torch"] == pytest.approx(step / 1000)
    # The buffers, and for "local" alone its stand-in for the peer.
    for rows, bytes_per_element in ((local, 8), (ours, 6), (stock, 6)):
        peak = rows[-1]["device_memory"]["peak_allocated_mib"]
        assert peak == pytest.approx(bytes_per_element * ROOT / MIB, rel=0.01)


def test_resharding():
    text = table_of("mfsdp-reshard bench --case llama-8b --shrink 32 --repeats 1")

    assert "redistribute" in text and "over gloo" not in text


def test_resharding_llama_8b_under_torchrun():
    report = report_of(run_under_torchrun, "mfsdp-reshard bench --case llama-8b --repeats 1", **DRY)

    memory = report["device_memory"]["llama-8b"]
    half = PARAMETERS / MIB
    assert memory["redistribute"]["idle_allocated_mib"] == pytest.approx(half, rel=0.01)
    assert memory["transfer"]["idle_allocated_mib"] == pytest.approx(2 * half, rel=0.02)


@pytest.mark.parametrize(
    ("line", "gpus", "phrase"),
    [
        ("mfsdp-fsdp2 bench --workload llama-8b", "2", "imitate them with --fake-ranks 8"),
        ("mfsdp-comm bench --ranks 4", "2", "Start at most 2"),
        ("mfsdp-reshard bench --case large", "1", "two or more ranks"),
    ],
)
def test_too_few_gpus_are_refused(line, gpus, phrase):
    done = run_alone(f"{line} --device {DEVICE}", SIMULATED_GPU_COUNT=gpus)

    assert done.returncode == 1 and phrase in done.stderr
