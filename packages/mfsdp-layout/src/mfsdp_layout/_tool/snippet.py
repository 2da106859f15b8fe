"""Writes options as the Python that applies them to `model`.

Names from the user's file appear only as string literals, never in code or in a comment.
"""

from collections.abc import Iterator

from .._placement import RowAtomic
from . import roles
from .options import Options
from .parameters import Model

_TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW(model.parameters(), fused=True)",
    "adamw8bit": "mfsdp_fsdp2.optim.AdamW8bit(model.parameters())",
    "muon": "mfsdp_fsdp2.optim.MuonWithAdamW(model)",
    "momentum": "torch.optim.SGD(model.parameters(), momentum=0.9)",
    "sgd": "torch.optim.SGD(model.parameters())",
}
# The job may run on another release than the planner sees, and new ones deprecate the old name.
_CHECKPOINTING = """\
if hasattr(model, "activation_checkpointing_enable"):
    model.activation_checkpointing_enable()
else:  # An older transformers
    model.gradient_checkpointing_enable({"use_reentrant": False})"""


def write_snippet(model: Model, options: Options) -> str:
    lines = [*_imports(options), "", _expectation(options), *_meshes(options), "options = dict("]
    lines += [*(f"    {argument}," for argument in _arguments(options)), ")"]
    if options.checkpointing and model.config:
        lines.append(_CHECKPOINTING)
    elif options.checkpointing:
        lines.append("# Call each block through torch.utils.checkpoint, with use_reentrant=False.")
    lines += [*_calls(model, options), f"# Then: {_OPTIMIZERS[options.optimizer]}"]
    return "\n".join(lines) + "\n"


def _expectation(options: Options) -> str:
    """transformers loads weights in the files' dtype, which is rarely the one that was planned."""
    master = _dtype(options.master_dtype)
    if not options.lora_rank:
        return f"# Load `model` in {master}, the dtype of its shards."
    frozen = _dtype(options.frozen_dtype)
    return f"# `model` comes from get_peft_model, with a {frozen} base and {master} adapters."


def _dtype(name: str) -> str:
    return f"torch.{_TORCH_DTYPES.get(name, name)}"


def _literal(text: str) -> str:
    """In double quotes, like the rest of the code, unless that would need other escapes."""
    literal = repr(text)
    return literal if {"'", '"'} & set(text) else f'"{literal[1:-1]}"'


def _has_mesh(options: Options) -> bool:
    return max(options.replicas, options.tensor_parallel, options.expert_parallel) > 1


def _imports(options: Options) -> Iterator[str]:
    yield "import torch"
    offload = "CPUOffloadPolicy, " * options.cpu_offload
    yield f"from mfsdp_fsdp2 import {offload}MixedPrecisionPolicy, fully_shard"
    if options.placement != RowAtomic():
        yield f"from mfsdp_layout import {type(options.placement).__name__}"
    if _has_mesh(options):
        yield "from torch.distributed.device_mesh import init_device_mesh"
    if options.cut_experts:
        yield "from torch.distributed.tensor import Shard"


def _meshes(options: Options) -> Iterator[str]:
    def mesh(**inner: int) -> str:
        sizes = {"replicate": options.replicas, **inner, "tp": options.tensor_parallel}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name in inner}
        shape, names = tuple(sizes.values()), str(tuple(sizes)).replace("'", '"')
        return f"init_device_mesh(device.type, {shape}, mesh_dim_names={names})"

    if _has_mesh(options):
        yield 'device = torch.accelerator.current_accelerator() or torch.device("cpu")'
        yield f"mesh = {mesh(shard=options.shards)}"
    if (ranks := options.expert_parallel) > 1:
        yield f"expert_mesh = {mesh(expert_shard=options.shards // ranks, ep=ranks)}"
        yield '# Apply expert parallelism over expert_mesh["ep"] here.'
    if options.tensor_parallel > 1:
        yield '# Apply tensor parallelism over mesh["tp"] here.'


def _axes(shard: str, options: Options) -> str:
    return f'["replicate", "{shard}"]' if options.replicas > 1 else f'["{shard}"]'


def _arguments(options: Options) -> Iterator[str]:
    if _has_mesh(options):
        yield "mesh=mesh" + (_axes("shard", options) if options.tensor_parallel > 1 else "")
    yield f'strategy="{options.strategy}"'
    if options.spread_optimizer:
        yield "spread_optimizer=True"
    if options.placement != RowAtomic():
        yield f"placement={options.placement}"
    if options.cut_experts:
        yield "shard_placement_fn=lambda p: Shard(1) if p.ndim == 3 else None"
    if options.max_lanes:
        yield f"max_lanes={options.max_lanes}"
    if options.max_lanes == 2:
        yield "expert_lanes=False"
    if options.cpu_offload:
        yield "offload_policy=CPUOffloadPolicy()"
    compute, reduce = _dtype(options.compute_dtype), _dtype(options.reduce_dtype)
    yield f"mp_policy=MixedPrecisionPolicy({compute}, reduce_dtype={reduce})"


def _calls(model: Model, options: Options) -> Iterator[str]:
    def module(name: str) -> str:
        prefix = "base_model.model." if options.lora_rank else ""  # from `get_peft_model`
        return f"model.get_submodule({_literal((prefix + name).removesuffix('.'))})"

    if options.shard_embedding and model.embedding:
        yield f"fully_shard({module(roles.module_of(model.embedding.name))}, **options)"
    if options.expert_parallel > 1:
        yield from _expert_calls(model, options)
    for name in dict.fromkeys(map(roles.module_of, model.blocks)):
        yield f"for block in {module(name)}.children():"
        yield "    fully_shard(block, **options)"
    yield "fully_shard(model, **options)"


def _expert_calls(model: Model, options: Options) -> Iterator[str]:
    experts = [each for unit in model.units.values() for each in unit if each.is_expert]
    ends = tuple(dict.fromkeys(f".{roles.module_of(each.name)}" for each in experts))
    yield f'expert_options = options | {{"mesh": expert_mesh{_axes("expert_shard", options)}}}'
    yield "for name, experts in list(model.named_modules()):"
    yield f"    if name.endswith({ends!r}):"
    yield "        fully_shard(experts, **expert_options)"
    yield "        # An expert's gradient sums the tokens of all data-parallel ranks."
    yield f"        experts.set_gradient_divide_factor({options.data_ranks})"
