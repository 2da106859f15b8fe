"""The device's kernels: the CPU's own, run at once on aliases of the device's memory."""

import functools
import warnings

import torch

from . import graphs
from .build import IS_DRY, native
from .costs import cost, kernel_seconds, launches

aten = torch.ops.aten
_libraries = []  # a registration lasts as long as its library

# One kernel each on CUDA, where the version for other devices would be many, or is missing.
_FUSED = (
    aten._foreach_zero_.default,
    aten._foreach_add_.List,
    aten._foreach_add_.Scalar,
    aten._foreach_mul_.Tensor,
    aten._foreach_norm.Scalar,
    aten.split_with_sizes_copy.out,
    aten._chunk_cat.out,
    aten.embedding.default,
    aten.native_layer_norm.default,
    aten.silu_backward.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
_TAKE_CPU_INDICES = ("index", "index_put_", "_index_put_impl_")
_OVERWRITE = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_")
# In a dry run, host tensors of this size or more are never touched.
LARGE_BYTES = 1 << 20


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def kernel(name, reads, writes, run, seconds=0.0):
    """Launch `run` on the current stream. It may touch only `reads` and `writes`, by `on_host`."""
    reads, writes = [*map(native.on_host, reads)], [*map(native.on_host, writes)]
    _launch(name, reads, writes, run, seconds, _nbytes(reads + writes))
    graphs.before_writing(writes)
    if not IS_DRY:
        run()


def _nbytes(tensors):
    return sum(each.nbytes for each in tensors)


def moved_bytes(op, args, touched):
    """Each tensor once, and a second time if it is updated in place, so both read and written."""
    return _nbytes(touched) + _nbytes(_leaves([args[at] for at in _updated(op)]))


@functools.cache
def _updated(op):
    if op._opname.removeprefix("_foreach_") in _OVERWRITE:
        return []
    written = [(at, each) for at, each in enumerate(op._schema.arguments) if each.is_write]
    # A fused optimizer may write its gradients, but does so only for a GradScaler.
    return [at for at, each in written if not each.kwarg_only and each.name != "grads"]


def _launch(name, reads, writes, replay, seconds, nbytes):
    launches["kernels"] += 1
    launches["kernel_bytes"] += nbytes
    native.spend(cost.launch)
    native.launch(name, reads, writes, cost.kernel + seconds, 0, nbytes)
    graphs.record(name, reads, writes, replay, cost.kernel + seconds)


@functools.cache
def _describe(op):
    """Its name, the positions and names that it writes, and the positions that refuse numbers."""
    name, arguments = op._opname, list(enumerate(op._schema.arguments))
    written = [(at, each.name) for at, each in arguments if each.alias_info and each.is_write]
    tensors = [at for at, each in arguments if isinstance(each.type, torch.TensorType)]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    return name, {key for keys in written for key in keys}, [] if takes_numbers else tensors


def _map(convert, value):
    if isinstance(value, (list, tuple)):
        return [_map(convert, each) for each in value]
    return convert(value)


def _leaves(value):
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value] if isinstance(value, torch.Tensor) else []


class _Call:
    """One operator's arguments as the CPU's kernel takes them, and its results on the device."""

    def __init__(self, op, args, kwargs):
        self.op = op
        self.name, written, tensors = _describe(op)
        self.reads, self.writes, self.device, self.needs_host = [], [], None, False
        self._originals = {}
        self.args = [self._lower(each, at in written) for at, each in enumerate(args)]
        self.kwargs = {key: self._lower(each, key in written) for key, each in kwargs.items()}
        for at in tensors:  # a number that torch had wrapped reaches Python bare
            if at < len(args) and isinstance(args[at], (int, float, complex)):
                dtype = torch.result_type(_leaves(args)[0], args[at])
                self.args[at] = torch.tensor(args[at], dtype=dtype, device="cpu")
        self.outputs = []  # the position of each result that needs copying, and its destination

    def _lower(self, value, is_written):
        if isinstance(value, (list, tuple)):
            return [self._lower(each, is_written) for each in value]
        if isinstance(value, torch.device) and value.type == "sim":
            self.device = self.device or value
            return torch.device("meta" if IS_DRY else "cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu and not is_written and (not value.dim() or self.name in _TAKE_CPU_INDICES):
            self.needs_host |= bool(value.dim())  # indices are copied over, blocking
            return value.clone()  # a graph keeps the value, not the address
        self.device = self.device or value.device
        if value.device != self.device or not is_ours(value):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.op} got others than "
                f"{self.device if is_ours(value) else value.device}."
            )
        alias = native.on_host(value)
        if alias.numel():  # otherwise the kernel may give it the host's memory
            (self.writes if is_written else self.reads).append(alias)
        if IS_DRY:
            alias = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        self._originals[id(alias)] = value
        return alias

    def lift(self, result):
        if not isinstance(result, torch.Tensor):
            return result
        tensor = self._originals.get(id(result))
        if tensor is not None and tensor.shape == result.shape:
            self.outputs.append(None)
            return tensor
        if tensor is None:
            tensor = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=self.device
            )
        alias = native.on_host(tensor.resize_(result.shape))  # an empty `out=` grows
        self.outputs.append(alias)
        self.writes.append(alias)
        graphs.before_writing([alias])
        if not IS_DRY:
            alias.copy_(result)
        return tensor

    def replay(self):
        results = _leaves(self.op(*self.args, **self.kwargs))
        for alias, result in zip(self.outputs, results, strict=True):
            if alias is not None:
                alias.copy_(result)


def _run(op, *args, **kwargs):
    call = _Call(op, args, kwargs)
    graphs.before_writing(call.writes)
    results = True if IS_DRY and call.name == "equal" else op(*call.args, **call.kwargs)
    results = (
        tuple(_map(call.lift, results)) if type(results) is tuple else _map(call.lift, results)
    )
    touched = call.reads + call.writes
    seconds, nbytes = kernel_seconds(call.name, args, touched), moved_bytes(op, args, touched)
    _launch(call.name, call.reads, call.writes, call.replay, seconds, nbytes)
    if call.needs_host or _tells_the_host(op, call.name):
        torch.accelerator.current_stream().synchronize()
    return results


@functools.cache
def _tells_the_host(op, name):
    """Whether a result, or its shape, depends on values."""
    if name == "index":  # torch has already turned masks into indices, with `nonzero`
        return False
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _copy(source, destination, non_blocking=False):
    if is_ours(source) and is_ours(destination):
        run = functools.partial(native.on_host(destination).copy_, native.on_host(source))
        seconds = (source.nbytes + destination.nbytes) / cost.memory
        kernel("copy", [source], [destination], run, seconds)
    elif non_blocking and source.dtype != destination.dtype:
        # As in CUDA's Copy.cu, the device converts, so the host's dtype is what crosses the bus.
        ours, host = (source, destination) if is_ours(source) else (destination, source)
        staged = torch.empty_like(ours, dtype=host.dtype)
        destination.copy_(staged.copy_(source, non_blocking), non_blocking)
    elif destination.numel():
        _copy_over_pcie(source, destination, non_blocking)
    return destination


def _copy_over_pcie(source, destination, non_blocking):
    to_host = is_ours(source)
    host = destination if to_host else source
    is_pinned = host.is_contiguous() and host.is_pinned()
    if native.is_capturing() and not is_pinned:
        native.fail("a copy to or from pageable memory was captured")
    if is_pinned:
        native.finish_host_copies(host, to_host)
    target, origin = (
        native.on_host(each) if is_ours(each) or is_pinned else each.detach()
        for each in (destination, source)
    )
    reads = [origin] if to_host or is_pinned else []
    writes = [target] if not to_host or is_pinned else []
    run = functools.partial(target.copy_, origin)
    name = f"copy {'to' if to_host else 'from'} {'pinned' if is_pinned else 'pageable'} memory"
    _launch(name, reads, writes, run, destination.nbytes / cost.pcie, destination.nbytes)
    graphs.before_writing(writes)
    if not IS_DRY:
        run()
    elif to_host and not is_pinned and target.nbytes < LARGE_BYTES:
        target.zero_()
    if not non_blocking or (to_host and not is_pinned):
        torch.accelerator.current_stream().synchronize()
    elif is_pinned and not IS_DRY and not native.is_capturing():
        native.delay_host_copy(host, to_host)


def _copy_each(destinations, sources, non_blocking=False):
    if all(map(is_ours, (*destinations, *sources))):
        return _run(aten._foreach_copy_.default, destinations, sources)
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source, non_blocking)


def _item(tensor):
    native.launch("item", [tensor], [], 0, 0)
    torch.accelerator.current_stream().synchronize()
    return native.on_host(tensor).item()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Flash attention where a GPU would take it, so that no matrix of scores is kept."""
    if attn_mask is None and not dropout_p and query.dim() == 4:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, is_causal=is_causal, scale=options.get("scale"))[0]
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)


def _is_plain(tensor):
    return not tensor.is_meta and not torch._C._dispatch_keys(tensor).has(
        torch._C.DispatchKey.Python
    )


def register():
    everything, operators = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries.extend([everything, operators])
    everything.fallback(_run, "PrivateUse1")
    own = {op: functools.partial(_run, op) for op in _FUSED} | {
        "_copy_from": _copy,
        "_foreach_copy_": _copy_each,
        "_local_scalar_dense": _item,
        "_has_compatible_shallow_copy_type": lambda *pair: all(map(_is_plain, pair)),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for op, function in own.items():
            operators.impl(op, function, "PrivateUse1")
        for key in ("Conjugate", "Negative"):  # which would resolve it with another copy, forever
            operators.impl("_copy_from", torch.library.fallthrough_kernel, key)
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            operators.impl("scaled_dot_product_attention", _attention, key)
