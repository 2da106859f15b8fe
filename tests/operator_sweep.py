"""Runs torch's OpInfo samples on sharded tensors, beside the same call on whole ones.

Import this only on a rank: torch's test library freezes flags and seeds the whole process.
"""

import functools
import math
import random
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from mfsdp_fsdp2._tensor import Bounds, Cut, ShardedDTensor, Sharding
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal import common_methods_invocations as library
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = (torch.float32, torch.complex64)
OPERATORS = {
    op.full_name: op
    for op in (
        *library.op_db,
        *library.foreach_unary_op_db,
        *library.foreach_binary_op_db,
        *library.foreach_pointwise_op_db,
        *library.foreach_reduce_op_db,
        *library.foreach_other_op_db,
    )
}


@functools.cache
def mesh_of(ndim):
    size = dist.get_world_size()
    return init_device_mesh("cpu", (size,) if ndim == 1 else (2, size // 2))


def random_sharding(mesh, shape, rng):
    """Uneven and often empty pieces, in each of the ways that `fully_shard` cuts a mesh."""

    def cut(mesh_dims, dim):
        rows, ranks = (*shape, 1)[dim], math.prod(map(mesh.size, mesh_dims))
        inner = sorted(rng.randint(0, rows) for _ in range(ranks - 1))
        return Cut(mesh_dims, dim, Bounds.of([0, *inner, rows]))

    dim = rng.choice([0, rng.randrange(len(shape) or 1)])
    mesh_dims = (0,) if mesh.ndim == 1 else rng.choice([(1,), (1, 0), None])
    if mesh_dims is not None or len(shape) < 2:
        return Sharding(mesh, shape, (cut(mesh_dims or (1,), dim),))
    tensor_parallel = Sharding(mesh, shape).evenly_cut(1, (dim + 1) % len(shape))
    return Sharding(mesh, shape, (*tensor_parallel.cuts, cut((0,), dim)))


class Memory:
    """Makes the operands of one call, and keeps their memory to see what the call wrote.

    Without a mesh they are whole. Both kinds make the same choices, from `seed`.
    """

    def __init__(self, mesh, seed):
        self.mesh, self.bases = mesh, []
        self._choices, self._cuts = random.Random(seed), random.Random(seed)
        self._shardings = {}

    def hold(self, tensor, requires_grad=False):
        held = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.mesh is not None:
            # Operands are often cut alike, which takes another path.
            if held.shape not in self._shardings or self._cuts.random() < 0.3:
                self._shardings[held.shape] = random_sharding(self.mesh, held.shape, self._cuts)
            sharding = self._shardings[held.shape]
            held = ShardedDTensor(sharding.local_copy(held), sharding)
        self.bases.append(held.requires_grad_(requires_grad and is_inexact(held)))
        return held

    def apart(self, value, requires_grad=False):
        return replace(value, [self.hold(each, requires_grad) for each in dense(value)])

    def mixed(self, value):
        """Some operands stay plain tensors."""
        tensors = [each.detach().clone() for each in dense(value)]
        is_plain = [self._choices.random() < 0.5 for _ in tensors]
        is_plain[self._choices.randrange(len(tensors))] = False
        self.bases += [each for each, plain in zip(tensors, is_plain, strict=True) if plain]
        pairs = zip(tensors, is_plain, strict=True)
        return replace(value, [each if plain else self.hold(each) for each, plain in pairs])

    def together(self, value, requires_grad=False):
        """All operands of a dtype are views of one tensor; complex ones may be conjugate views."""
        tensors, views = dense(value), {}
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            members = {at: each.detach() for at, each in enumerate(tensors) if each.dtype == dtype}
            flipped = {at for at in members if dtype.is_complex and self._choices.random() < 0.3}
            parts = [(t.conj() if at in flipped else t).flatten() for at, t in members.items()]
            margin = torch.ones(2, dtype=dtype)
            base, start = self.hold(torch.cat([margin, *parts, margin]), requires_grad), len(margin)
            for at, each in members.items():
                view = base[start : start + each.numel()].view(each.shape)
                views[at] = view.conj() if at in flipped else view
                start += each.numel()
        return replace(value, [views[at] for at in range(len(tensors))])


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def dense(value):
    return list(filter(is_dense, tree_leaves(value)))


def replace(value, tensors):
    remaining = iter(tensors)
    return tree_map(
        lambda each: next(remaining) if is_dense(each) else each,
        value,
        is_leaf=lambda each: isinstance(each, torch.Size),
    )


class Call(NamedTuple):
    op: object
    arguments: tuple  # positional and named

    def __call__(self, arguments, function=None, **more):
        torch.manual_seed(0)
        return (function or self.op)(*arguments[0], **arguments[1], **more)


def out_of_place(place, call, memory):
    return call(place(memory, call.arguments))


def in_place(place, call, memory):
    return call(place(memory, call.arguments), call.op.inplace_variant)


def into_out(place, call, memory):
    shaped = call(Memory(None, 0).apart(call.arguments))
    blank = tuple(map(torch.ones_like, dense(shaped)))
    arguments, out = place(memory, (call.arguments, blank))
    return call(arguments, out=out[0] if is_dense(shaped) else out)


def gradients(place, call, memory):
    result = call(place(memory, call.arguments, requires_grad=True))
    leaves = [each for each in memory.bases if each.requires_grad]
    outputs = [each for each in dense(result) if each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in outputs]
    found = torch.autograd.grad(outputs, leaves, memory.apart(weights), materialize_grads=True)
    return result, found


def forms_of(op, dtype):
    forms = {"call": out_of_place}
    if op.inplace_variant is not None:
        forms["in place"] = in_place
    if op.supports_out:
        forms["out="] = into_out
    if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
        forms["gradients"] = gradients
    for name, form in forms.items():
        yield name, functools.partial(form, Memory.apart)
        yield f"{name}, views", functools.partial(form, Memory.together)
        if form is not gradients:  # which would not be averaged, so they are refused
            yield f"{name}, mixed", functools.partial(form, Memory.mixed)


def assert_equal(actual, expected, has_values):
    if not isinstance(expected, torch.Tensor):
        if isinstance(expected, float | complex):
            return torch.testing.assert_close(actual, expected, equal_nan=True)
        assert actual == expected
        return None
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), "shape or dtype"
    actual, expected = actual.detach(), expected.detach()
    if isinstance(actual, ShardedDTensor):
        if actual._lazy_view is None:  # each rank checks its rows, so replicas are checked too
            actual, expected = actual.to_local(), actual._sharding.local_copy(expected)
        else:
            actual = actual.full_tensor()
    if has_values and not (is_dense(expected) and same_bits(actual, expected)):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return None


def same_bits(actual, expected):
    """Much faster than `assert_close`, and usually enough."""
    return expected.dtype != torch.complex32 and torch.equal(actual, expected)


def judge(form, call, mesh, seed):
    """The verdict and its reason; None if torch refuses this call on whole tensors too."""
    whole, sharded = Memory(None, seed), Memory(mesh, seed)
    try:
        expected = form(call, whole)
    except Exception:
        return None
    try:
        actual = form(call, sharded)
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"[:200]
    ours, theirs = tree_leaves((actual, sharded.bases)), tree_leaves((expected, whole.bases))
    faults = [] if len(ours) == len(theirs) else ["another number of results"]
    for index, pair in enumerate(zip(ours, theirs, strict=False)):
        try:  # go on after a fault, since the other ranks do
            assert_equal(*pair, has_values=not call.op.has_nondeterministic_output)
        except Exception as error:
            faults.append(f"value {index} of {len(ours)}: {' '.join(str(error).split())}"[:200])
    return ("wrong", faults[0]) if faults else ("right", "")


def calls_of(op, dtype, most):
    torch.manual_seed(0)
    random.seed(0)
    sizes = {"num_input_tensors": [3]} if op.name.startswith("_foreach") else {}
    samples = op.sample_inputs("cpu", dtype, **sizes)
    calls = [Call(op, ((each.input, *each.args), each.kwargs)) for each in samples]
    numbered = [(number, call) for number, call in enumerate(calls) if dense(call.arguments)]
    return random.Random(op.full_name).sample(numbered, min(most, len(numbered)))


def sweep(name, mesh_ndim, most):
    """{(dtype, sample's number, form): (verdict, reason)}, for `most` samples of each dtype."""
    op, mesh, verdicts = OPERATORS[name], mesh_of(mesh_ndim), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in (each for each in DTYPES if each in op.supported_dtypes("cpu")):
            for number, call in calls_of(op, dtype, most):
                for form_name, form in forms_of(op, dtype):
                    case = str(dtype), number, form_name
                    if verdict := judge(form, call, mesh, f"{name} {case}"):
                        verdicts[case] = verdict
    return verdicts
