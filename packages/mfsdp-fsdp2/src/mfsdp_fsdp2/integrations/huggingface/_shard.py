"""Finds a model's blocks, and shards them with either engine."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, TypeVar

import accelerate
import torch
import torch.distributed as dist
import transformers
from mfsdp_comm import Backend
from mfsdp_comm.control import Control
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ... import _compat as compat
from ..._attach import attach
from ..._device.mesh import default_mesh
from ..._fully_shard import fully_shard
from ..._module import plain_class, register_fsdp_forward_method
from ..._tensor import broadcast_first
from .._adapting import refuse
from ._ranks import first_ranks_value, together

_Model = TypeVar("_Model", bound=nn.Module)


def shard_model(
    model: _Model,
    *,
    engine: Literal["mfsdp", "torch"] = "mfsdp",
    backend: str | type[Backend] | None = None,
    mesh: DeviceMesh | None = None,
    **options: Any,
) -> _Model:
    """Shard a `transformers` or PEFT model in place, block by block. Call it on every rank.

    All ranks take the first rank's weights, so the others may build the model on the meta device.
    `engine="torch"` uses stock FSDP2 with `backend` attached. `options` go to `fully_shard`.
    """
    mesh = mesh or default_mesh()
    with together("shard_model"):
        _check(model, engine, mesh)
    on_meta = first_ranks_value(any(each.is_meta for each in model.parameters()), "shard_model")
    if on_meta and engine == "torch":
        raise ValueError(
            'With engine="torch" the first rank needs a model with weights, but its model is on '
            "the meta device. Use load_sharded, or build it there on the CPU."
        )
    if on_meta:
        _compute_buffers(model)
    _share_computed_buffers(model, mesh)
    if engine == "mfsdp":
        for block in _blocks(model):
            fully_shard(block, mesh=mesh, backend=backend, **options)
        fully_shard(model, mesh=mesh, backend=backend, **options)
    else:
        _shard_with_torch(model, mesh, options)
        attach(model, backend)
    sharded: Any = type(model)
    model.__class__ = _adapted_class(sharded, hasattr(model, "generate"))
    return model


@functools.cache
def _adapted_class(sharded: type, generates: bool) -> type:
    """A class rather than attributes, so that `unshard_model` leaves nothing behind."""
    # Trainer goes by this name to tell that a model's labels need shifting.
    members: dict[str, Any] = {compat.NAME_METHOD: lambda self: plain_class(sharded).__name__}
    members[compat.DDP_IGNORED] = _DDP_REFUSAL
    if generates:
        members["generate"] = _generate
    return type(sharded.__name__, (sharded,), members)


def _refuse_ddp(model: nn.Module) -> NoReturn:
    raise RuntimeError(
        "DDP cannot wrap a sharded model. Use prepare from mfsdp_fsdp2.integrations.huggingface in "
        "place of accelerate's."
    )


_DDP_REFUSAL = property(_refuse_ddp)


def is_adapted(model: object) -> bool:
    """Whether `shard_model` has sharded `model`, or a model within it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(getattr(type(each), compat.DDP_IGNORED, None) is _DDP_REFUSAL for each in modules)


@torch.no_grad()
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathers the root throughout: `generate` calls parts of the model without its forward."""
    inherited = getattr(super(fsdp.FSDPModule, model), "generate", None)
    vars(model)["_mfsdp_generate"] = inherited or model.__getattr__("generate")  # PEFT delegates
    register_fsdp_forward_method(model, "_mfsdp_generate")
    return vars(model).pop("_mfsdp_generate")(*args, **kwargs)


def pretrained_in(model: nn.Module) -> Any:
    """The outermost `transformers` model: `model` itself, or the one that PEFT wraps."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise TypeError(f"Expected a transformers or PEFT model, not a {type(model).__name__}.")


def check_sharded(model: object, caller: str) -> None:
    if not isinstance(model, fsdp.FSDPModule):
        raise ValueError(
            f"{caller} needs a model from shard_model or load_sharded, but this "
            f"{type(model).__name__} is not sharded. Add PEFT adapters first, then shard: give "
            "peft_config to load_sharded, not to the trainer."
        )


def _check(model: nn.Module, engine: str, mesh: DeviceMesh) -> None:
    pretrained = pretrained_in(model)
    if engine not in ("mfsdp", "torch"):
        raise ValueError(f'engine must be "mfsdp" or "torch", not {engine!r}.')
    if any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError(
            "This model is already sharded. Shard it once, after adding PEFT adapters, and load "
            "it without distributed_config or tp_plan."
        )
    spread = len(set(getattr(pretrained, "hf_device_map", None) or ())) > 1
    refuse(
        "The Hugging Face adapter",
        {
            ("quantized models", "load the model's unquantized weights"): getattr(
                pretrained, "is_quantized", False
            ),
            ("a device_map", "drop it: each rank keeps its share on its own device"): spread,
            ("a mesh without some ranks", "call fully_shard yourself"): (
                mesh.size() != dist.get_world_size()
            ),
        },
    )


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers. Those tied to anything outside them stay with the root."""
    names = set(pretrained_in(model)._no_split_modules or ())
    found = list(_outermost(model, names)) or list(_listed_layers(model))
    everywhere = _uses(model)
    return [
        block
        for block in dict.fromkeys(found)
        if (uses := _uses(block)) and all(everywhere[key] == count for key, count in uses.items())
    ]


def _outermost(module: nn.Module, class_names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        # A lone module of such a class, often the embeddings, may be read without being called.
        if type(child).__name__ in class_names and isinstance(module, nn.ModuleList):
            yield child
        else:
            yield from _outermost(child, class_names)


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """For models that name no blocks: the composite members of the outermost lists."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if (
            isinstance(module, nn.ModuleList)
            and is_callable
            and any(True for _ in child.children())
        ):
            yield child
        else:
            yield from _listed_layers(child)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _computed_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Buffers that checkpoints leave out, such as rotary frequencies."""
    pretrained = pretrained_in(model)
    stored = pretrained.state_dict(keep_vars=True)
    paths = (
        name.rpartition(".")
        for name, _ in pretrained.named_buffers(remove_duplicate=False)
        if name not in stored
    )
    return [(pretrained.get_submodule(path), key) for path, _, key in paths]


def _compute_buffers(model: nn.Module) -> None:
    """Run the model's own initializer, which can reach nothing but these buffers."""
    if not all(each.is_meta for each in model.parameters()):
        return  # It would overwrite weights. The first forward names any buffer left unset.
    if transformers.__version__.startswith("4."):
        _construct_buffers(model)
        return
    for module, key in _computed_buffers(model):
        buffer = getattr(module, key)
        if buffer.is_meta:
            unset = torch.nan if buffer.is_floating_point() else 0
            setattr(module, key, torch.full_like(buffer, unset, device="cpu"))
    _forget_initialization(model)
    pretrained_in(model).initialize_weights()
    _forget_initialization(model)


def _construct_buffers(model: nn.Module) -> None:
    """Before transformers 5 only constructors compute them, so build a twin without weights."""
    pretrained = pretrained_in(model)
    with torch.device("cpu"), accelerate.init_empty_weights(include_buffers=False):
        twins = dict(type(pretrained)(pretrained.config).named_modules())
    names = {module: name for name, module in pretrained.named_modules()}
    for module, buffer in _computed_buffers(model):
        # Dynamic rotary embeddings keep a second copy, as a plain attribute.
        for key in (buffer, f"original_{buffer}"):
            computed = getattr(twins.get(names[module]), key, None)
            if torch.is_tensor(computed) and getattr(module, key).is_meta:
                setattr(module, key, computed)


def _forget_initialization(model: nn.Module) -> None:
    for each in [*model.modules(), *model.parameters(), *model.buffers()]:
        vars(each).pop("_is_hf_initialized", None)


def _share_computed_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    buffers = _computed_buffers(model)
    own = [getattr(module, key).is_meta for module, key in buffers]
    on_meta = first_ranks_value(own, "sharing computed buffers")
    for (module, key), is_unset in zip(buffers, on_meta, strict=True):
        if not is_unset:
            setattr(module, key, _from_first_rank(getattr(module, key), mesh))


def _from_first_rank(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    if dist.get_rank():
        tensor = torch.empty_like(tensor, device=mesh.device_type)
    tensor = tensor.detach().to(mesh.device_type)
    assert dist.group.WORLD is not None
    broadcast_first(tensor, dist.group.WORLD, mesh.device_type)
    return tensor


def _shard_with_torch(model: nn.Module, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """Stock FSDP2 keeps each rank's own values, so they are made equal first, a block at a time."""
    state = [(name, f"{each.dtype}{list(each.shape)}") for name, each in model.state_dict().items()]
    cure = "Ranks built different models. Build the same one on every rank."
    Control.of().agree(state, "shard_model", cure)
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, key, _from_first_rank(buffer, mesh))
    # Left gathered by an evaluation, its root would miss the next optimizer step.
    options = {"reshard_after_forward": True, **options}
    for unit in [*_blocks(model), model]:
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                shared = nn.Parameter(_from_first_rank(parameter, mesh), parameter.requires_grad)
                vars(shared).update(vars(parameter))
                torch.utils.swap_tensors(parameter, shared)  # which keeps tied weights tied
        compat.stock_fully_shard(unit, mesh=mesh, **options)
