"""DTensor's fields, and base classes that fill in its private hooks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from .dynamo import never_compiled
from .storage import mark_exposed

StridedShard = _StridedShard
_SLOT = vars(DTensor)["_local_tensor"]
_read_slot = _SLOT.__get__
_read_uncompiled: Callable[[DTensor], Any] = never_compiled(lambda tensor: tensor._local_tensor)


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """A DTensor's own rows. Unlike `to_local()`, this records nothing."""
    try:
        local: torch.Tensor = _read_slot(tensor)
    except AttributeError:
        local = tensor._local_tensor  # for DTensorBase, which provides it now
    return local


def local_tensors(tensors: Sequence[DTensor]) -> list[torch.Tensor]:
    """`local_tensor` of each, usually without a Python call for any."""
    try:
        return list(map(_read_slot, tensors))
    except AttributeError:
        return list(map(local_tensor, tensors))


def set_local_tensor(tensor: DTensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def drop_local_tensor(tensor: DTensor) -> None:
    del tensor._local_tensor


def local_or_self(tensor: torch.Tensor) -> torch.Tensor:
    """The local tensor of any DTensor, ours included. For any other tensor, itself."""
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Like `local_or_self`, but only a stock DTensor is unwrapped."""
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def wait_for_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: torch.Size,
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> DTensorSpec:
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, dtype))


def spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def set_spec(tensor: DTensor, spec: DTensorSpec) -> None:
    tensor._spec = spec


def read_flattened(
    inner: dict[str, Any], context: tuple[Any, ...]
) -> tuple[torch.Tensor, DeviceMesh, tuple[Placement, ...], torch.Size]:
    """The local tensor, mesh, placements and shape in what `DTensor.__tensor_flatten__` gave."""
    if isinstance(spec := context[0], DTensorSpec):  # older releases
        return inner["_local_tensor"], spec.mesh, spec.placements, spec.shape
    mesh = inner["device_mesh"]  # in a wrapper while torch.compile traces
    return inner["_local_tensor"], getattr(mesh, "real_obj", mesh), context[0], context[1].shape


class DTensorBase(DTensor):
    """A DTensor whose local tensor may be absent until it is first read."""

    def _provide_local(self) -> None:
        """Set the absent local tensor, or raise."""
        raise NotImplementedError

    def _describe_local(self) -> str:
        """Whatever makes this rank's compiled code differ from another's."""
        raise NotImplementedError

    def _read_local(self) -> Any:
        if is_dynamo_compiling():  # it cannot trace the slot
            return _read_uncompiled(self)
        try:
            local = _read_slot(self)
        except AttributeError:
            self._provide_local()
            local = _read_slot(self)
        if type(local) is torch.Tensor:  # optimizers written for FSDP2 write through this field
            mark_exposed(local)
        return local

    # With `__getattr__` instead, torch.compile would misread `.grad`.
    _local_tensor: Any = property(_read_local, _SLOT.__set__, _SLOT.__delete__)

    def _stable_hash_for_caching(self) -> str:
        """The key of torch.compile's cache on disk, which ranks share."""
        key = self._describe_local(), self.dtype, self.device, self.requires_grad
        return hashlib.sha256(repr(key).encode()).hexdigest()


class UnevenShard(Shard, _StridedShard):  # type: ignore[misc]
    """A placement that tells PyTorch which indices a rank holds.

    It is a `Shard` so that scripts recognise it, and a `_StridedShard` because that makes
    PyTorch ask it for its indices instead of assuming even chunks.
    """

    def __init__(self, dim: int) -> None:
        Shard.__init__(self, dim)
        _StridedShard.__init__(self, dim, split_factor=1)

    def local_indices(self, length: int, rank: int) -> list[int]:
        """Which of the `length` indices that earlier placements left belong to `rank`."""
        raise NotImplementedError

    def refuse_even_split(self) -> NoReturn:
        raise NotImplementedError

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse_even_split()

    _split_tensor = _select_split_tensor = _shard_tensor = local_shard_size_and_offset = _refuse

    def _local_shard_size_and_offset(  # type: ignore[override]
        self, curr_local_size: int, num_chunks: int, rank: int, *_: Any, **__: Any
    ) -> tuple[int, list[int]]:
        indices = self.local_indices(curr_local_size, rank)
        return len(indices), indices
