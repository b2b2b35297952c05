"""Notices the death of a peer, which a request that only waits for it would not."""

import threading
from concurrent.futures import Executor

import kvlink
from kvlink import address as addresses
from kvlink.errors import printable, typed

_LOOK_S, _LINK_S = 0.5, 30


class Peer:
    """One life of a link. Once it is `lost`, it stays so."""

    def __init__(self, address: str) -> None:
        self.address, self.linked = address, False
        self.lost: kvlink.KVLinkError | None = None


class Peers:
    """One thread reads the state of all links, so watching sends nothing but their heartbeats."""

    def __init__(self, node: kvlink.Client, executor: Executor) -> None:
        self._node, self._executor = node, executor
        self._peers: dict[str, Peer] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._look, name="kvlink-peers", daemon=True).start()

    def watch(self, address: str) -> Peer:
        """Also links to it, ahead of the first transfer."""
        address = addresses.canonical(address)
        with self._lock:
            if (peer := self._peers.get(address)) is None:
                peer = self._peers[address] = Peer(address)
                self._executor.submit(self._link, peer)
        return peer

    def close(self) -> None:
        self._closed.set()

    def _link(self, peer: Peer) -> None:
        try:
            self._node.check(peer.address, timeout_s=_LINK_S)
            peer.linked = True
        except kvlink.KVLinkError as error:
            if addresses.names_loopback(addresses.split(peer.address)[0]):
                hint = "on two hosts, both servers need KVLINK_LISTEN=0.0.0.0:7600 and a secret"
                error = type(error)(f"{error} ({hint})")
            self._lose(peer, typed(error))

    def _look(self) -> None:
        while not self._closed.wait(_LOOK_S):
            with self._lock:
                linked = [peer for peer in self._peers.values() if peer.linked]
            try:
                links = self._node.status()["links"] if linked else []
            except kvlink.KVLinkError:  # the daemon is slow, or closing
                continue
            ours = {link["address"]: link for link in links if link["direction"] == "out"}
            for peer in linked:
                if (link := ours.get(peer.address, {})).get("state") != "up":
                    why = printable(link.get("error") or "it was unlinked")
                    self._lose(peer, kvlink.LinkError(f"lost {peer.address}: {why}"))

    def _lose(self, peer: Peer, error: kvlink.KVLinkError) -> None:
        with self._lock:
            peer.lost = error
            del self._peers[peer.address]
