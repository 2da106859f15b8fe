"""The `mfsdp-layout` command."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ._readers.models import find_config, read_model
from ._tool.advice import MAX_BLOCKS, MAX_RANKS
from ._tool.chart import draw_svg, draw_text
from ._tool.estimate import Estimate
from ._tool.options import ALL_LINEAR, DTYPE_BYTES, OPTIMIZERS, STRATEGIES, Options, flag
from ._tool.parameters import Model
from ._tool.report import build_report, example_layouts
from ._tool.text import format_report, printable

_MAX_TEXT_CHARTS = 4
# Options that mean nothing without another.
_NEEDS = {
    "micro_batch": "seq_len",
    "accumulate": "seq_len",
    "checkpointing": "seq_len",
    "implementation": "seq_len",
    "active_experts": "seq_len",
    "gpus_per_node": "seq_len",
    "network_gbit": "seq_len",
    "lora_targets": "lora_rank",
    "frozen_dtype": "lora_rank",
}


def _count(most: int | None = None) -> click.IntRange:
    kind = click.IntRange(1, most)
    kind.name = "integer"
    return kind


_DTYPE = click.Choice(list(DTYPE_BYTES))
_COUNT = _count(1 << 20)
_option = click.option


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mfsdp-layout")
def command() -> None:
    """Plan how a model is sharded, without torch."""


@command.command()
@click.argument("model", type=click.Path(path_type=Path))
@_option("--world-size", type=_COUNT, required=True, help="All the GPUs, of every replica.")
@_option("--device-gib", type=float, help="A GPU's memory. Adds whether the model fits.")
@_option(
    "--seq-len",
    type=_count(1 << 27),
    help="Tokens in a sequence. Adds activations, traffic, and a recommendation with its code.",
)
@_option("--micro-batch", type=_COUNT, default=1, help="Sequences in one forward on one rank.")
@_option("--accumulate", type=_COUNT, default=1, help="Micro-batches in one optimizer step.")
@_option("--checkpointing/--no-checkpointing", help="Recompute each block in backward.")
@_option(
    "--implementation",
    type=click.Choice(["transformers", "plain"]),
    help="Whether norms and the loss work in fp32, as in transformers, or in the compute dtype.  "
    "[default: transformers if there is a config.json]",
)
@_option(
    "--active-experts", type=_COUNT, help="Experts for each token.  [default: from config.json]"
)
@_option("--gpus-per-node", type=_COUNT, default=8, help="GPUs that share NVLink.")
@_option("--network-gbit", type=_COUNT, default=400, help="Gbit/s between nodes, for each GPU.")
@_option(
    "--master-dtype",
    type=_DTYPE,
    default="float32",
    help="The dtype of shards and optimizer state.",
)
@_option("--compute-dtype", type=_DTYPE, default="bfloat16", help="The dtype of gathered weights.")
@_option(
    "--reduce-dtype", type=_DTYPE, help="The dtype of reductions.  [default: the compute dtype]"
)
@_option(
    "--optimizer",
    type=click.Choice(OPTIMIZERS),
    default="adamw",
    help="Whose state to count. momentum is SGD with momentum.",
)
@_option("--lora-rank", type=_COUNT, help="Train only LoRA adapters of this rank.")
@_option("--lora-targets", default=ALL_LINEAR, help="The adapted modules, such as q_proj,v_proj.")
@_option(
    "--frozen-dtype",
    type=_DTYPE,
    help="The dtype of the model under LoRA's adapters.  [default: the compute dtype]",
)
@_option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    default="zero3",
    help="zero2 keeps the weights gathered, and zero1 also keeps the gradients whole.",
)
@_option("--replicas", type=_COUNT, default=1, help="Copies of the model (HSDP).")
@_option("--spread-optimizer", is_flag=True, help="Shard optimizer state over replicas too.")
@_option("--tensor-parallel", type=_COUNT, default=1, help="Ranks that split each matrix.")
@_option("--expert-parallel", type=_COUNT, default=1, help="Ranks that split the experts.")
@_option("--block-size", type=_count(), help="Keep blocks of this many rows on one rank.")
@_option("--whole-tensors", is_flag=True, help="Keep each tensor on one rank.")
@_option("--cut-experts", is_flag=True, help="Shard stacked experts along dimension 1.")
@_option(
    "--max-lanes",
    type=_count(),
    help="The most flat buffers for one block. More can save padding.  [default: as needed]",
)
@_option("--shard-embedding", is_flag=True, help="Give the embedding its own fully_shard call.")
@_option("--cpu-offload", is_flag=True, help="Keep shards and optimizer state on the host.")
@_option("--svg", type=click.Path(path_type=Path), help="Draw the layouts into this file.")
@_option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def plan(model: Path, svg: Path | None, as_json: bool, **values: Any) -> None:
    """Say whether MODEL fits and, given --seq-len, how to shard it.

    MODEL is a safetensors file, a sharded index, a folder, a Hugging Face config.json, or a
    JSON of names and shapes. Only headers are read, and nothing is downloaded. For example:

    \b
        mfsdp-layout plan config.json --world-size 8 --device-gib 80 --seq-len 4096

    The recommendation keeps every option that you give.
    """
    source = click.get_current_context().get_parameter_source
    given = [name for name in values if source(name) is not ParameterSource.DEFAULT]
    for name in "reduce_dtype", "frozen_dtype":
        values[name] = values[name] or values["compute_dtype"]
    options = Options(**values)
    _check(options, given)
    if svg and svg.exists() and model.exists() and svg.samefile(model):
        raise click.ClickException(f"--svg would overwrite {model}. Name another file.")
    estimate, notes = _estimate(model, options)
    report = {"model": str(model), **dict(sorted(values.items())), "notes": notes}
    report |= build_report(estimate, given)
    examples = example_layouts(estimate)
    if svg:
        svg.write_text(draw_svg(examples), encoding="utf-8")
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    sections = format_report(report, options)
    if not options.seq_len:  # With it, the output ends in the code to paste.
        sections += [draw_text(*example) for example in list(examples.items())[:_MAX_TEXT_CHARTS]]
        if len(examples) > _MAX_TEXT_CHARTS:
            sections.append([f"--svg FILE draws all {len(examples)} groups."])
    click.echo("\n\n".join("\n".join(lines) for lines in sections if lines))


def _check(options: Options, given: Sequence[str]) -> None:
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise click.UsageError(f"{flag(name)} has no effect without {flag(needed)}. Add that.")
    if (gib := options.device_gib) is not None and not 0 < gib < 2**33:
        raise click.UsageError(f"--device-gib must be a positive amount of memory, not {gib}.")
    if options.seq_len and options.world_size > MAX_RANKS:
        raise click.UsageError(f"With --seq-len, the limit is {MAX_RANKS:,} ranks.")
    if options.block_size and options.whole_tensors:  # Scripts expect status 2 for this one.
        raise click.UsageError(str(options.contradiction()))
    if problem := options.contradiction():
        raise ValueError(problem)


def _estimate(path: Path, options: Options) -> tuple[Estimate, tuple[str, ...]]:
    shapes, notes = read_model(path)
    config = find_config(path) if options.seq_len or options.tensor_parallel > 1 else {}
    model = Model(shapes, config, options)
    if options.seq_len and len(model.blocks) > MAX_BLOCKS:
        raise ValueError(f"With --seq-len, the limit is {MAX_BLOCKS:,} blocks.")
    estimate = Estimate(model, options)
    if options.seq_len and len(estimate.activations.blocks) < len(model.blocks):
        notes += ("Activations are counted for text alone, not for images or audio.",)
    if options.seq_len and config.get("model_type") == "gpt_oss":
        notes += ("Fused attention is assumed. gpt-oss's default is eager, which needs far more.",)
    return estimate, notes


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and report bad input in one line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can spell every name.
    try:
        command.main(arguments or ["--help"], "mfsdp-layout", standalone_mode=False)
    except click.Abort:
        return 130
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except OSError as error:
        return _fail(f"{error.filename or 'Cannot write'}: {error.strerror}.")
    except ValueError as error:
        return _fail(str(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    click.echo(f"Error: {printable(message)}", err=True)
    return status
