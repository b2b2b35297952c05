"""`kvlink bench`: time pulls of scattered blocks from a daemon's scratch cache."""

import contextlib
import secrets
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np
import typer
from msgspec.structs import replace
from rich.console import Console, Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kvlink.cache import layout as layouts
from kvlink.cache.memory import pack
from kvlink.cli import show
from kvlink.cli.children import daemon, workspace
from kvlink.cli.options import Config, Json, Transport
from kvlink.client.client import Client, connect
from kvlink.client.embedded import Embedded
from kvlink.daemon.config import load
from kvlink.errors import InvalidRequestError
from kvlink.link import scratch
from kvlink.transport import require_known
from kvlink.types import Region
from kvlink.wire import control as calls

T = TypeVar("T")

_MODELS = {  # layers, KV heads, head size
    "llama-3-8b": (32, 8, 128),
    "llama-3-70b-tp8": (80, 1, 128),
    "qwen2.5-7b": (28, 4, 128),
}
_ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1}
_AXES = "kv block token head dim"


def _count(help: str) -> Any:
    return typer.Option(metavar="N", min=1, help=help)


def bench(
    address: Annotated[
        str | None,
        typer.Argument(metavar="ADDRESS", help="The peer. Default: a new daemon on this host."),
    ] = None,
    model: Annotated[
        str, typer.Option(metavar="NAME", help=f"A shape: {', '.join(_MODELS)}.")
    ] = "llama-3-8b",
    layers: Annotated[int | None, _count("Layers, in place of the model's.")] = None,
    heads: Annotated[int | None, _count("KV heads, in place of the model's.")] = None,
    head_size: Annotated[int | None, _count("A head's size, in place of the model's.")] = None,
    dtype: Annotated[
        str, typer.Option(metavar="NAME", help=f"{', '.join(_ITEMSIZES)}.")
    ] = "bfloat16",
    block_size: Annotated[int, _count("Tokens in a block.")] = 16,
    tokens: Annotated[int, _count("Tokens in a request, rounded up to whole blocks.")] = 2048,
    transport: Transport = "auto",
    device: Annotated[
        str,
        typer.Option(metavar="NAME", help="cpu, cuda or npu. With an ADDRESS, only for this end."),
    ] = "cpu",
    repeats: Annotated[int, _count("Timed requests, after the first.")] = 10,
    config: Config = None,
    json: Json = False,
) -> None:
    """Measure a link with a model's scattered KV blocks, and check them."""
    require_known(transport)
    preset = _chosen("--model", model, _MODELS)
    layers, heads, head_size = layers or preset[0], heads or preset[1], head_size or preset[2]
    blocks = -(-tokens // block_size)
    shape = (2, 2 * blocks, block_size, heads, head_size)  # a request takes half of the pool
    form = layouts.Form.dense(dtype, _chosen("--dtype", dtype, _ITEMSIZES), shape)
    layout = layouts.describe([form], layers, _AXES, None, None)
    settings = replace(load(config), listen="127.0.0.1:0", advertise=None, peers=())
    settings = replace(settings, control=None, control_group=None, max_bench_bytes=0)
    settings = replace(settings, metrics=None, events=None, devices=None)
    settings = replace(settings, store_bytes=0, store_path=None, store_disk_bytes=0)
    if blocks > settings.max_region_blocks:
        raise InvalidRequestError(
            f"a request of {blocks} blocks is over max_region_blocks ({settings.max_region_blocks})"
        )
    with contextlib.ExitStack() as stack:
        control = None
        if address is None:
            secret = secrets.token_hex(32)
            settings = replace(settings, secret=secret, tls_cert=None, tls_key=None, tls_ca=None)
            address, control = stack.enter_context(_own_daemon(secret, pack(layout)[1]))
        progress = stack.enter_context(_progress())
        task = progress.add_task("preparing", total=repeats + 1)
        embedded = Embedded(settings)
        node = stack.enter_context(Client(embedded))
        peer = node.link(address, transport=transport)
        lent = device == "cpu" or control is None  # a peer lends only host memory
        if lent:
            borrow = calls.Borrow(calls.PeerRef(peer.address, False), layout, scratch.FILL_S)
            source: int = embedded.call(borrow, scratch.FILL_S)

        from kvlink.cli.bench.tensors import Tensors  # only now, so that a refusal is quick

        if control and not lent:
            served = Tensors(stack.enter_context(connect(control)), layout, _AXES, device)
            served.fill()
            source = served.cache.id
        landed = Tensors(node, layout, _AXES, device)
        rng, seconds, paths = np.random.default_rng(0), [], set[str]()
        for request in range(repeats + 1):
            theirs, ours = (rng.permutation(layout.blocks)[:blocks] for _ in range(2))
            if request == repeats:  # the one that is checked
                landed.clear()
            regions = Region(source, theirs), landed.cache.region(ours)
            started = time.perf_counter()
            result = node.pull(peer, *regions, timeout_s=scratch.LIFE_S).result()
            seconds.append(time.perf_counter() - started)
            paths.update(result.paths)
            progress.update(task, advance=1, description="pulling", refresh=True)
        progress.update(task, description="checking", refresh=True)
        landed.check(theirs, ours)
        why = node.check(peer).why
    median = statistics.median(seconds[1:])
    report = {
        "address": peer.address,
        "name": peer.name,
        "role": peer.role,
        "layers": layers,
        "heads": heads,
        "head_size": head_size,
        "dtype": dtype,
        "block_size": block_size,
        "tokens": blocks * block_size,
        "bytes": result.nbytes,
        "pieces": 2 * layers * blocks,
        "repeats": repeats,
        "gb_per_s": result.nbytes / median / 1e9,
        "seconds": median,
        "first_seconds": seconds[0],
        "slowest_seconds": max(seconds[1:]),
        "transport": result.transport,
        "paths": sorted(paths),
        "source_device": "cpu" if lent else device,
        "device": device,
        "why": why,
    }
    show.result(report, _shown(report), json=json)


def _chosen(flag: str, name: str, choices: dict[str, T]) -> T:
    if name not in choices:
        raise typer.BadParameter(f"choose from {', '.join(choices)}", param_hint=flag)
    return choices[name]


@contextlib.contextmanager
def _own_daemon(secret: str, nbytes: int) -> Iterator[tuple[str, str]]:
    with workspace() as folder:
        config = folder / "kvlink.toml"
        config.write_text(f'secret = "{secret}"\nname = "bench"\nmax_bench_bytes = {nbytes}\n')
        with daemon("bench", folder, "--config", str(config)) as where:
            yield where


def _progress() -> Progress:
    return Progress(
        TextColumn("{task.description:9}"),
        BarColumn(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # it is drawn between requests, never during one
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _shown(report: show.Data) -> Group:
    median, first, slowest = (
        show.duration(report[f"{which}seconds"]) for which in ("", "first_", "slowest_")
    )
    shape = "{layers} layers, {heads} x {head_size} {dtype} KV heads, {block_size}-token blocks"
    rows = {
        "peer": show.who(report),
        "shape": shape.format_map(report),
        "request": "{tokens:,} tokens: {bytes:,} bytes in {pieces:,} pieces".format_map(report),
        "transport": f"{report['transport']} ({', '.join(report['paths'])})",
        "speed": f"{report['gb_per_s']:.2f} GB/s",
        "time": f"{median}, the median of {report['repeats']} (slowest {slowest}, first {first})",
        "check": "every byte of the last request is right",
    }
    if report["device"] != "cpu":
        rows["devices"] = "; ".join(
            filter(None, ["{source_device} to {device}".format_map(report), report["why"]])
        )
    return show.fields(rows)
