"""Runs training steps on a dry simulated GPU, beside what `mfsdp-layout plan` says of them.

It prints a line of JSON for each case, and needs SIMULATED_GPU_DRY=1.
"""

import argparse
import contextlib
import dataclasses
import gc
import io
import json
import math
import sys
import tempfile
from pathlib import Path

import simulated_gpu
import torch
import torch.distributed as dist
from cluster_bench.cases import CASES
from cluster_bench.host import DryHost
from cluster_bench.model import Decoder
from cluster_bench.rank import make_step
from mfsdp_layout._cli import main
from torch.testing._internal.distributed.fake_pg import FakeStore

EXAMPLES = Path(__file__).parents[2] / "packages" / "mfsdp-layout" / "examples"
# The planner knows neither `memory_budget` nor `quantize`.
BENCHMARK = [name for name, case in CASES.items() if not (case.root_options or case.mxfp8_blocks)]
# Each of these is transformers' own Llama, sharded by the code that the planner prints.
LLAMA = {
    "llama": "--world-size 8 --seq-len 4096 --strategy zero3 --no-checkpointing",
    "llama-checkpointed": "--world-size 16 --seq-len 512 --micro-batch 2 --strategy zero3 "
    "--checkpointing --replicas 1",
    "llama-zero2": "--world-size 32 --seq-len 2048 --strategy zero2 --no-checkpointing "
    "--replicas 4 --spread-optimizer --accumulate 2",
    "llama-zero1": "--world-size 8 --seq-len 1024 --strategy zero1 --no-checkpointing",
    "llama-lora": "--world-size 8 --seq-len 4096 --strategy zero3 --no-checkpointing "
    "--lora-rank 16 --lora-targets q_proj,v_proj",
}


def plan(document, flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        (path := Path(folder, "model.json")).write_text(json.dumps(document))
        assert main(["plan", str(path), "--json", "--reduce-dtype=float32", *flags.split()]) == 0
    return json.loads(out.getvalue())


def benchmark_case(name, layers):
    case = CASES[name]
    shape = dataclasses.replace(case.shape, layers=layers or case.shape.layers)
    with torch.device("meta"):
        shapes = {key: each.shape for key, each in Decoder(shape, False).named_parameters()}
    ranks = math.prod(case.mesh)
    flags = f"--world-size {ranks} --replicas {ranks // case.mesh[-1]} --seq-len {case.tokens} "
    flags += "--shard-embedding" + " --checkpointing" * case.recompute
    flags += " --cpu-offload" * case.offload + " --optimizer adamw8bit" * case.adamw8bit
    case = dataclasses.replace(case, shape=shape)
    return plan(shapes, flags), lambda: make_step("mfsdp", case, {}, {})


def llama_case(name, layers):
    config = json.loads((EXAMPLES / "llama-3-8b.json").read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    report = plan(config, LLAMA[name])
    assert report["recommendation"]["flags"] == ""
    return report, lambda: transformers_step(config, report)


def transformers_step(config, report):
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
        if rank := report["lora_rank"]:
            import peft

            adapters = peft.LoraConfig(r=rank, target_modules=report["lora_targets"].split(","))
            model = peft.get_peft_model(model.bfloat16(), adapters)
    exec(report["recommendation"]["code"], {"model": model})
    if report["checkpointing"]:  # The simulated GPU has no generator whose state could be kept.
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    model.to_empty(device="sim")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    tokens = torch.zeros(report["micro_batch"], report["seq_len"], dtype=torch.long, device="sim")
    # A dry run has no values from which transformers could tell that no mask is needed.
    sys.modules[transformers.LlamaModel.__module__].create_causal_mask = lambda **_: None

    def step():
        for _ in range(report["accumulate"]):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        model.zero_grad()

    return step


def sent_bytes(trace, report):
    """What rings would send. A trace names no groups, so a spread optimizer's cannot be told."""
    if report["spread_optimizer"]:
        return None
    replicas = report["replicas"]
    share = 1 - replicas / report["world_size"]
    shares = dict.fromkeys(("allgather", "reduce_scatter", "alltoall"), share)
    shares["allreduce"] = 2 * (1 - 1 / replicas)
    launches = trace.launches
    return round(sum(e.nbytes * shares[k] for e in launches for k in shares if k in e.name))


def compare(name, layers):
    report, build = (llama_case if name in LLAMA else benchmark_case)(name, layers)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=report["world_size"])
    gc.collect()
    before = torch.accelerator.memory_allocated()
    with DryHost() if report["cpu_offload"] else contextlib.nullcontext():
        step = build()
        step()
        with simulated_gpu.Trace() as trace:
            step()
    dist.destroy_process_group()
    return {
        "case": name,
        "planned_peak": report["peak_bytes"],
        "peak": max(each.peak_bytes for each in trace.launches) - before,
        "planned_sent": sum(each["sent"] for each in report["traffic"].values()),
        "sent": sent_bytes(trace, report),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*BENCHMARK, *LLAMA])
    parser.add_argument("--layers", type=int, help="replaces the models' number of blocks")
    arguments = parser.parse_args()
    for each in arguments.cases:
        print(json.dumps(compare(each, arguments.layers)), flush=True)
