"""Llama-8B beside stock FSDP2, as one rank of a job whose other ranks are fake."""

import json

from .rank import output_of

COMMAND = ["mfsdp-fsdp2", "bench", "--workload", "llama-8b", "--json", "--traceback"]


def as_first_rank_of(rank, ranks):
    """Collectives do nothing, so the times show the engines' own cost, and no communication."""
    command = [*COMMAND, "--device", rank.device_type, "--fake-ranks", ranks, "--steps", 5]
    if rank.simulated:
        output = output_of([*command, "--layers", 2], SIMULATED_GPU_DRY="1")
    else:
        output = output_of(command)
    (result,) = json.loads(output)["workloads"]
    engines = {
        each["engine"]: {"step_ms": each["step_ms"], **each["device_memory"]}
        for each in result["engines"]
    }
    assert engines.keys() >= {"mfsdp", "fsdp2"}
    return {"workload": result["workload"], **engines}
