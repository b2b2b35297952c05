"""One client's calls, and what it owns. Everything here runs under the lock."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from kvlink.cache.keys import Expect, Key, Lease
from kvlink.cache.manager import Cache
from kvlink.cache.region import by_id
from kvlink.daemon import allocating, linking, sleeping
from kvlink.daemon.core import Core
from kvlink.daemon.orders import Order
from kvlink.entity.copying import Copy
from kvlink.entity.operation import Ask, Operation
from kvlink.entity.pull import Pull
from kvlink.entity.push import Push
from kvlink.entity.transfer import Transfer
from kvlink.errors import (
    BusyError,
    CancelledError,
    ClosedError,
    InvalidRequestError,
    KVLinkError,
    typed,
)
from kvlink.types import TransferResult
from kvlink.wire import control as calls
from kvlink.wire import peer as protocol

Send = Callable[[int, Any], None]  # a call's id, and its value or KVLinkError
Op = TypeVar("Op", bound=Operation)

_NEW_WORK = (calls.Publish, calls.Expect, calls.Pull, calls.Push, calls.Copy)
_MAX_ALLOCATING = 256  # each has a thread


class Session:
    def __init__(self, core: Core, send: Send) -> None:
        self._core, self._context, self._send = core, core.context, send
        self._operations: dict[int, Operation] = {}
        self._keys: dict[int, Key] = {}
        self._caches: dict[int, Cache] = {}
        self._allocating = 0
        self._closed: ClosedError | None = None
        self._on_ended: list[Callable[[], object]] = []

    def handle(self, id: int, call: calls.Call) -> None:
        try:
            if closed := self._closed or self._core.closed:
                raise ClosedError(str(closed))
            if id in self._operations or id in self._keys:
                raise InvalidRequestError(f"call {id} is still running")
            if isinstance(call, _NEW_WORK):
                self._context.admission.require_open()
            _HANDLERS[type(call)](self, id, call)
        except Exception as raised:
            error = typed(raised)
            if isinstance(call, _NEW_WORK):
                kind, key = type(call).__name__.lower(), getattr(call, "key", None)
                self._context.observer.refused(kind, key, call.traceparent, error)
            self._answer(id, error)

    def _answer(self, id: int, outcome: Any) -> None:
        if isinstance(outcome, KVLinkError):
            self._context.count(outcome)
        self._send(id, outcome)

    def close(self, then: Callable[[], object]) -> None:
        """Stop the client's transfers and free its caches. What it published lives on."""
        self._closed = error = self._closed or ClosedError("the client has closed")
        for operation in list(self._operations.values()):
            operation.cancel(error)
        for id, key in list(self._keys.items()):
            if isinstance(key, Lease) and not key.unready():
                del self._keys[id]
            else:
                self._context.keys.close(key, error)
        while self._caches:
            self._context.caches.free(self._caches.popitem()[1])
        self._on_ended.append(then)
        self._settle()

    def _settle(self) -> None:
        while self._on_ended and not self._operations and not self._keys:
            self._on_ended.pop(0)()

    def _start(self, id: int, kind: type[Op], timeout_s: float, **options: bool) -> Op:
        def reply(outcome: Any) -> None:
            del self._operations[id], self._core.operations[operation]
            self._answer(id, outcome)
            self._settle()

        operation = self._operations[id] = kind(self._context, timeout_s, reply, **options)
        self._core.operations[operation] = None
        return operation

    def _status(self, id: int, call: calls.Status) -> None:
        self._answer(id, calls.Report(self._core.status()))

    def _order(self, id: int, call: calls.Order) -> None:
        order = self._start(id, Order, call.timeout_s)
        order.guarded(order.begin, self._core, call)

    def _link(self, id: int, call: calls.MakeLink) -> None:
        ask = self._start(id, Ask, call.timeout_s)
        ask.guarded(linking.link, self._core, ask, call)

    def _unlink(self, id: int, call: calls.Unlink) -> None:
        unlinking = self._start(id, linking.Unlinking, call.timeout_s)
        unlinking.guarded(unlinking.begin, self._core, call)

    def _check(self, id: int, call: calls.Check) -> None:
        ask = self._start(id, Ask, call.timeout_s)
        ask.guarded(linking.check, self._core, ask, call)

    def _borrow(self, id: int, call: calls.Borrow) -> None:
        ask = self._start(id, Ask, call.timeout_s)
        ask.guarded(linking.borrow, self._core, ask, call)

    def _ask(
        self,
        id: int,
        peers: calls.Peers,
        timeout_s: float,
        request: protocol.Stat | protocol.Renew | protocol.Release,
    ) -> None:
        self._context.keys.check_name(request.key)
        kind = protocol.Stated if isinstance(request, protocol.Stat) else protocol.Done
        links = linking.resolve(self._core, peers)
        ask = self._start(id, Ask, timeout_s)

        def begin() -> None:
            links(ask)
            ask.each(
                lambda entity, _: entity.ask(request, kind),
                lambda reply: reply.info if isinstance(reply, protocol.Stated) else None,
            )

        ask.guarded(begin)

    def _stat(self, id: int, call: calls.Stat) -> None:
        if call.peer is None:
            self._answer(id, self._context.keys.info(call.key, self._context.now()))
        else:
            self._ask(id, (call.peer,), call.timeout_s, protocol.Stat(call.key))

    def _renew(self, id: int, call: calls.Renew) -> None:
        if call.peers is not None:
            self._ask(id, call.peers, call.timeout_s, protocol.Renew(call.key))
            return
        self._context.keys.renew(call.key, self._context.now())
        self._answer(id, None)

    def _release(self, id: int, call: calls.Release) -> None:
        if call.peers is not None:
            self._ask(id, call.peers, call.timeout_s, protocol.Release(call.key))
            return
        self._context.keys.release_named(call.key)
        self._answer(id, None)

    def _add(self, id: int, call: calls.Allocate | calls.Register | calls.Alias) -> None:
        if self._allocating >= _MAX_ALLOCATING:
            raise BusyError(f"the client already has {_MAX_ALLOCATING} allocations running")
        context, cache_id = self._context, self._context.caches.new_id()
        given = call.memory if isinstance(call, calls.Register) else None
        if isinstance(call, calls.Alias):
            given = allocating.alias(context.caches.get(call.cache_id), call)
        self._allocating += 1

        def work() -> None:
            memory = given
            try:
                if isinstance(call, calls.Allocate):
                    memory = allocating.allocate(cache_id, call)
                assert memory is not None
                cache = Cache(cache_id, call.layout, memory, call.tag, owner=given is None)
                context.paths.prepare(memory)
                with context.lock:
                    if closed := self._closed or self._core.closed:
                        raise closed
                    self._caches[cache_id] = context.caches.add(cache)
                    self._answer(id, calls.Allocated(cache_id, memory if cache.owner else None))
            except Exception as error:
                if memory is not None:
                    context.paths.forget(memory)
                with context.lock:
                    self._answer(id, typed(error))
            finally:
                with context.lock:
                    self._allocating -= 1

        context.runtime.spawn(work)

    def _free(self, id: int, call: calls.Free) -> None:
        self._caches.pop(call.cache_id, None)
        if cache := self._context.caches.caches.get(call.cache_id):
            self._context.caches.free(cache)
            cache.gone.then(lambda: self._answer(id, None))
        else:
            self._answer(id, None)
        self._answer(id, calls.Ack())

    def _set_tag(self, id: int, call: calls.SetTag) -> None:
        cache = self._context.caches.find(call.cache_id)
        if call.tag != cache.tag:
            sleeping.require_unused(self._core, cache, "set its tag")
            cache.epoch += 1
        self._context.keys.retag(cache, call.tag)
        self._answer(id, None)

    def _epoch(self, id: int, call: calls.Epoch) -> None:
        self._answer(id, calls.Report({"epoch": self._context.caches.get(call.cache_id).epoch}))

    def _publish(self, id: int, call: calls.Publish) -> None:
        lease = self._key(Lease, call, call.ttl_s)
        lease.keep, lease.meta = call.keep, call.meta
        self._keep(id, lease, lambda: lease.outcome)
        self._answer(id, calls.Ack())

    def _expect(self, id: int, call: calls.Expect) -> None:
        expect = self._key(Expect, call, call.timeout_s)

        def outcome() -> TransferResult | KVLinkError:
            if isinstance(expect.outcome, KVLinkError):
                expect.coverage.end(expect.outcome)
                return expect.outcome
            now, paths = self._context.now(), tuple(sorted(expect.paths))
            seconds, split = now - expect.started, expect.stopwatch.split(expect.started, now)
            transport = expect.transport or "none"
            return TransferResult(
                expect.nbytes, expect.tokens(), seconds, transport, expect.meta, paths, *split
            )

        self._keep(id, expect, outcome)

    def _key(self, kind: Any, call: calls.Publish | calls.Expect, life_s: float) -> Any:
        if not call.places:
            raise InvalidRequestError(f"key {call.key!r:.200} was given no regions")
        sides = [by_id(self._context.caches, place) for place in call.places]
        key = kind(call.key, sides, life_s, shut=call.gated)
        key.traceparent = call.traceparent
        return key

    def _keep(self, id: int, key: Key, outcome: Callable[[], Any]) -> None:
        def end() -> None:
            if self._keys.pop(id, None) is not None:
                self._answer(id, outcome())
                self._settle()

        self._keys[id] = key
        try:
            self._context.keys.add(key, self._context.now(), end)
        except Exception:
            self._keys.pop(id, None)
            raise

    def _pull(self, id: int, call: calls.Pull) -> None:
        links = linking.resolve(self._core, call.peers)
        pull = self._start(id, Pull, call.timeout_s, shut=call.gated)
        pull.traceparent = call.traceparent
        pull.guarded(pull.begin, links, call.sources, call.targets, call.consume)

    def _push(self, id: int, call: calls.Push) -> None:
        links = linking.resolve(self._core, call.peers)
        push = self._start(id, Push, call.timeout_s, shut=call.gated)
        push.traceparent = call.traceparent
        push.guarded(push.begin, links, call.sources, call.targets, call.meta)

    def _copy(self, id: int, call: calls.Copy) -> None:
        copy = self._start(id, Copy, call.timeout_s, shut=call.gated)
        copy.traceparent = call.traceparent
        copy.guarded(copy.begin, self._core.copier, call.sources, call.targets)

    def _cancel(self, id: int, call: calls.Cancel) -> None:
        if operation := self._operations.get(call.call_id):
            operation.cancel(CancelledError(f"{operation.what} was cancelled"))
        elif key := self._keys.get(call.call_id):
            self._context.keys.release(key)

    def _ready(self, id: int, call: calls.Ready) -> None:
        if isinstance(operation := self._operations.get(call.call_id), Transfer):
            operation.open(call.layers)
        elif (key := self._keys.get(call.call_id)) and key.outcome is None:
            key.gate.open(call.layers)
            self._context.keys.changed(key)

    def _emit(self, id: int, call: calls.Emit) -> None:
        self._context.observer.emit(call.kind, call.fields)

    def _layer(self, id: int, call: calls.Layer) -> None:
        """One that has ended is not answered here: its client has the outcome, or soon will."""
        found = self._operations.get(call.call_id) or self._keys.get(call.call_id)
        if isinstance(found, Transfer | Expect):
            found.coverage.wait(call.layer, functools.partial(self._send, id))


_HANDLERS: dict[type[calls.Call], Callable[[Session, int, Any], None]] = {
    calls.Status: Session._status,
    calls.MakeLink: Session._link,
    calls.Unlink: Session._unlink,
    calls.Check: Session._check,
    calls.Borrow: Session._borrow,
    calls.Stat: Session._stat,
    calls.Allocate: Session._add,
    calls.Register: Session._add,
    calls.Alias: Session._add,
    calls.Free: Session._free,
    calls.SetTag: Session._set_tag,
    calls.Epoch: Session._epoch,
    calls.Publish: Session._publish,
    calls.Expect: Session._expect,
    calls.Pull: Session._pull,
    calls.Push: Session._push,
    calls.Copy: Session._copy,
    calls.Renew: Session._renew,
    calls.Release: Session._release,
    calls.Cancel: Session._cancel,
    calls.Ready: Session._ready,
    calls.Layer: Session._layer,
    **dict.fromkeys(calls.Order.__subclasses__(), Session._order),
    calls.Emit: Session._emit,
}
