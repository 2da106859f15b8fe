"""What each of torch's collectives computes, as a function of all ranks' inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from .build import native


class Operation(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    # From each rank's flat inputs, this rank's flat outputs.
    compute: Callable[[list[list[torch.Tensor]]], list[torch.Tensor]]
    # NCCL hangs, or worse, unless this is equal on all ranks.
    shape: Any


_COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PREMUL_SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


def _reduced(reduce_op, everyone):
    op = native.unbox_reduce_op(reduce_op)
    if op.op == ReduceOp.PREMUL_SUM:
        everyone = [[each * op.__getstate__()[1] for each in inputs] for inputs in everyone]
    totals = [functools.reduce(_COMBINE[op.op], parts) for parts in zip(*everyone, strict=True)]
    return [each / len(everyone) for each in totals] if op.op == ReduceOp.AVG else totals


def _shape(tensors):
    return [(each.numel(), each.dtype) for each in tensors]


def _all_reduce(rank, tensors, reduce_op, *_):
    return Operation(tensors, tensors, functools.partial(_reduced, reduce_op), _shape(tensors))


def _reduce(rank, tensors, reduce_op, root, *_):
    whole = _all_reduce(rank, tensors, reduce_op)._replace(shape=(root, _shape(tensors)))
    return whole if rank == root else whole._replace(outputs=[])


def _broadcast(rank, tensors, root, *_):
    inputs, outputs = (tensors, []) if rank == root else ([], tensors)
    return Operation(inputs, outputs, lambda everyone: everyone[root], (root, _shape(tensors)))


def _all_gather(rank, outputs, inputs, *_):
    def compute(everyone):
        return [torch.cat(parts) for parts in zip(*everyone, strict=True)]

    return Operation(inputs, outputs, compute, _shape(outputs))


def _firsts(everyone):
    return [inputs[0] for inputs in everyone]


def _all_gather_list(rank, outputs, inputs, *_):
    return Operation(inputs, outputs[0], _firsts, _shape(outputs[0]))


def _gather(rank, outputs, inputs, root, *_):
    return Operation(inputs, outputs[0] if rank == root else [], _firsts, root)


def _scatter(rank, outputs, inputs, root, *_):
    inputs = inputs[0] if rank == root else []
    return Operation(inputs, outputs, lambda everyone: [everyone[root][rank]], root)


def _reduce_scatter(rank, outputs, inputs, reduce_op, *_):
    def compute(everyone):
        return [each.tensor_split(len(everyone))[rank] for each in _reduced(reduce_op, everyone)]

    return Operation(inputs, outputs, compute, _shape(inputs))


def _reduce_scatter_list(rank, outputs, inputs, reduce_op, *_):
    def compute(everyone):
        return _reduced(reduce_op, [[parts[rank]] for parts in everyone])

    return Operation(inputs[0], outputs, compute, _shape(inputs[0]))


def _all_to_all_list(rank, outputs, inputs, *_):
    return Operation(inputs, outputs, lambda everyone: [parts[rank] for parts in everyone], None)


def _all_to_all(rank, size, output, whole, _, sizes, *__):
    parts = whole.split(sizes) if sizes else whole.tensor_split(size)

    def compute(everyone):
        return [torch.cat([parts[rank] for parts in everyone])]

    return Operation(list(parts), [output], compute, None)


def describe(name, rank, size, arguments):
    """`arguments` are the operator's, without its process group."""
    if name == "alltoall_base_":
        return _all_to_all(rank, size, *arguments)
    if name.endswith("_base_"):
        arguments = [[arguments[0]], [arguments[1]], *arguments[2:]]
    return _DESCRIBE[name](rank, *arguments)


_DESCRIBE = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "_allgather_base_": _all_gather,
    "allgather_into_tensor_coalesced_": _all_gather,
    "allgather_": _all_gather_list,
    "gather_": _gather,
    "scatter_": _scatter,
    "_reduce_scatter_base_": _reduce_scatter,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter,
    "reduce_scatter_": _reduce_scatter_list,
    "alltoall_": _all_to_all_list,
    "barrier": lambda *_: Operation([], [], _firsts, None),
}
NAMES = [*_DESCRIBE, "alltoall_base_"]
