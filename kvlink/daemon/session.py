"""One client's calls, and what it owns. Everything here runs under the lock."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from kvlink.cache.keys import Expect, Key, Lease
from kvlink.cache.manager import Cache
from kvlink.cache.region import by_id
from kvlink.daemon import admin, caches, links
from kvlink.daemon.core import Core
from kvlink.errors import (
    BusyError,
    CancelledError,
    ClosedError,
    InvalidRequestError,
    KVLinkError,
    typed,
)
from kvlink.runtime.base import Signal
from kvlink.settings import ROLES
from kvlink.transfer.copy import Copy
from kvlink.transfer.match import Matching
from kvlink.transfer.operation import Operation, Tell
from kvlink.transfer.pull import Pull
from kvlink.transfer.push import Push
from kvlink.transfer.save import Save
from kvlink.transfer.transfer import Transfer
from kvlink.wire import control, peer

Send = Callable[[int, object], None]  # a call's id, and its result or KVLinkError
Encode = Callable[[object], object]

_NEW_WORK = (
    control.Pull,
    control.Publish,
    control.Push,
    control.Expect,
    control.Copy,
    control.Save,
)
_MAX_ALLOCATING = 256  # each has a thread


class Session:
    def __init__(
        self, core: Core, drain: admin.Drain, send: Send, encode: Encode = lambda entry: entry
    ) -> None:
        """`encode` is for the entries of a long answer, which `send` could not encode in time."""
        self._core, self._drain, self._send, self._encode = core, drain, send, encode
        self._operations: dict[int, Operation[Any]] = {}
        self._keys: dict[int, Key] = {}
        self._caches: dict[int, Cache] = {}
        self._allocating = 0
        self._closed: ClosedError | None = None
        self.ended = Signal()  # it has closed, and nothing writes its memory any more

    def handle(self, id: int, call: control.Call[Any]) -> None:
        core = self._core
        try:
            if closed := self._closed or core.closed:
                raise ClosedError(str(closed))
            if id in self._operations or id in self._keys:
                raise InvalidRequestError(f"call {id} is still running")
            taken = isinstance(call, control.Push) and call.part_of in core.keys.live
            if isinstance(call, _NEW_WORK) and not taken:
                core.admission.require_open()
            core.server.catch_up()
            if (operation := self._operation(call)) is not None:
                self._start(id, operation)
            else:
                self._do(id, call)
        except Exception as raised:
            error = typed(raised)
            if isinstance(call, _NEW_WORK):
                kind, key = type(call).__name__.lower(), getattr(call, "key", None)
                core.monitor.refused(kind, key, call.traceparent, error)
            self._answer(id, error)

    def _operation(self, call: control.Call[Any]) -> Operation[Any] | None:
        """For a call that takes time."""
        core = self._core
        match call:
            case control.Pull():
                links.require_peers(call.peers)
                return Pull(core.links, core.caches, core.keys, call)
            case control.Push():
                links.require_peers(call.peers)
                return Push(core.links, core.caches, core.keys, call)
            case control.Save():
                return Save(core.links, core.caches, core.keys, call)
            case control.Match():
                links.require_peers(call.stores)
                return Matching(core.links, call)
            case control.ClearStore():
                return admin.ClearStore(core, call)
            case control.Copy():
                return Copy(core.links, core.caches, core.keys, call, core.copier)
            case control.Renew() | control.Release() if call.peers is not None:
                core.keys.check_name(call.key)
                links.require_peers(call.peers)
                kind = peer.Renew if isinstance(call, control.Renew) else peer.Release
                return Tell(core.links, call.timeout_s, call.peers, kind(call.key))
            case control.Stat() if call.peer is not None:
                core.keys.check_name(call.key)
                return links.Stat(core.links, call.timeout_s, [call.peer], peer.Stat(call.key))
            case control.Check():
                return links.Check(core.links, call.timeout_s, [call.peer], peer.Ping())
            case control.Borrow():
                return links.Borrow(
                    core.links, call.timeout_s, [call.peer], peer.Borrow(call.layout)
                )
            case control.MakeLink():
                return links.MakeLink(core.links, call)
            case control.Unlink():
                return links.Unlink(core.links, call)
            case control.Allocate() | control.Register() | control.Alias():
                if self._allocating >= _MAX_ALLOCATING:
                    raise BusyError(f"the client already has {_MAX_ALLOCATING} allocations running")
                return caches.AddCache(core, call, self._caches)
            case control.SetTag():
                return caches.SetTag(core, call)
            case control.Sleep():
                return caches.Sleep(core, call)
            case control.Abort():
                return admin.Abort(core, call.timeout_s, call.keys, "by an operator")
            case control.Drain():
                return admin.AwaitDrain(core, call.timeout_s, self._drain, call.grace_s)
        return None

    def _start(self, id: int, operation: Operation[Any]) -> None:
        self._operations[id], self._core.operations[operation] = operation, None
        self._allocating += isinstance(operation, caches.AddCache)
        operation.ended.then(functools.partial(self._operation_ended, id))
        operation.start()

    def _operation_ended(self, id: int) -> None:
        operation = self._operations.pop(id)
        del self._core.operations[operation]
        self._allocating -= isinstance(operation, caches.AddCache)
        self._answer(id, operation.outcome)
        self._end_if_quiet()

    def _do(self, id: int, call: control.Call[Any]) -> None:
        core = self._core
        match call:
            case control.Publish() | control.Expect():
                return self._add_key(id, call)
            case control.Ready() | control.Cancel() | control.Layer():
                return self._steer(id, call)
            case control.Emit():
                return core.monitor.emit(call.kind, call.fields)
            case control.Free():
                return self._free(id, call.cache_id)
            case control.Status():
                return self._status(id)
            case control.Stat():
                return self._answer(id, core.keys.info(call.key))
            case control.Epoch():
                epoch = core.caches.get(call.cache_id).epoch
                return self._answer(id, control.Report({"epoch": epoch}))
            case control.Renew():
                core.keys.renew(call.key)
            case control.Release():
                core.keys.release_named(call.key)
            case control.Pause():
                core.admission.pause(call.paused)
                core.runtime.log.info("paused" if call.paused else "resumed")
            case control.SwitchRole():
                self._switch_role(call.role)
            case control.Attach():
                raise InvalidRequestError("this client is already attached")
        return self._answer(id, None)

    def _answer(self, id: int, outcome: object) -> None:
        if isinstance(outcome, KVLinkError):
            self._core.monitor.count(outcome)
        self._send(id, outcome)

    def _add_key(self, id: int, call: control.Publish | control.Expect) -> None:
        if not call.regions:
            raise InvalidRequestError(f"key {call.key!r:.200} was given no regions")
        regions = [by_id(self._core.caches, region) for region in call.regions]
        now = self._core.runtime.now()
        if isinstance(call, control.Publish):
            key: Key = Lease(regions, call, now)
        else:
            key = Expect(regions, call, now)
        self._core.keys.add(key)
        self._keys[id] = key
        if isinstance(key, Lease):
            self._send(id, control.Ack())
        key.ended.then(functools.partial(self._key_ended, id))

    def _key_ended(self, id: int) -> None:
        if key := self._keys.pop(id, None):
            self._answer(id, key.account.result() if key.outcome == "landed" else key.outcome)
        self._end_if_quiet()

    def _steer(self, id: int, call: control.Ready | control.Cancel | control.Layer) -> None:
        """One that has ended is not answered: its client has the outcome, or soon will."""
        found = self._operations.get(call.call_id) or self._keys.get(call.call_id)
        match call, found:
            case control.Cancel(), Operation() as operation:
                operation.cancel(CancelledError(f"{operation.what} was cancelled"))
            case control.Cancel(), Key() as key:
                self._core.keys.release(key)
            case control.Ready(layers=layers), Transfer() as transfer:
                transfer.open(layers)
            case control.Ready(layers=layers), Key(outcome=None) as key:
                key.gate.open(layers)
                self._core.keys.changed(key)
            case control.Layer(layer=layer), Transfer(coverage=landed) | Expect(coverage=landed):
                landed.wait(layer, functools.partial(self._send, id))

    def _free(self, id: int, cache_id: int) -> None:
        self._caches.pop(cache_id, None)
        if (cache := self._core.caches.caches.get(cache_id)) is None:
            self._send(id, None)
        else:
            self._core.caches.free(cache)
            self._send(id, control.Ack())
            cache.gone.then(lambda: self._send(id, None))

    def _status(self, id: int) -> None:
        core, status = self._core, self._core.status()
        core.runtime.for_each(
            [*core.links, *core.caches.caches.values()],
            lambda each: status["caches" if isinstance(each, Cache) else "links"].append(
                self._encode(each.status())
            ),
            lambda: self._send(id, control.Report(status)),
        )

    def _switch_role(self, role: str) -> None:
        if role not in ROLES:
            raise InvalidRequestError(f"the role cannot be {role!r:.80}: choose {', '.join(ROLES)}")
        self._core.links.switch_role(role)
        self._core.runtime.log.info("the role is now %s", role)

    def close(self) -> None:
        """Stop the client's transfers and free its caches. What it published lives on."""
        if self._closed is None:
            self._closed = ClosedError("the client has closed")
            for_each = self._core.runtime.for_each
            for_each(itertools.chain(self._operations, self._keys), self._stop, self._end_if_quiet)
            for_each(self._caches.values(), self._core.caches.free)

    def _stop(self, id: int) -> None:
        assert self._closed is not None
        if operation := self._operations.get(id):
            operation.cancel(self._closed)
        elif isinstance(key := self._keys.get(id), Lease) and not key.unready():
            del self._keys[id]
        elif key is not None:
            self._core.keys.close(key, self._closed)

    def _end_if_quiet(self) -> None:
        if self._closed is not None and not self._operations and not self._keys:
            self.ended.fire()
