"""Several small lanes as one collective, for gloo, where each costs a round between the hosts."""

from collections.abc import Sequence

import torch

from mfsdp_comm._backend import Backend, Handle
from mfsdp_comm._collectives import in_inference_mode
from mfsdp_comm._operation import as_bytes

LARGEST_PACKED = 1 << 20  # bytes in a lane; a larger one takes longer to copy than to send alone


def start_packed(
    backend: Backend,
    kind: str,
    wholes: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    tag: str,
) -> Handle:
    """Like `Backend._coalesce`, through one buffer that holds each rank's parts side by side."""
    if kind == "all_gather":  # Quantized values and their scales differ in dtype.
        wholes = list(map(as_bytes, wholes))
    rows = [each.view(1 if kind == "all_reduce" else backend.world_size, -1) for each in wholes]
    with in_inference_mode(False):
        packed = torch.cat(rows, dim=1)
    if kind == "all_reduce":
        return _Unpacking(backend.all_reduce(packed, tag=tag), packed, rows)
    whole, own = packed.view(-1), packed[backend.rank]
    if kind == "all_gather":
        return _Unpacking(backend.all_gather(whole, own, tag=tag), packed, rows)
    return _Unpacking(backend.reduce_scatter(own, whole, tag=tag), own, shards)


class _Unpacking(Handle):
    def __init__(self, handle: Handle, result: torch.Tensor, targets: Sequence[torch.Tensor]):
        self._handle = handle
        parts = result.split([each.size(-1) for each in targets], dim=-1)
        self._copies = list(zip(targets, parts, strict=True))

    def wait(self) -> None:
        self._handle.wait()
        for target, part in self._copies:
            with in_inference_mode(target.is_inference()):
                target.copy_(part)
        self._copies = []
