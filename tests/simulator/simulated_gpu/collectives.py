"""The process-group backend "simcl", which orders its work on streams as NCCL does."""

import collections
import contextlib
import functools
import os
import types
import warnings

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")
from torch.utils._pytree import tree_map_only

from . import graphs, operations
from .build import IS_DRY, native
from .costs import collective_seconds, cost, launches
from .wire import Stuck, Wire

_library = torch.library.Library("c10d", "IMPL")
_communicators = []  # torch keeps only the C++ half of each alive


class Lane:
    """A communicator's place on the device. It runs one operation at a time."""

    def __init__(self):
        self.stream, self._busy_until = torch.Stream("sim"), 0

    def issue(self, name, inputs, outputs, run, seconds, is_async):
        """After the current stream: on it if synchronous, otherwise beside it until `wait()`."""
        launches["collectives"] += 1
        native.spend(3 * cost.launch)
        if is_async:
            self.stream.wait_stream(torch.accelerator.current_stream())
        with torch.sim.stream(self.stream if is_async else None):
            reads, writes = [*map(native.on_host, inputs)], [*map(native.on_host, outputs)]
            self._busy_until = native.launch(name, reads, writes, seconds, self._busy_until)
            run = functools.partial(run, reads, writes)
            graphs.before_writing(writes)
            graphs.record(name, reads, writes, run, seconds)
            if not IS_DRY:
                run()
            return native.work(inputs + outputs if is_async else [], outputs)


class Communicator(native.Backend):
    """Stands for a ProcessGroupNCCL.

    Data moves while an operation is issued. If that fails, or a peer stays away for `patience`
    (by default the group's timeout), the operation hangs on the device and the host goes on.
    """

    patience = None

    def __init__(self, options, backend_options=None):
        super().__init__(options.group_rank, options.group_size)
        self.options = types.SimpleNamespace(_timeout=options.timeout)
        self.global_ranks = options.global_ranks_in_group or list(range(options.group_size))
        self.lane = Lane()
        self.has_started = self._is_stuck = self._is_aborted = False
        self._wire = Wire(options.store, self.rank(), self.size(), options.timeout)
        self._batch = None
        # Where the world is bound to a device, torch splits its communicator to make others.
        bound = dist.is_initialized() and dist.group.WORLD.bound_device_id
        self._parent = dist.group.WORLD._get_backend(bound) if bound else None
        _communicators.append(self)

    def start(self):
        """NCCL connects at the first operation, which blocks the host until all ranks join."""
        if not self.has_started:
            (self._parent or self)._meet("a split" if self._parent else "the start")
            self.has_started = True

    def abort(self):
        self._is_aborted = True
        super().abort()

    def eager_connect_single_device(self, device):
        self.start()

    def perform_nocolor_split(self, device):
        self._meet("a split")

    def _meet(self, occasion):
        try:
            self._wire.share(occasion, [], self._patience())
        except Stuck:
            native.fail(f"the host would wait forever for {occasion} of a communicator")

    def _patience(self):
        return self.patience or self.options._timeout

    def collective(self, name, operation, is_async):
        """Every collective passes through here, so a stand-in can watch them."""
        self.start()
        _check_inputs(name, operation.inputs)

        def run(inputs, outputs):
            with self._hanging_if_stuck():
                everyone = self._wire.share((name, operation.shape), inputs, self._patience())
                _fill(outputs, operation.compute(everyone) if outputs else [])

        seconds = _seconds(name, operation, self.global_ranks)
        return self._issue(name, operation.inputs, operation.outputs, run, seconds, is_async)

    def transfer(self, sends, receives):
        """Both are lists of (peer, tensor)."""
        if self._batch is not None:
            self._batch.sends += sends
            self._batch.receives += receives
            return native.work([], [])
        (to, inputs), (origins, outputs) = _unzip(sends), _unzip(receives)
        _check_inputs("send", inputs)

        def run(inputs, outputs):
            pairs = list(zip(to, inputs, strict=True)), list(zip(origins, outputs, strict=True))
            with self._hanging_if_stuck():
                _fill(outputs, self._wire.send_and_receive(*pairs, self._patience()))

        nbytes = max(sum(each.nbytes for each in side) for side in (inputs, outputs))
        ranks = {self.global_ranks[peer] for peer in (self.rank(), *to, *origins)}
        seconds = collective_seconds("send/recv", nbytes, ranks)
        return self._issue("send/recv", inputs, outputs, run, seconds, is_async=True)

    def start_batch(self):
        self._batch = types.SimpleNamespace(sends=[], receives=[])

    def end_batch(self):
        batch, self._batch = self._batch, None
        self.start()  # unlike a lone send, a batch uses the whole group's communicator
        return self.transfer(batch.sends, batch.receives)

    def _issue(self, name, inputs, outputs, run, seconds, is_async):
        if self._is_aborted:
            raise dist.DistBackendError("The communicator was aborted.")
        if self._is_stuck:
            return self.lane.issue(name, inputs, outputs, lambda *_: native.hang(), 0, is_async)
        return self.lane.issue(name, inputs, outputs, run, seconds, is_async)

    @contextlib.contextmanager
    def _hanging_if_stuck(self):
        try:
            yield
        except Stuck:
            self._is_stuck = True
            native.hang()


def _unzip(pairs):
    return [first for first, _ in pairs], [second for _, second in pairs]


def _fill(outputs, results):
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result.view(output.shape))


def _check_inputs(name, inputs):
    for tensor in inputs:
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError(f"{name}: tensors must be non-overlapping and dense.")
        is_checked = os.environ.get("TORCH_NCCL_NAN_CHECK") == "1" and tensor.is_floating_point()
        if is_checked and native.on_host(tensor).isnan().any():
            native.fail(f"TORCH_NCCL_NAN_CHECK found a NaN in the input of {name}")


def _seconds(name, operation, global_ranks):
    sides = operation.inputs, operation.outputs
    nbytes = max(sum(each.nbytes for each in side) for side in sides)
    return collective_seconds(name, nbytes, global_ranks)


_other_lanes = collections.defaultdict(Lane)  # of groups on gloo or the fake backend, by name


def _through_the_host(op, args, group, operation, is_async):
    """Gloo stages through the host, and blocks it. The fake backend moves nothing."""
    name, aliases = op._opname, tree_map_only(torch.Tensor, native.on_host, args)

    def run(*_):
        result = op(*aliases)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()

    if dist.get_backend(group) != "fake":
        torch.accelerator.current_stream().synchronize()
    seconds = _seconds(name, operation, dist.get_process_group_ranks(group))
    lane = _other_lanes[group.group_name]
    return lane.issue(name, operation.inputs, operation.outputs, run, seconds, is_async)


def _collective(op, *args):
    name, schema = op._opname, op._schema.arguments
    # The dispatcher leaves out trailing arguments that have their default values.
    arguments = {each.name: each.default_value for each in schema}
    arguments.update(zip(arguments, args, strict=False))
    group = dist.ProcessGroup.unbox(arguments.pop("process_group"))
    backend, is_async = group._get_backend(torch.device("sim")), arguments.pop("async_op")
    operation = operations.describe(name, group.rank(), group.size(), list(arguments.values()))
    if isinstance(backend, Communicator):
        work = backend.collective(name, operation, is_async)
    else:
        work = _through_the_host(op, args, group, operation, is_async)
    if name == "barrier":
        work.wait()
        torch.accelerator.current_stream().synchronize()
    return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()


def _point_to_point(is_send, tensors, group, peer, tag):
    backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device("sim"))
    if not isinstance(backend, Communicator):
        native.fail("only simcl can send and receive the device's tensors")
    pairs = [(peer, each) for each in tensors]
    return backend.transfer(*((pairs, []) if is_send else ([], pairs))).boxed()


def _split_group(parent, ranks, timeout, opts, group_name, group_desc, **_):
    """What `dist.split_group` asks of the C++ group, whose code knows no Python backend."""
    device = torch.device("sim")
    parent._get_backend(device).perform_nocolor_split(device)
    if parent.rank() not in ranks:
        return None
    rank, size = ranks.index(parent.rank()), len(ranks)
    store = dist.PrefixStore(group_name, parent.get_group_store())
    group, kinds = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType
    options = types.SimpleNamespace(store=store, group_rank=rank, group_size=size, timeout=timeout)
    options.global_ranks_in_group = [dist.get_global_rank(parent, each) for each in ranks]
    communicator = Communicator(options)
    communicator.has_started = True
    group._register_backend(device, kinds.CUSTOM, communicator)
    if torch.device("cpu") in parent._device_types:
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    group._set_group_name(group_name)
    return group


def register():
    dist.Backend.register_backend("simcl", Communicator, extended_api=True, devices=["sim"])
    for name in ("gloo", "fake"):  # as they do for CUDA
        dist.Backend.backend_capability[name].append("sim")
    dist.ProcessGroup.split_group = _split_group
    c10d = torch.ops.c10d
    kernels = {name: (_collective, getattr(c10d, name).default) for name in operations.NAMES}
    kernels |= {"send": (_point_to_point, True), "recv_": (_point_to_point, False)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name, call in kernels.items():
            _library.impl(name, functools.partial(*call), "PrivateUse1", allow_override=True)
