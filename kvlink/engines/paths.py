"""Tells an engine's operator which path its KV takes."""

import logging
from collections.abc import Sequence

import kvlink
from kvlink.errors import printable
from kvlink.settings import MIB


class PathLog:
    def __init__(self, node: kvlink.Client, log: logging.Logger, verb: str) -> None:
        """`verb` is "pulls from" or "pushes to"."""
        self._node, self._log, self._verb = node, log, verb
        self._named: set[tuple[str, ...]] = set()

    def note(self, moved: kvlink.TransferResult, peers: Sequence[str]) -> None:
        """Once for each path. Small transfers do not count: they ride the socket on any link."""
        if moved.paths in self._named or moved.nbytes <= MIB * len(peers):
            return
        self._named.add(moved.paths)
        said = f"kvlink {self._verb} {printable(peers[0])} by {' and '.join(moved.paths)}"
        try:
            links = self._node.status()["links"] if "socket" in moved.paths else []
        except kvlink.KVLinkError:
            links = []
        if why := next((k["why"] for k in links if k["address"] in peers and k["why"]), None):
            self._log.warning("%s, the slowest path: %s", said, printable(why))
        else:
            self._log.info("%s", said)
