"""What a decoder tells prefill about a request, and the names that the two sides agree on."""

import array
import functools
from typing import Any

import msgspec
import xxhash
from sglang.srt.disaggregation.utils import pre_alloc_fill_len

from kvlink.cache.plan import never_shares
from kvlink.types import Shard
from kvlink.wire.peer import Layout


class Worker(msgspec.Struct, frozen=True):
    address: str
    shard: Shard


class Invitation(msgspec.Struct, frozen=True):
    """A later release may append fields that have defaults."""

    key: str  # that all of the workers expect
    prompt: str
    prefix: int  # tokens that the decoder has. Its regions begin after them
    workers: tuple[Worker, ...]


def door(room: int) -> str:
    """Prefill expects the room's invitation under this key."""
    return f"room/{room}"


def lease(room: int) -> str:
    """Prefill holds this key while it works for the room. A decoder releases it to call it off."""
    return f"room/{room}/lease"


def key(req: Any, prefix: int) -> str:
    """All ranks arrive at the same one, and no push for other tokens fits it."""
    return f"{req.rid[:200]}/{req.bootstrap_room}/{prompt(req)}/{prefix}"


def prompt(req: Any) -> str:
    """Names the tokens whose KV moves. After a retraction, those include some output."""
    count = pre_alloc_fill_len(req)
    if req.multimodal_inputs is not None:  # each server pads the prompt with hashes of its own
        return str(count)
    tokens = array.array("q", req.origin_input_ids)
    tokens.extend(req.output_ids[:-1])
    return f"{count}-{xxhash.xxh3_64_hexdigest(tokens)}"


def traceparent(req: Any) -> str | None:
    if not (trace := req.time_stats.trace_ctx).tracing_enable:
        return None
    from opentelemetry import propagate  # which only a server that traces has

    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.root_span_context)
    return carrier.get("traceparent")


def row_shard(shard: Shard) -> Shard:
    """The small buffers are the same on all ranks."""
    return Shard(1, 1, shard.tp_rank, shard.tp_size)


@functools.lru_cache(maxsize=1024)
def takers(ours: Shard, workers: tuple[Worker, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Who gets KV from this prefill rank, and who gets the small buffers.

    A push to all workers would do, but each one that takes nothing costs a round trip.
    """

    def takes(source: Shard, to: Shard) -> bool:
        ends = (Layout((), tuple(s.layer_ids or (0,)), 1, None, s) for s in (source, to))
        return not never_shares(*ends, remapped=False)

    samples = ours.pp_rank == ours.pp_size - 1
    return (
        tuple(w.address for w in workers if takes(ours, w.shard)),
        tuple(w.address for w in workers if samples and takes(row_shard(ours), row_shard(w.shard))),
    )
