"""`torch.sim`: the names of `torch.cuda` that mfsdp, FSDP2 and the probes use."""

import contextlib
import sys
import types

import torch
from torch.accelerator import (  # noqa: F401
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
    synchronize,
)

from .build import DEVICE_COUNT, native
from .costs import cost
from .graphs import CUDAGraph, graph  # noqa: F401
from .kernels import kernel


def register():
    torch._register_device_module("sim", sys.modules[__name__])


def _exact(device):
    if isinstance(device, int):
        return torch.device("sim", device)
    device = torch.device(device or "sim")
    return torch.device("sim", current_device()) if device.index is None else device


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, _exact(device), priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        # Not an instance of this class, because torch's streams refuse subclasses.
        return torch.Event("sim", enable_timing=enable_timing, blocking=blocking)


def _stream(stream_id, device):
    kind = torch._C._autograd.DeviceType.PrivateUse1.value
    return Stream(stream_id=stream_id, device_index=_exact(device).index, device_type=kind)


def current_stream(device=None):
    return _stream(torch.accelerator.current_stream().stream_id, device)


def default_stream(device=None):
    return _stream(0, device)


def set_stream(stream):
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream):
    previous = current_stream()
    set_stream(previous if stream is None else stream)
    try:
        yield
    finally:
        set_stream(previous)


def device(device):
    return torch.accelerator.device_index(_exact(device).index)


def set_device(device):
    torch.accelerator.set_device_index(_exact(device).index)


def current_device():
    return torch.accelerator.current_device_index()


def device_count():
    return DEVICE_COUNT


def get_device_name(device=None):
    return "Simulated GPU"


def get_device_properties(device=None):
    return types.SimpleNamespace(name=get_device_name(), total_memory=mem_get_info(device)[1])


def mem_get_info(device=None):
    return torch.accelerator.get_memory_info(_exact(device))


def is_available():
    return True


def is_initialized():
    return True


def is_bf16_supported(including_emulation=True):
    return True


def is_current_stream_capturing():
    return native.is_capturing()


def set_sync_debug_mode(debug_mode):
    """Like CUDA's, it sees waits for a stream, but not for an event or the whole device."""
    native.refuse_stream_syncs({"default": False, 0: False, "error": True, 2: True}[debug_mode])


def _sleep(cycles):
    kernel("sleep", [], [], lambda: None, cycles / cost.clock)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


# Random numbers come from the CPU's generator, which torch seeds anyway.


def manual_seed_all(seed):
    pass


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(new_state, device=None):
    torch.set_rng_state(new_state)


def _lazy_init():
    """Torch 2.11 ignores `synchronize` on a device whose module lacks this."""


def _is_in_bad_fork():
    return False
