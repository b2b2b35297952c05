"""A worker's side of the store: it loads and saves its own share, and reports each end once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import kvlink
from kvlink.engines.vllm.caches import Caches
from kvlink.engines.vllm.messages import Load, Orders, Report, Save
from kvlink.engines.vllm.options import Options
from kvlink.engines.vllm.stats import Stats


@dataclass
class _Move:
    transfers: list[kvlink.Transfer] = field(default_factory=list)  # one for each kind of layer
    error: Exception | None = None

    def cancel(self) -> None:
        for transfer in self.transfers:
            transfer.cancel()

    def done(self) -> bool:
        return all(transfer.done() for transfer in self.transfers)


def _started(transfers: Iterator[kvlink.Transfer]) -> _Move:
    move = _Move()
    try:
        for transfer in transfers:
            move.transfers.append(transfer)
    except Exception as error:  # which would end the server
        move.error = error
    return move


class Mover:
    def __init__(self, node: kvlink.Client, caches: Caches, options: Options, stats: Stats) -> None:
        self._node, self._caches, self._options, self._stats = node, caches, options, stats
        self._due: dict[int, Save] = {}  # in this step
        self._loads: dict[str, _Move] = {}  # by request id
        self._saves: dict[int, _Move] = {}

    def begin(self, orders: Orders) -> None:
        self._due |= orders.save
        for id in self._loads.keys() & orders.cancel:
            self._loads[id].cancel()

    def load(self, orders: Orders) -> None:
        for id, load in orders.load.items():
            cancelled = _Move(error=kvlink.CancelledError())
            self._loads[id] = cancelled if id in orders.cancel else _started(self._pulls(load))

    def _pulls(self, load: Load) -> Iterator[kvlink.Transfer]:
        for kind, region in self._caches.shares(load.spans, load.names).items():
            match, timeout_s = load.matches[kind], self._options.timeout_s
            yield self._node.pull(
                str(match.peer), str(match.key), region,
                timeout_s=timeout_s, consume=False, traceparent=load.traceparent,
            )  # fmt: skip

    def save(self) -> None:
        due, self._due = self._due, {}
        for number, save in due.items():
            self._saves[number] = _started(self._pushes(save))

    def _pushes(self, save: Save) -> Iterator[kvlink.Transfer]:
        for kind, region in self._caches.shares(save.spans, save.names).items():
            yield self._node.save(
                self._options.stores[0], save.prefixes[kind], region,
                timeout_s=self._options.timeout_s, traceparent=save.traceparent,
            )  # fmt: skip

    def collect(self, report: Report) -> list[str]:
        """Returns the requests whose loads have ended, well or not."""
        for number in [number for number, move in self._saves.items() if move.done()]:
            report.saved.append((number, self._count("save", "KV", self._saves.pop(number))))
        ended = [id for id, move in self._loads.items() if move.done()]
        for id in ended:
            if not self._count("load", f"the KV of request {id!r}", self._loads.pop(id)):
                report.unloaded.add(id)
        return ended

    def _count(self, operation: str, what: str, move: _Move) -> bool:
        error = move.error
        for transfer in move.transfers:
            try:
                self._stats.record(**{f"{operation}_bytes": transfer.result().nbytes})
            except kvlink.KVLinkError as raised:
                error = error or raised
        if error and not isinstance(error, kvlink.CancelledError):
            self._stats.failure(operation, what, error)
        return error is None

    def cancel(self) -> None:
        for move in (*self._loads.values(), *self._saves.values()):
            move.cancel()
