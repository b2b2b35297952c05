"""Adds the back end to this process's SGLang, through its registry of hooks.

SGLang gives a back end only pointers and a room's number. We need the tensors and the request, so
hooks note whose call is making a manager, a sender or a receiver.
"""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kvlink.engines.sglang import releases

_IN = "sglang.srt."
_queue, _request = ContextVar[Any]("queue"), ContextVar[Any]("request")
_worker = ContextVar[Any]("worker", default=None)  # the manager of this thread's scheduler


def install(name: str) -> Any:
    """Returns the new member of `TransferBackend`."""
    releases.require_fit()  # before any other import from SGLang
    from sglang.srt.disaggregation.utils import KVClassType, TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    ours = object.__new__(TransferBackend)
    ours._name_, ours._value_ = name.upper(), name

    def classes(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
        if transfer_backend is ours and class_type is not KVClassType.KVARGS:
            return _class(class_type.value)
        return original(transfer_backend, class_type)

    hooks = {
        "disaggregation.utils.get_kv_class": classes,
        "disaggregation.prefill.PrefillBootstrapQueue._init_kv_manager": _note_queue,
        "disaggregation.decode.DecodePreallocQueue._init_kv_manager": _note_queue,
        "disaggregation.prefill.PrefillBootstrapQueue.create_sender": _note_request,
        "disaggregation.decode.DecodePreallocQueue._create_receiver_and_enqueue": _note_request,
        "managers.scheduler.Scheduler.on_idle": _rest,
    }
    before = {target: pkgutil.resolve_name(_IN + target) for target in hooks}
    for target, hook in hooks.items():
        HookRegistry.register(_IN + target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()  # which only logs a failure, and skips a target that it has done
    for target, unhooked in before.items():
        if pkgutil.resolve_name(_IN + target) is unhooked:
            raise releases.unfit(f"{_IN}{target} cannot be hooked, or another plug-in has done so")
    TransferBackend._value2member_map_[name] = ours
    return ours


def _note_queue(original: Callable[..., Any], queue: Any) -> Any:
    noted = _queue.set(queue)
    try:
        return original(queue)
    finally:
        _queue.reset(noted)


def _note_request(
    original: Callable[..., Any], queue: Any, req: Any, *args: Any, **kwargs: Any
) -> Any:
    noted = _request.set(req)
    try:
        return original(queue, req, *args, **kwargs)
    finally:
        _request.reset(noted)


def _rest(original: Callable[..., Any], scheduler: Any) -> None:
    original(scheduler)
    if (worker := _worker.get()) is not None:
        worker.rest()


def _class(kind: str) -> Any:
    from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

    ours = {"manager": _manager, "sender": _sender, "receiver": _receiver}
    return CommonKVBootstrapServer if kind == "bootstrap_server" else ours[kind]


def _manager(kv_args: Any, mode: Any, *_: Any) -> Any:
    from kvlink.engines.sglang import decode, prefill, server

    manager = prefill.Manager if mode.value == "prefill" else decode.Manager
    _worker.set(manager(server.describe(_queue.get(), kv_args), kv_args))
    return _worker.get()


def _sender(mgr: Any, **_: Any) -> Any:
    return mgr.sender(_request.get())


def _receiver(mgr: Any, bootstrap_addr: str, **_: Any) -> Any:
    return mgr.receiver(_request.get(), bootstrap_addr)
