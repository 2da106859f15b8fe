"""The channel on which a group's ranks meet before they have a backend."""

import atexit
import json
from typing import Any

import torch.distributed as dist

from mfsdp_comm._channel import Channel
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._torch_compat import is_destroyed

# One for each group, kept because connecting is slow. A string says why the channel broke.
_channels: dict[dist.ProcessGroup, Channel | str] = {}
atexit.register(_channels.clear)


def meet(group: dist.ProcessGroup, statement: Any, purpose: str) -> list[Any]:
    """Every rank's `statement`, which travels as JSON. Collective."""
    for destroyed in [known for known in _channels if is_destroyed(known)]:
        del _channels[destroyed]
    if group not in _channels:
        _channels[group] = Channel(group)
    channel = _channels[group]
    if isinstance(channel, str):
        raise CommunicationError(f"No backend can be opened on this process group: {channel}")
    try:
        answers = channel.exchange(json.dumps(statement).encode(), purpose.encode())
    except BaseException as error:
        _channels[group] = f"{type(error).__name__}: {error}"
        channel.notify(str(error))
        raise
    parsed = {answer: json.loads(answer) for answer in set(answers)}
    return [parsed[answer] for answer in answers]
