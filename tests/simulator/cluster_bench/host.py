"""The host's own passes over large tensors, for CPU offload in a dry run."""

import collections

import torch
from simulated_gpu.build import native
from simulated_gpu.kernels import LARGE_BYTES, moved_bytes
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# Bytes a second: one rank's eighth of what a two-socket host streams from its memory.
HOST_BANDWIDTH = 40e9
_NO_PASS = ("empty_like", "new_empty", "new_empty_strided", "is_pinned", "set_", "resize_")


class DryHost(TorchDispatchMode):
    """Operators on large CPU tensors cost the host time by their bytes, and compute nothing."""

    def __init__(self):
        super().__init__()
        self.nbytes = collections.Counter()  # by operator

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if active_fake_mode():  # DTensor is working out a result's shape
            return op(*args, **kwargs)
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # a DTensor comes back as its local tensor
        given = _tensors((args, kwargs))
        is_large = sum(each.nbytes for each in given if each.is_cpu) >= LARGE_BYTES
        if op in (aten.copy_.default, aten._to_copy.default) and _crosses_the_bus(given, kwargs):
            return self._copy_over_the_bus(op, args, kwargs)
        if op is aten.zeros.default and _is_large_on_host(*args, **kwargs):
            return self.__torch_dispatch__(aten.zero_.default, (), (torch.empty(*args, **kwargs),))
        if not is_large or op.is_view or op.namespace != "aten" or op._opname in _NO_PASS:
            return op(*args, **kwargs)
        if not all(each.is_cpu for each in given) or not _is_host(kwargs.get("device")):
            return op(*args, **kwargs)  # the device counts it
        result = _skip(op, args, kwargs)
        new = [each for each in _tensors(result) if not any(each is old for old in given)]
        nbytes = moved_bytes(op, args, new if op._opname.endswith("_like") else given + new)
        self._spend(op._opname, nbytes)
        return result

    def _copy_over_the_bus(self, op, args, kwargs):
        """The device counts the copy. If it blocks, CUDA leaves any conversion to the host."""
        result, source = op(*args, **kwargs), _tensors(args)[-1]
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        if result.dtype != source.dtype and not non_blocking:
            self._spend("conversion", result.nbytes + source.nbytes)
        return result

    def _spend(self, name, nbytes):
        self.nbytes[name] += nbytes
        native.spend(nbytes / HOST_BANDWIDTH)


def _crosses_the_bus(tensors, kwargs):
    devices = [kwargs.get("device"), *(each.device for each in tensors)]
    return {each.type for each in devices if each} == {"cpu", "sim"}


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_host(device):
    return device is None or device.type == "cpu"


def _is_large_on_host(size, dtype=None, device=None, **_):
    nbytes = torch.Size(size).numel() * (dtype or torch.get_default_dtype()).itemsize
    return _is_host(device) and nbytes >= LARGE_BYTES


def _skip(op, args, kwargs):
    """The operator's results, with the right shapes and no values."""
    if op is aten._pin_memory.default:
        return torch.empty_like(args[0], pin_memory=True)
    originals = {}

    def to_meta(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def to_host(meta):
        if id(meta) in originals:
            return originals[id(meta)]
        pin = bool(kwargs.get("pin_memory"))
        new = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, pin_memory=pin)
        return new.zero_() if new.nbytes < LARGE_BYTES else new

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    meta_kwargs.pop("device", None), meta_kwargs.pop("pin_memory", None)
    return tree_map_only(torch.Tensor, to_host, op(*meta_args, **meta_kwargs))
