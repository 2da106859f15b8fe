"""Every probe, in the order of running. What is likeliest to hang comes last."""

from typing import NamedTuple


class Probe(NamedTuple):
    name: str
    body: str  # "module:function". Each rank calls it with a `Rank` and `arguments`.
    arguments: tuple = ()
    ranks: int = 1
    counts: bool = True  # False if it runs none of our code: a failure is then only recorded.


class Stage(NamedTuple):
    """Probes that run at the same time, if the cores allow. Each gets `seconds`."""

    seconds: float
    probes: list[Probe]


def probe(name, body, *arguments, **options):
    return Probe(name, f"gpu_probes.{body}", arguments, **options)


def on_both_engines(name, body):
    return [probe(name, body, "mfsdp"), probe(f"{name}-fsdp2", body, "fsdp2", counts=False)]


def on_several_ranks(ranks, *names):
    return [probe(f"{name}-{ranks}", f"several_ranks:{name}", ranks=ranks) for name in names]


ONE_RANK = [
    probe("device-tests", "suites:device_tests"),
    probe("vendor-tests", "suites:vendor_tests"),
    probe("demo", "demo_runs:command_line"),
    probe("demo-adamw8bit", "demo_runs:option", "--optimizer", "adamw8bit"),
    probe("demo-muon", "demo_runs:option", "--optimizer", "muon"),
    probe("demo-mxfp8", "demo_runs:option", "--quantize", "mxfp8"),
    probe("demo-fp8", "demo_runs:option", "--quantize", "fp8"),
    probe("demo-backend", "demo_runs:vendor_backend"),
    probe("demo-model", "demo_runs:pretrained_model"),
    *on_both_engines("bf16", "one_rank:bf16"),
    *on_both_engines("checkpointing", "one_rank:checkpointing"),
    *on_both_engines("compile", "one_rank:compiled_blocks"),
    *on_both_engines("offload", "one_rank:offload"),
    *on_both_engines("grad-scaler", "one_rank:grad_scaler"),
    *on_both_engines("steady", "one_rank:steady_steps"),
]
STREAMS = [
    probe("slow-backend", "streams:slow_backend"),
    probe("teacher", "streams:teacher"),
    probe("control", "streams:control"),
    *on_both_engines("graph", "graph:captured_step"),
]
TWO_RANKS = [
    probe("demo-2", "demo_runs:option", "--optimizer", "adamw", ranks=2),
    *on_several_ranks(2, "contract", "hsdp", "lanes", "attach", "reshard"),
]
FOUR_RANKS = on_several_ranks(4, "contract", "hsdp", "lanes", "attach", "reshard", "stages")

# The limits add up to less than ten minutes, with a minute left for installing and importing.
STAGES = [
    Stage(20, [probe("machine", "machine:describe")]),
    Stage(130, ONE_RANK),
    Stage(30, STREAMS),
    # These are timed, and fill the GPU's memory.
    Stage(80, [probe("llama-8b-8", "llama:as_first_rank_of", 8)]),
    Stage(80, [probe("llama-8b-512", "llama:as_first_rank_of", 512)]),
    Stage(20, [probe("transport", "machine:transport", ranks=2, counts=False)]),
    Stage(70, TWO_RANKS),
    # In halves: on a shared GPU, NCCL's kernels spin while a peer waits for its turn.
    Stage(55, FOUR_RANKS[:3]),
    Stage(55, FOUR_RANKS[3:]),
]
