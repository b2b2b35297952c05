"""Finding a prefill server's workers, through SGLang's own bootstrap server."""

import itertools
import time
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import requests
from sglang.srt.environ import envs

import kvlink
from kvlink import address
from kvlink.engines.sglang.peers import Peer, Peers
from kvlink.engines.sglang.server import Server

_BACK_END = "kvlink"
_HTTP_S, _ASK_AGAIN_S, _START_S = 5, 0.5, 120


def follows_rooms(server: Server) -> bool:
    """Whether a room's number tells its DP rank."""
    forced = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
    return server.load_balance_method == "follow_bootstrap_room" and not forced


def enter(server: Server, listening: str) -> None:
    """The bootstrap server is in another process, which may still be starting."""
    rank, (host, port) = server.rank, address.split(listening)
    entry = {
        "attn_tp_rank": rank.tp_rank, "attn_tp_size": rank.tp_size,
        "pp_rank": rank.pp_rank, "pp_size": rank.pp_size,
        "attn_dp_rank": rank.dp_rank, "attn_dp_size": server.dp_size,
        "attn_cp_rank": 0, "attn_cp_size": 1, "system_dp_rank": 0, "system_dp_size": 1,
        "rank_ip": host, "rank_port": port, "prefill_http_port": server.http_port,
        "page_size": server.pool.page_size, "kv_cache_dtype": str(server.pool.dtype),
        "load_balance_method": server.load_balance_method if follows_rooms(server) else "other",
        "transfer_backend": _BACK_END,
    }  # fmt: skip
    deadline = time.monotonic() + _START_S
    while True:
        try:
            _call("PUT", server.registry, "route", json=entry)
            return
        except kvlink.LinkError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_ASK_AGAIN_S)


def announce(server: Server, room: int) -> None:
    """Tell decoders which DP rank has the room."""
    said = {"bootstrap_room": room, "dp_rank": server.rank.dp_rank}
    _call("POST", server.registry, "register_dp_rank", json=said)


class Prefill(NamedTuple):
    """SGLang reads the first two fields."""

    dp_size: int = 1
    follow_bootstrap_room: bool = True
    workers: tuple[tuple[Peer, ...], ...] = ()  # by DP rank
    http_port: int = 0
    error: kvlink.KVLinkError | None = None  # why it could not be looked up


class _Lookup:
    def __init__(self, answer: Future[Prefill]) -> None:
        self._answer = answer
        self._read_at: float | None = None

    def read(self) -> Prefill | None:
        if not self._answer.done():
            return None
        self._read_at = self._read_at or time.monotonic()
        return self._answer.result()

    def stale(self) -> bool:
        """Bad news stands for a moment, so that the requests that waited fail with its cause."""
        found = self.read()
        if found is None or time.monotonic() < (self._read_at or 0) + _ASK_AGAIN_S:
            return False
        return bool(found.error) or any(peer.lost for group in found.workers for peer in group)


class Prefills:
    """The prefill servers that a decoder knows. One that was lost is looked up anew."""

    def __init__(self, peers: Peers, executor: Executor) -> None:
        self._peers, self._executor = peers, executor
        self._lookups: dict[str, _Lookup] = {}

    def get(self, where: str) -> Prefill | None:
        """None while its lookup runs, which this starts."""
        if where not in self._lookups or self._lookups[where].stale():
            self._lookups = {at: each for at, each in self._lookups.items() if not each.stale()}
            self._lookups[where] = _Lookup(self._executor.submit(self._look_up, where))
        return self.latest(where)

    def latest(self, where: str) -> Prefill | None:
        return self._lookups[where].read() if where in self._lookups else None

    def _look_up(self, where: str) -> Prefill:
        try:
            return self._ask(where)
        except kvlink.KVLinkError as raised:
            error = raised.with_traceback(None)
        except Exception as raised:
            error = kvlink.IncompatibleError(f"{where} is no bootstrap server: {raised!r:.200}")
        return Prefill(error=error)

    def _ask(self, where: str) -> Prefill:
        def route(*place: int) -> Any:
            names = "prefill_dp_rank", "prefill_cp_rank", "target_pp_rank", "target_tp_rank"
            return _call("GET", where, "route", params=dict(zip(names, place, strict=True))).json()

        def worker(dp_rank: int, pp_rank: int, tp_rank: int) -> Peer:
            entry = route(dp_rank, 0, pp_rank, tp_rank)
            return self._peers.watch(address.join(entry["rank_ip"], entry["rank_port"]))

        whole = route(-1, -1, -1, -1)
        if (theirs := whole.get("transfer_backend")) != _BACK_END:
            raise kvlink.IncompatibleError(
                f"the prefill server at {where} has the transfer back end {theirs!r:.80}"
            )
        ranks = list(itertools.product(range(whole["pp_size"]), range(whole["attn_tp_size"])))
        workers = tuple(tuple(worker(dp, *at) for at in ranks) for dp in range(whole["dp_size"]))
        follows, port = whole["follow_bootstrap_room"], whole["prefill_http_port"]
        return Prefill(len(workers), follows, workers, port)


def recompute(where: str, prefill: Prefill, request: dict[str, Any]) -> None:
    """Send prefill a retracted request again, as the router did the first time."""
    server = address.join(address.split(where)[0], prefill.http_port)
    wait_s = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
    _call("POST", server, "generate", wait_s, json=request)


def _call(method: str, where: str, path: str, wait_s: float = _HTTP_S, **sent: Any) -> Any:
    try:
        answer = requests.request(method, f"http://{where}/{path}", timeout=wait_s, **sent)
    except requests.RequestException as error:
        raise kvlink.LinkError(f"no answer from {where}/{path}: {type(error).__name__}") from None
    if not answer.ok:
        raise kvlink.BusyError(
            f"{where}/{path} answered {answer.status_code}: {answer.text!r:.200}"
        )
    return answer
