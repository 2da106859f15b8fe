"""Choosing and opening a backend, so that all ranks succeed or all raise."""

import atexit
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mfsdp_comm import _errors, _registry
from mfsdp_comm._backend import Backend
from mfsdp_comm._compat import is_destroyed, is_fake, transports
from mfsdp_comm._control.channel import Channel
from mfsdp_comm._control.group import control_group
from mfsdp_comm._errors import CommunicationError, PeerLeftError, SelectionError, list_by_rank

_VARIABLES = ("MFSDP_BACKEND", "FSDP_ALL_GATHER_BACKEND")


class _Request(NamedTuple):
    wanted: str | type[Backend]
    group: dist.ProcessGroup
    device: torch.device


# Held strongly: ranks collect garbage at different times, and opening is collective.
_shared: dict[_Request, Backend] = {}


def open_backend(
    name: str | type[Backend] | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str | None = None,
) -> Backend:
    """Open a backend on `group`, by default the world. Collective; also a context manager.

    `name` defaults to MFSDP_BACKEND, then FSDP_ALL_GATHER_BACKEND, then "auto", which is "shm"
    for CPU ranks that can share memory and otherwise "torch". `device` defaults to the group's.
    """
    return _in_step(_complete(name, group, device), _open_new)


def shared_backend(
    name: str | type[Backend] | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str | None = None,
) -> Backend:
    """Like `open_backend`, but equal requests get the same backend for as long as it works."""
    return _in_step(_complete(name, group, device), _open_shared)


def _in_step(request: _Request, open_it: Callable[[_Request, list[Backend]], Backend]) -> Backend:
    """After an interrupt, release the peers, which may wait for a vote or in the new backend."""
    control = control_group(request.group)
    made: list[Backend] = []
    try:
        return open_it(request, made)
    except BaseException as error:
        if not isinstance(error, Exception):
            control.abort(_errors.describe(error))
            for backend in made:
                backend._fail(error)
                backend.close()
        raise


def _open_new(request: _Request, made: list[Backend]) -> Backend:
    _agree(request, already_open=False)
    return _open(request, made)


def _open_shared(request: _Request, made: list[Backend]) -> Backend:
    _check_shared(request.group)
    if not _agree(request, already_open=request in _shared):
        if request in _shared:
            _shared.pop(request).close()
        _shared[request] = _open(request, made)
    return _shared[request]


def _check_shared(group: dist.ProcessGroup) -> None:
    """Drop the shared backends that no longer work, here or on a peer."""
    # In an `Opening` a peer may drop out, and a wait for it would break a backend that is in use.
    asks_peers = control_group(group).stand_in is None
    for request, backend in _shared.copy().items():
        if request.group is group and backend.usable and asks_peers:
            # A peer that has moved on to training is named here; a vote would wait for it.
            with contextlib.suppress(PeerLeftError):
                backend.exchange(b"", tag="setting up another user of the backend")
        # Another group's broken backend is left to that group, which may be another thread's.
        if is_destroyed(request.group) or (request.group is group and not backend.usable):
            _shared.pop(request, backend).close()


@atexit.register
def _close_shared() -> None:
    while _shared:
        _shared.popitem()[1].close()


def _complete(
    name: str | type[Backend] | None,
    group: dist.ProcessGroup | None,
    device: torch.device | str | None,
) -> _Request:
    if not dist.is_initialized():
        raise SelectionError(
            "A backend needs a process group. Start the script with torchrun and call "
            "torch.distributed.init_process_group() first."
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or is_destroyed(group):
        raise SelectionError(
            f"`group` must be a live process group that includes this rank, not {group!r}."
        )
    wanted = default_name() if name is None else name
    return _Request(wanted, group, _exact_device(device or _default_device(group)))


def default_name() -> str:
    return next(filter(None, map(os.environ.get, _VARIABLES)), "auto")


def _default_device(group: dist.ProcessGroup) -> str:
    """The accelerator, if the group has a transport meant for it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or transports(group).get(accelerator.type) in (None, "gloo", "fake"):
        return "cpu"
    return accelerator.type


def _exact_device(device: torch.device | str) -> torch.device:
    """The device as tensors report it: accelerators with an index, the CPU without."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None and torch.accelerator.is_available():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _label(wanted: object) -> str:
    return wanted.__qualname__ if isinstance(wanted, type) else repr(wanted)


def _agree(request: _Request, *, already_open: bool) -> bool:
    """Raise unless all ranks ask for the same thing. True if all of them have it open."""
    asked = f"{_label(request.wanted)} on {request.device.type}"
    control, answers = control_group(request.group), None
    while answers is None:
        channel = control.common_channel()
        try:
            answers = _exchange(channel, [asked, already_open], "choosing a backend")
        except PeerLeftError:
            # A peer was interrupted in an earlier call, which had already finished here.
            if not channel.was_aborted_before_last_round():
                raise
    if any(theirs != asked for theirs, _ in answers):
        by_rank = _by_global_rank(request.group, [theirs for theirs, _ in answers])
        raise SelectionError(
            f"Ranks ask for different backends:{list_by_rank(by_rank)}\n{how_to_choose()}"
        )
    return all(is_open for _, is_open in answers)


def _open(request: _Request, made: list[Backend]) -> Backend:
    if request.wanted != "auto":
        return _open_exactly(request, made)
    if request.device.type == "cpu" and not is_fake(request.group):
        # Only trying shows whether ranks can map each other's memory. All get the same verdict.
        with contextlib.suppress(SelectionError):
            return _open_exactly(request._replace(wanted="shm"), made)
    return _open_exactly(request._replace(wanted="torch"), made)


def _open_exactly(request: _Request, made: list[Backend]) -> Backend:
    # Taken once: if it fails inside `_open`, the last vote must fail too, not wait on the next.
    channel = control_group(request.group).common_channel()
    # Local steps are voted on first: a rank that fails them would be missing from `_open`.
    try:
        backend = _construct(request)
    except Exception as error:
        _vote(request, channel, error)
        raise
    _vote(request, channel, None)
    made.append(backend)
    try:
        try:
            backend._open()
        except Exception as error:
            _report_failure(request, channel, backend._fail(error))
        _vote(request, channel, None)
    except Exception:
        backend.close()
        raise
    return backend


def _report_failure(request: _Request, channel: Channel, error: Exception) -> None:
    try:
        _vote(request, channel, error)
    except CommunicationError as failure:
        if isinstance(failure, SelectionError) or isinstance(error, CommunicationError):
            raise
        # The peers were still inside `_open`, so the vote could only say that they disagree.
        raise CommunicationError(
            f"Cannot open the backend {_label(request.wanted)}: {_errors.describe(error)}"
        ) from error


def _construct(request: _Request) -> Backend:
    backend_class = _registry.find(request.wanted)
    reason = backend_class.unavailable_reason(request.device)
    if reason is not None:
        raise SelectionError(reason)
    return backend_class(request.group, request.device)


def _vote(request: _Request, channel: Channel, error: Exception | None) -> None:
    """Raise on every rank if any of them has an `error`."""
    problem = None
    if error is not None:
        problem = str(error) if isinstance(error, CommunicationError) else repr(error)
    problems = _by_global_rank(request.group, _exchange(channel, problem, "opening a backend"))
    if problems:
        raise SelectionError(
            f"Cannot open the backend {_label(request.wanted)}:{list_by_rank(problems)}\n"
            f"{how_to_choose()}"
        ) from error


def _exchange(channel: Channel, statement: Any, purpose: str) -> list[Any]:
    answers = channel.exchange(json.dumps(statement).encode(), purpose.encode())
    parsed = {answer: json.loads(answer) for answer in set(answers)}
    return [parsed[answer] for answer in answers]


def _by_global_rank(group: dist.ProcessGroup, statements: list[str | None]) -> dict[int, str]:
    pairs = zip(dist.get_process_group_ranks(group), statements, strict=True)
    return {rank: statement for rank, statement in pairs if statement is not None}


def how_to_choose() -> str:
    return (
        f"The choices are {', '.join(_registry.choices())}. Give every rank the same one, through "
        f"`backend=`, {' or '.join(_VARIABLES)}."
    )
