"""Moves a communicator's data between processes, over gloo. Each call blocks until it is done."""

import pickle

import torch
import torch.distributed as dist


class Stuck(Exception):
    """A peer has died, never came, or runs another operation. NCCL would wait for good."""


def _as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else _empty(0)


def _empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


class Wire:
    def __init__(self, store, rank, size, timeout):
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("simcl", store), rank, size, timeout)
        self._size = size

    @torch.inference_mode(False)  # gloo's own thread writes the results
    def share(self, label, tensors, patience):
        """Each rank's tensors, flat. `label` must be equal on all."""
        contents = [(each.dtype, _as_bytes(each).numpy().tobytes()) for each in tensors]
        ours = pickle.dumps((label, contents))
        sizes = self._gather(len(ours).to_bytes(8, "little"), patience)
        longest = max(int.from_bytes(each, "little") for each in sizes)
        answers = list(map(pickle.loads, self._gather(ours.ljust(longest), patience)))
        if any(theirs != label for theirs, _ in answers):
            raise Stuck
        return [[_decode(*each) for each in contents] for _, contents in answers]

    @torch.inference_mode(False)
    def send_and_receive(self, sends, receives, patience):
        """Both are lists of (peer, tensor). Returns what arrived, flat."""
        outgoing = [(peer, _as_bytes(tensor).clone()) for peer, tensor in sends]
        incoming = [(peer, _empty(tensor.nbytes)) for peer, tensor in receives]
        try:
            works = [self._gloo.send([buffer], peer, 0) for peer, buffer in outgoing]
            works += [self._gloo.recv([buffer], peer, 0) for peer, buffer in incoming]
            for work in works:
                work.wait(patience)
        except RuntimeError as error:
            raise Stuck from error
        return [
            _decode(tensor.dtype, buffer.numpy().tobytes())
            for (_, buffer), (_, tensor) in zip(incoming, receives, strict=True)
        ]

    def _gather(self, payload, patience):
        if self._size == 1:
            return [payload]
        gathered = [_empty(len(payload)) for _ in range(self._size)]
        try:
            self._gloo.allgather([gathered], [_decode(torch.uint8, payload)]).wait(patience)
        except RuntimeError as error:
            raise Stuck from error
        return [each.numpy().tobytes() for each in gathered]


def _decode(dtype, payload):
    if not payload:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(payload), dtype=dtype)
