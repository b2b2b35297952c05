"""A block allocator with prefix reuse, for engines that have none. See docs/pool.md."""

import array
import hashlib
import reprlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Set
from typing import Any, Self

import msgspec

from kvlink.client import arguments
from kvlink.client.cache import Cache
from kvlink.client.client import Client
from kvlink.client.transfers import Transfer
from kvlink.errors import CapacityError, InvalidRequestError
from kvlink.types import Region, at_most
from kvlink.wire import control

_pools: "weakref.WeakValueDictionary[int, BlockPool]" = weakref.WeakValueDictionary()  # by cache


class BlockPool:
    """Hands out all the blocks of one paged cache of `node`. Any thread may call it."""

    def __init__(self, node: Client, cache: Cache) -> None:
        known = isinstance(node, Client) and isinstance(cache, Cache)
        if not known or cache.id not in node._caches:
            raise InvalidRequestError(f"a pool needs a client and its live cache: {cache!r:.80}")
        layout = node._caches[cache.id].layout
        if layout.block_size is None:
            raise InvalidRequestError(f"cache {cache.id} has neither a token axis nor a block_size")
        if _pools.setdefault(cache.id, self) is not self:
            raise InvalidRequestError(f"cache {cache.id} already has a pool")
        self.cache, self.block_size, self._node = cache, layout.block_size, node
        self._lock = threading.Lock()
        self._refs = [0] * layout.blocks
        # Blocks with no reference, in the order of their reuse: empty ones, then the least recent.
        self._idle = OrderedDict.fromkeys(range(layout.blocks))
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._filling: dict[Reservation, list[Transfer]] = {}
        self._epoch = 0  # of the cache, when what is indexed was written
        self._emit("created", blocks=layout.blocks, block_size=self.block_size)

    @property
    def available(self) -> int:
        """The blocks that nothing holds, whether or not they are indexed."""
        with self._lock:
            self._finish_commits()
            return len(self._idle)

    def reserve(self, token_ids: Iterable[int], *, salt: str = "") -> "Reservation":
        """Blocks for these tokens, or `CapacityError` with nothing taken.

        Only reservations with the same `salt` (a tenant, a LoRA) share blocks.
        """
        root = _hash(b"", msgspec.msgpack.encode((self.cache.tag, arguments.text("salt", salt))))
        ids = self._ids(token_ids)
        chain = self._grown([root], ids)
        # Only the daemon knows of every sleep: an operator may have ordered it.
        report = self._node._daemon.call(control.Epoch(self.cache.id))
        with self._lock:
            if report.data["epoch"] > self._epoch:
                self._epoch = report.data["epoch"]
                for block in list(self._hash_of):
                    self._remove(block)
            self._finish_commits()
            shared = []
            for digest in chain[1:]:
                if digest not in self._block_of:
                    break
                shared.append(self._block_of[digest])
            return Reservation(self, ids, chain, self._take(shared, len(ids), 0), len(shared))

    def _ids(self, token_ids: Any) -> "array.array[int]":
        try:
            if not isinstance(token_ids, Set | Mapping | str | bytes):
                listed = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
                return array.array("q", at_most("token_ids", listed, 1 << 26))
        except (TypeError, OverflowError):
            pass
        shown = reprlib.repr(token_ids)
        raise InvalidRequestError(f"token_ids must be a flat sequence of integers: {shown:.80}")

    def _grown(self, chain: list[bytes], ids: "array.array[int]") -> list[bytes]:
        """`chain` is the root, then each full block's hash, which covers all that is before it."""
        chain, size = list(chain), self.block_size
        for stop in range(len(chain) * size, len(ids) + 1, size):
            chain.append(_hash(chain[-1], ids[stop - size : stop].tobytes()))
        return chain

    def _take(self, shared: list[int], tokens: int, held: int) -> list[int]:
        """`shared`, and the further blocks that `tokens` need beyond the `held` ones."""
        fresh = -(-tokens // self.block_size) - held - len(shared)
        if (needed := fresh + sum(block in self._idle for block in shared)) > len(self._idle):
            raise CapacityError(
                f"{tokens} tokens need {needed} more blocks, but {len(self._idle)} of the "
                f"{len(self._refs)} in cache {self.cache.id} are available"
            )
        for block in shared:
            self._idle.pop(block, None)
        blocks = shared + [self._idle.popitem(last=False)[0] for _ in range(fresh)]
        for block in blocks[len(shared) :]:
            self._remove(block)
        for block in blocks:
            self._refs[block] += 1
        return blocks

    def _finish_commits(self) -> None:
        """Every call begins here, so a caller who saw a transfer end also sees what follows."""
        for reservation, transfers in list(self._filling.items()):
            if all(transfer.done() for transfer in transfers):
                del self._filling[reservation]
                reservation._spoiled |= any(each.exception() for each in transfers)
                if not reservation._spoiled and reservation._epoch == self._epoch:
                    self._store(reservation)
                if reservation._released:
                    self._give_back(reservation)

    def _ended(self, _: Transfer) -> None:
        with self._lock:
            self._finish_commits()

    def _store(self, reservation: "Reservation") -> None:
        chain = reservation._chain
        for at in range(reservation._stored, reservation._committed):
            digest, block = chain[at + 1], reservation.blocks[at]
            if digest not in self._block_of:  # else another reservation was quicker
                self._block_of[digest], self._hash_of[block] = block, digest
                parent = chain[at].hex() if at else None
                self._emit("stored", block=block, hash=digest.hex(), parent=parent)
        reservation._stored = reservation._committed

    def _give_back(self, reservation: "Reservation") -> None:
        for block in reversed(reservation.blocks):  # so that a prefix outlasts what follows it
            self._refs[block] -= 1
            if not self._refs[block]:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._hash_of)

    def _remove(self, block: int) -> None:
        if digest := self._hash_of.pop(block, None):
            del self._block_of[digest]
            self._emit("removed", block=block, hash=digest.hex())

    def _emit(self, what: str, **fields: object) -> None:
        self._node._emit(f"pool.{what}", cache=self.cache.id, **fields)


class Reservation:
    """Made by `BlockPool.reserve`. `blocks` is its block table. A `with` block releases it.

    The first `cached` tokens were already there. Their blocks are shared: never write them.
    """

    def __init__(
        self,
        pool: BlockPool,
        ids: "array.array[int]",
        chain: list[bytes],
        blocks: list[int],
        shared: int,
    ) -> None:
        self.blocks, self.cached = tuple(blocks), shared * pool.block_size
        self._pool, self._ids, self._chain, self._epoch = pool, ids, chain, pool._epoch
        self._stored = self._committed = shared  # counts of leading blocks
        self._spoiled = self._released = False

    @property
    def missing(self) -> Region:
        """The tokens after the cached ones: the destination of a pull."""
        self._require_held()
        return self._pool.cache.region(self.blocks, range(self.cached, len(self._ids)))

    def extend(self, token_ids: Iterable[int]) -> None:
        """Append tokens, as decoding does, or raise `CapacityError` with nothing changed."""
        pool, more = self._pool, self._pool._ids(token_ids)
        with pool._lock:
            self._require_held()
            pool._finish_commits()
            self.blocks += tuple(pool._take([], len(self._ids) + len(more), len(self.blocks)))
            self._ids += more
            self._chain = pool._grown(self._chain, self._ids)

    def commit(self, *transfers: Transfer) -> None:
        """Say that all the tokens so far are written, or will be once `transfers` have succeeded.

        The full blocks are then indexed. If a transfer fails, no more of these blocks ever are.
        """
        for transfer in transfers:
            if not isinstance(transfer, Transfer):
                raise InvalidRequestError(f"commit takes transfers, not {transfer!r:.80}")
        pool = self._pool
        with pool._lock:
            self._require_held()
            pool._finish_commits()
            self._committed = len(self._chain) - 1
            pool._filling.setdefault(self, []).extend(transfers)
            pool._finish_commits()
        for transfer in transfers:
            transfer.add_done_callback(pool._ended)

    def release(self) -> None:
        """Give the blocks back, once the committed transfers have ended. It never waits."""
        pool = self._pool
        with pool._lock:
            pool._finish_commits()
            if not self._released and self not in pool._filling:
                pool._give_back(self)
            self._released = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _require_held(self) -> None:
        if self._released:
            raise InvalidRequestError("the reservation was released: its blocks may be another's")


def _hash(parent: bytes, data: bytes) -> bytes:
    """A hit is trusted without comparing tokens, so no tenant may be able to forge a collision."""
    return hashlib.blake2b(data, key=parent, digest_size=32).digest()
