"""Every private PyTorch name that this package uses, and every difference between versions."""

# ruff: noqa: E402 (the check must come before the imports that could fail)

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from mfsdp_comm.torch_support import require_names

require_names(
    "mfsdp-fsdp2",
    """
    torch.Tensor._backward_hooks
    torch.Tensor._base
    torch.Tensor._post_accumulate_grad_hooks
    torch.Tensor._version
    torch.UntypedStorage._cdata
    torch.UntypedStorage._swap_data_ptr_
    torch._C.DisableTorchFunction
    torch._C.TensorBase._make_wrapper_subclass
    torch._C.TensorBase._use_count
    torch._C._FunctionBase._sequence_nr
    torch._C._autograd._get_sequence_nr
    torch._C._autograd._profiler_enabled
    torch._C._autograd._unsafe_set_version_counter
    torch._C._construct_storage_from_data_pointer
    torch._C._current_graph_task_id
    torch._C._dispatch_has_kernel_for_dispatch_key
    torch._C._get_accelerator
    torch._C._is_alias_of
    torch._C._len_torch_dispatch_stack
    torch._C._set_grad_enabled
    torch._C._storage_Use_Count
    torch._C._swap_tensor_impl
    torch._assert_async
    torch._compile._disable_dynamo
    torch._foreach_copy_
    torch._foreach_norm
    torch._foreach_zero_
    torch._guards.CompileContext.try_get
    torch._ops.OpOverload
    torch.autograd.Variable._execution_engine.queue_callback
    torch.distributed._functional_collectives.AsyncCollectiveTensor
    torch.distributed.device_mesh.DeviceMesh._concatenate
    torch.distributed.device_mesh.DeviceMesh._flatten
    torch.distributed.tensor.DTensor._local_tensor
    torch.distributed.tensor.DTensor._spec
    torch.distributed.tensor._dtensor_spec.DTensorSpec
    torch.distributed.tensor._dtensor_spec.TensorMeta
    torch.distributed.tensor.placement_types._StridedShard
    torch.nn.Module()._modules
    torch.nn.Module()._non_persistent_buffers_set
    torch.nn.Module()._parameters
    torch.nn.Module._apply
    torch.nn.Module._register_load_state_dict_pre_hook
    torch.ops.aten.add.Tensor._schema
    torch.optim._muon._adjust_lr
    torch.optim._muon._zeropower_via_newtonschulz
    torch.optim.optimizer._foreach_supported_types
    torch.utils._foreach_utils._foreach_supported_types
    torch.utils._python_dispatch.TorchDispatchMode
    torch.utils._python_dispatch._disable_current_modes
    torch.utils._python_dispatch._get_current_dispatch_mode_stack
    torch.utils._python_dispatch.return_and_correct_aliasing
    torch.utils._pytree.tree_leaves
    """,
)

from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.distributed import fsdp
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.optim import _muon
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

__all__ = ["DTensorSpec", "OpOverload", "StridedShard", "return_and_correct_aliasing"]

_C: Any = torch._C
_TensorT = TypeVar("_TensorT", bound=torch.Tensor)
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

# Tensor subclasses

# The descriptors under the `grad` and `data` properties that our subclasses override.
raw_grad: Any = _C.TensorBase.grad
raw_data: Any = _C.TensorBase.data
without_torch_function: Callable[[], Any] = _C.DisableTorchFunction
foreach_copy: Callable[..., Any] = torch._foreach_copy_
foreach_zero: Callable[..., Any] = torch._foreach_zero_
foreach_norm: Callable[..., Any] = torch._foreach_norm


def make_wrapper(
    cls: type[_TensorT],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> _TensorT:
    wrapper: _TensorT = _C.TensorBase._make_wrapper_subclass(
        cls, shape, strides=stride, dtype=dtype, device=device
    )
    return wrapper


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: torch.Size,
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> DTensorSpec:
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, dtype))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def wait_for_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def take_metadata(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give a wrapper another's dtype and device, which leaves that one unusable."""
    if tensor.is_meta == other.is_meta:
        raw_data.__set__(tensor, other)
        return
    other.requires_grad = tensor.requires_grad
    set_hook_tables(other, hook_tables(tensor))
    _C._swap_tensor_impl(tensor, other)


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Let optimizers and gradient clipping choose their foreach kernels for `cls`."""
    _optimizer._foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)


# Torch 2.11 hands subclasses of DTensor to DTensor's own dispatcher, whatever they define.
_BYPASSES_SUBCLASSES = torch.__version__ < (2, 12)  # type: ignore[operator]
_own_dispatch: list[type[DTensor]] = []
_COMPUTED_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class _SubclassDispatch(_python_dispatch.TorchDispatchMode):
    """A mode is asked before DTensor's dispatcher is."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for cls in types:
            if cls in _own_dispatch:
                with _SubclassDispatch():
                    return cls.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def _call_in_mode(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with _C.DisableTorchFunctionSubclass():
        is_property = getattr(func, "__name__", "") == "__get__"
        if is_property and getattr(func.__self__, "__name__", "") not in _COMPUTED_PROPERTIES:
            return func(*args)
        with _SubclassDispatch():
            result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(each, torch.Tensor):
                honor_dispatch_in_backward(each, args)
        return result


def honor_dispatch_in_backward(result: torch.Tensor, operands: Iterable[Any] = ()) -> None:
    """Autograd calls no torch function, so the nodes behind `result` enter the mode themselves."""
    if not _BYPASSES_SUBCLASSES or not torch.is_grad_enabled() or result.grad_fn is None:
        return
    plain = [each.grad_fn for each in operands if type(each) is torch.Tensor and each is not result]
    nodes: list[Any] = [result.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in plain and _SubclassDispatch not in node.metadata:
            node.metadata[_SubclassDispatch] = True
            # Autograd restores the thread's modes after each node.
            node.register_prehook(lambda _: _C._push_on_torch_dispatch_stack(_SubclassDispatch()))
            nodes += [following for following, _ in node.next_functions]


def honor_dispatch(cls: type[DTensor]) -> None:
    """See that a DTensor subclass's `__torch_dispatch__` is called."""
    if _BYPASSES_SUBCLASSES:
        _own_dispatch.append(cls)
        cls.__torch_function__ = classmethod(_call_in_mode)  # type: ignore[assignment]


def is_composite(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[int | str]:
    """The positions and names of the arguments that `op` modifies."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


# Storage and version counters


def borrowing_storage(device: torch.device) -> torch.UntypedStorage:
    """An empty storage for `repoint_storage`.

    It is not the allocator's, which would take the borrowed address for one of its own blocks.
    """
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(0, device, 0)
    return storage


def repoint_storage(storage: torch.UntypedStorage, memory: torch.Tensor | None) -> None:
    """Make `storage`, and so all its views, read `memory`; with None, nothing."""
    address, nbytes = (0, 0) if memory is None else (memory.data_ptr(), memory.nbytes)
    borrowed: Any = storage
    if _CAN_SWAP_POINTERS:
        borrowed._swap_data_ptr_(
            _C._construct_storage_from_data_pointer(address, storage.device, nbytes)
        )
    else:
        fields = _StorageFields.from_address(borrowed._cdata)
        address_field, size_field = _storage_fields()
        fields[address_field], fields[size_field] = address, nbytes
    # The pointer owns nothing, and a view may outlive the model.
    borrowed._mfsdp_memory = memory


# Older versions have no call for it, so there we write the two words that it would change.
_CAN_SWAP_POINTERS = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_StorageFields = ctypes.c_uint64 * 8


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Which words of a c10::StorageImpl hold its address and its size, found by looking."""
    address, nbytes = 0x5AFE_0000_1000, 0x1234_5678  # never read
    probe = _C._construct_storage_from_data_pointer(address, torch.device("cpu"), nbytes)
    fields = list(_StorageFields.from_address(probe._cdata))
    if fields.count(address) != 1 or fields.count(nbytes) != 1:
        raise RuntimeError(
            f"mfsdp cannot repoint storage in this build of torch {torch.__version__}. "
            "Install torch 2.13 or later."
        )
    return fields.index(address), fields.index(nbytes)


def storage_users(tensor: torch.Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


tensor_users: Callable[[torch.Tensor], int] = _C.TensorBase._use_count


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def versions(tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(_VERSION, tensors))


_VERSION = operator.attrgetter("_version")


def take_version(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has been modified since the last call."""
    seen, vars(tensor)["_mfsdp_seen"] = vars(tensor).get("_mfsdp_seen", 0), tensor._version
    return bool(seen != tensor._version)


def note_handout(tensor: torch.Tensor) -> None:
    vars(tensor.untyped_storage())["_mfsdp_handouts"] = handouts(tensor) + 1


def handouts(tensor: torch.Tensor) -> int:
    return getattr(tensor.untyped_storage(), "_mfsdp_handouts", 0)


def set_versions(tensors: tuple[torch.Tensor, ...], values: tuple[int, ...]) -> None:
    _C._autograd._unsafe_set_version_counter(tensors, values)


# Autograd

graph_task_id: Callable[[], int] = _C._current_graph_task_id
NO_GRAPH_TASK = -1


def in_backward() -> bool:
    return graph_task_id() != NO_GRAPH_TASK


def after_graph_task(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward ends. If that raises, it is dropped instead."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_newest_node(node: Any) -> bool:
    """Whether autograd has recorded nothing since `node`, and so will run it first."""
    return node is not None and bool(node._sequence_nr() + 1 == _C._autograd._get_sequence_nr())


def gradient_hooks(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Each tensor's table of `register_hook` hooks, or None."""
    return list(map(_GRADIENT_HOOKS, tensors))


_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks")


def share_gradient_hooks(tensor: torch.Tensor, table: Any) -> None:
    tensor._backward_hooks = table


def hook_tables(tensor: torch.Tensor) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hook_tables(tensor: torch.Tensor, tables: tuple[Any, Any]) -> None:
    """The tables are shared rather than copied, so that their handles still remove hooks."""
    if tables[0]:
        tensor._backward_hooks = tables[0]
    if tables[1]:
        tensor._post_accumulate_grad_hooks = tables[1]


def run_post_accumulate_hooks(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in filter(_POST_ACCUMULATE_HOOKS, tensors):
        for hook in list(_POST_ACCUMULATE_HOOKS(tensor).values()):
            hook(tensor)


_POST_ACCUMULATE_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks")


is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


class NoGradGuard:
    """Hides the engine's own tensor operations from whatever the caller has switched on.

    That is autograd, inference mode (buffers made under it could not train later), default
    devices, and selective checkpointing, which expects a recomputation to repeat each operation.
    """

    def __enter__(self) -> None:
        self._contexts: list[Any] = [_C.DisableTorchFunction()]
        if torch.is_inference_mode_enabled():
            self._contexts.append(torch.inference_mode(False))
        if _C._len_torch_dispatch_stack() and _selective_checkpoint_active():
            self._contexts.append(_python_dispatch._disable_current_modes())
        if _BYPASSES_SUBCLASSES:  # with torch functions off, nothing else enters this mode
            self._contexts.append(_SubclassDispatch())
        self._grad_enabled = torch.is_grad_enabled()
        for context in self._contexts:
            context.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
        _C._set_grad_enabled(self._grad_enabled)


def _selective_checkpoint_active() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def inference_mode_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view must be an inference tensor exactly if its base is."""
    if torch.is_inference_mode_enabled() == tensor.is_inference():
        return contextlib.nullcontext()
    return torch.inference_mode(tensor.is_inference())


# torch.compile


def never_compiled(function: _FunctionT) -> _FunctionT:
    return cast(_FunctionT, _disable_dynamo(function))


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def mark_managed(module: torch.nn.Module, managed: bool) -> None:
    """Dynamo then treats parameters as graph inputs, which may change between calls."""
    for flag in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        if managed:
            vars(module)[flag] = True
        else:
            vars(module).pop(flag, None)


# Modules and meshes


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def parameters_and_children(modules: list[torch.nn.Module]) -> Iterable[Any]:
    tables = itertools.chain.from_iterable(map(_PARAMETERS_AND_CHILDREN, modules))
    return itertools.chain.from_iterable(map(dict.values, tables))


_PARAMETERS_AND_CHILDREN = operator.attrgetter("_parameters", "_modules")


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def before_load_state_dict(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    return module._register_load_state_dict_pre_hook(hook)


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([outer, inner])


def update_unpickled_mesh(mesh: DeviceMesh) -> None:
    """Torch 2.15 added an attribute that older files lack, and cannot compare meshes without it."""
    vars(mesh).setdefault("_preserve_rank_order", False)


def flatten_mesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names))


def new_subgroup(parent: dist.ProcessGroup, ranks: Sequence[int]) -> dist.ProcessGroup:
    """A process group that only its own ranks need to create."""
    world: Any = dist.group.WORLD
    # While the world is bound to a device, torch splits its communicator, which takes every rank.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group: dist.ProcessGroup = dist.new_group(
            list(ranks),
            backend=dist.get_backend(parent),
            use_local_synchronization=True,
            device_id=device,
        )
    finally:
        world.bound_device_id = device
    return group


def init_fake_process_group(world_size: int) -> None:
    """Be the first of `world_size` ranks whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def default_device_type() -> str:
    return str(_C._get_accelerator().type)


# FSDP2's interface

if TYPE_CHECKING:
    GradientReductionHandle = object
else:
    GradientReductionHandle = getattr(fsdp, "GradientReductionHandle", object)

# Without a reduce_dtype, FSDP2 once reduced in the compute dtype. It now follows `grad_dtype`,
# which is the parameter's own dtype unless the user has set it.
FOLLOWS_GRAD_DTYPE: bool = torch.__version__ >= (2, 15)  # type: ignore[operator]


# Stock FSDP2, for `attach`


# Only `attach` needs these, and only instances have them, so they are checked when it is called.
_STOCK_STATE = "_states_to_backward_prefetch _states_to_forward_prefetch"
_STOCK_GROUP = """
    _all_gather_comm _reduce_scatter_comm comm_ctx device fsdp_params gradient_divide_factor
    mesh_info post_forward_mesh_info _all_gather_process_group
"""
_STOCK_PARAMETER = "mp_policy padded_sharded_param_size sharded_param"


def _require_attributes(owner: Any, names: str) -> None:
    # Unlike hasattr, this runs no property.
    if missing := sorted(set(names.split()).difference(dir(owner))):
        raise RuntimeError(
            f"attach needs {type(owner).__name__}.{missing[0]}, which FSDP2 does not have in torch "
            f"{torch.__version__}. Upgrade mfsdp-fsdp2, or use mfsdp_fsdp2.fully_shard instead."
        )


class StockUnit:
    """Parameters that stock FSDP2 gathers and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        _require_attributes(state, _STOCK_STATE)
        _require_attributes(group, _STOCK_GROUP)
        for parameter in group.fsdp_params:
            _require_attributes(parameter, _STOCK_PARAMETER)
        self._state, self._group = state, group
        self.device: torch.device = group.device

    @classmethod
    def all_of(cls, module: Any) -> dict[int, StockUnit]:
        """By an identity that the modules of one `fully_shard([a, b])` call share."""
        _require_attributes(module, "_get_fsdp_state")
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # Older versions have at most one.
            _require_attributes(state, "_fsdp_param_group")
            groups = filter(None, [state._fsdp_param_group])
        return {id(group): cls(state, group) for group in groups}

    def shard_group(self) -> dist.ProcessGroup | None:
        """None under torch's `replicate`, which shards nothing."""
        return getattr(self._group.mesh_info, "shard_process_group", None)

    def group_after_forward(self) -> dist.ProcessGroup | None:
        return getattr(self._group.post_forward_mesh_info, "shard_process_group", None)

    def next_gather_group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self._group._all_gather_process_group
        return group

    def padded_parameters(self) -> list[tuple[int, torch.Tensor, fsdp.MixedPrecisionPolicy]]:
        """The number of elements in one rank's padded shard, the parameter, and its policy."""
        return [
            (each.padded_sharded_param_size.numel(), each.sharded_param, each.mp_policy)
            for each in self._group.fsdp_params
        ]

    def prefetch_depth(self) -> int:
        state = self._state
        return max(len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch))

    def reduce_depth(self) -> int:
        return int(getattr(self._group, "reduce_scatter_max_input_buffers", 1))

    def divide_factor(self) -> float:
        return float(self._group.gradient_divide_factor)

    def copy_in_stream(self) -> Any:
        return getattr(self._group.comm_ctx, "all_gather_copy_in_stream", None)

    def custom_collectives(self) -> list[object]:
        both = self._group._all_gather_comm, self._group._reduce_scatter_comm
        defaults = ("DefaultAllGather", "DefaultReduceScatter")
        return [each for each in both if type(each).__name__ not in defaults]

    def set_collectives(self, all_gather: object, reduce_scatter: object) -> None:
        """What `set_custom_all_gather` and its twin do, but they refuse per-parameter meshes."""
        self._group._all_gather_comm = all_gather
        self._group._reduce_scatter_comm = reduce_scatter


# Optimizers

# Torch's own arithmetic, so that our Muon equals the installed one.
newton_schulz: Callable[..., torch.Tensor] = _muon._zeropower_via_newtonschulz
adjust_muon_lr: Callable[[float, str | None, torch.Size], float] = _muon._adjust_lr
# Raises on a CPU. On an accelerator it fails in the stream, and the host does not wait.
assert_without_sync: Callable[[torch.Tensor, str], None] = torch._assert_async
