"""Connects a rank to chosen peers over gloo, through the process group's store."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm import _compat as compat
from mfsdp_comm._control import address
from mfsdp_comm._control.address import Endpoint
from mfsdp_comm._control.generation import poll
from mfsdp_comm._control.link import UNANSWERED_TAG
from mfsdp_comm._errors import CommunicationError


class Rendezvous:
    """Every rank of the group makes one with the same `store`, and the same calls on it."""

    def __init__(self, group: dist.ProcessGroup, store: compat.Store) -> None:
        self._group, self._store = group, store

    def choose_endpoint(self) -> Endpoint:
        store, has_gloo = self._store, "gloo" in compat.transports(self._group).values()
        endpoint = address.configured_endpoint(has_gloo)
        if endpoint is None and (own := address.address_towards(compat.store_host(store))):
            endpoint = Endpoint(address=own)
        if has_gloo and endpoint is not None:
            return endpoint
        # Ranks on the store's own host learn from the others which way they lie.
        if endpoint is not None and endpoint.address:
            store.set("address", endpoint.address)
        host = address.host_identity()
        if self._first_value("host", host) != host:
            store.set("several hosts", "yes")
        self._barrier("addresses")
        if endpoint is not None:
            return endpoint
        peer = store.get("address").decode() if store.check(["address"]) else None
        return Endpoint(address=address.fallback_address(store.check(["several hosts"]), peer))

    def connect(self, endpoint: Endpoint, peers: Iterable[int]) -> Any:
        """A gloo backend with connections to `peers` only. They must list this rank too."""
        gloo = compat.new_lazy_gloo(self._group, self._store, *endpoint)
        self._barrier("listening")
        # A lazy connection waits until both ends use it. In ascending order none can deadlock.
        for peer in sorted(peers):
            gloo.recv([torch.empty(1, dtype=torch.uint8, device="cpu")], peer, UNANSWERED_TAG)
        return gloo

    def _first_value(self, key: str, value: str) -> str:
        first: bytes = self._store.compare_set(key, "", value)
        return first.decode()

    def _barrier(self, name: str) -> None:
        store, group = self._store, self._group
        store.set(f"{name}/{group.rank()}", "here")
        if store.add(f"{name}/count", 1) == group.size():
            store.set(name, "all here")
        ranks = list(enumerate(dist.get_process_group_ranks(group)))
        poll(
            lambda: store.check([name]),
            lambda: [rank for at, rank in ranks if not store.check([f"{name}/{at}"])],
            compat.timeout_seconds(group),
        )


def could_not_connect(error: Exception) -> CommunicationError:
    return CommunicationError(
        "Could not connect the group's ranks over gloo. Every rank must make the same call; "
        f"between hosts, GLOO_SOCKET_IFNAME may have to name the network interface. {error}"
    )
