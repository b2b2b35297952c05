"""What only a fabric can get wrong. Needs --fabric."""

import contextlib
import time

import pytest
import torch

import kvlink
from kvlink.cache.memory.device import TensorMemory
from kvlink.transport import fabrics
from kvlink.wire.peer import Data, Sample, Write
from tests.support import kv
from tests.support.kv import KV, LARGE, PAGED
from tests.support.nodes import WAIT_S, Pair, assert_settles
from tests.support.phases import withheld

EVERY = (range(64),)


def opened(name):
    return fabrics._shared[name, "127.0.0.1"][0]


def registered(name):
    return {pin.region.address for port in opened(name)._ports for pin in port._pins}


@contextlib.contextmanager
def stalled(pair, verb, relay, *arguments, **options):
    """A transfer whose reads have gone to a source that is stopped."""
    with contextlib.ExitStack() as stack:
        with withheld(relay, Data if verb == "pull" else Write) as reached:
            transfer = pair.start(verb, *arguments, via=relay, **options)
            reached()
            stack.enter_context(pair.served[0].stopped())
        time.sleep(0.2)
        assert not transfer.done()
        yield transfer


@pytest.mark.parametrize("mode", ["standalone"])
@pytest.mark.parametrize("ending", [kvlink.CancelledError, kvlink.DeadlineError])
def test_a_read_from_a_stopped_source_ends_and_writes_no_more(make_pair, fleet, ending):
    pair = make_pair("local")
    src, dst, relay = pair.source(LARGE), pair.poisoned(LARGE), fleet.relay(pair.p.address)
    pair.move("pull", src, EVERY, dst, EVERY, via=relay)
    timeout_s = 1.5 if ending is kvlink.DeadlineError else 60
    with stalled(pair, "pull", relay, src, EVERY, dst, EVERY, timeout_s=timeout_s) as pull:
        if ending is kvlink.CancelledError:
            pull.cancel()
        with pytest.raises(ending):
            pull.result(5)
        dst.poison()
    assert pair.move("pull", src, ([9],), dst, ([3],), via=relay).paths == (pair.path,)
    time.sleep(0.3)
    dst.receives(src, [9], [3])
    dst.verify()


def test_stopping_one_read_spares_a_read_from_another_peer(fleet, name):
    d, pairs = fleet.node(small_bytes=0), []
    with contextlib.ExitStack() as stack:
        for served in (fleet.serve(), fleet.serve()):
            pair = Pair(fleet.connect(served), d, name, name, "cpu", [served])
            src, dst, relay = pair.source(), pair.poisoned(), fleet.relay(served.address)
            pair.move("pull", src, ([1],), dst, ([1],), via=relay)
            pairs.append((pair, "pull", relay, src, ([1, 2],), dst, ([1, 5],)))
        doomed, spared = (stack.enter_context(stalled(*arguments)) for arguments in pairs)
        doomed.cancel()
        with pytest.raises(kvlink.CancelledError):
            doomed.result(5)
    assert spared.result(WAIT_S).nbytes == dst.receives(src, [1, 2], [1, 5])
    dst.verify()


def test_a_source_killed_under_a_read_fails_it_and_others_still_work(fleet, name):
    served, d = fleet.serve(), fleet.node(small_bytes=0)
    pair = Pair(fleet.connect(served), d, name, name, "cpu", [served])
    src, dst, relay = pair.source(), pair.poisoned(), fleet.relay(served.address)
    pair.move("pull", src, ([1],), dst, ([1],), via=relay)
    with stalled(pair, "pull", relay, src, ([2],), dst, ([2],)) as pull:
        served.kill()
        with pytest.raises(kvlink.LinkError):
            pull.result(WAIT_S)
    pair.p = fleet.node()
    src = pair.source()
    assert pair.move("pull", src, ([4],), dst.poison(), ([2],)).paths == (name,)
    dst.receives(src, [4], [2])
    dst.verify()


def test_a_read_that_comes_after_its_memory_was_freed_is_refused(name):
    fabric, tensor = opened(name), torch.zeros(64 << 20, dtype=torch.uint8)
    address, memory = tensor.data_ptr(), TensorMemory([[tensor]])
    port, ticket = fabric.offer(memory)
    fabric.try_out(Sample(ticket, address, bytes(16)), lambda: None)
    port.end_offer(memory, abandoned=True)
    fabric.unpin(memory)
    del memory, tensor
    with pytest.raises(kvlink.LinkError):
        fabric.try_out(Sample(ticket, address, bytes(16)), lambda: None)


@pytest.mark.parametrize("mode", ["embedded"])
def test_memory_is_registered_with_its_first_cache_until_its_last_one_goes(make_pair, name, verb):
    pair, before = make_pair("local"), registered(name)
    pair.to_p()
    src, dst = pair.source(), pair.poisoned()
    twin = KV(PAGED, src.tensors, pair.p.register(src.tensors, axes=PAGED.order)).fill(1)
    ours, theirs = ({tensor.data_ptr() for tensor in side.tensors} for side in (dst, src))
    assert registered(name) >= ours | theirs
    for source in (src, twin):
        pair.move(verb, source, ([1],), dst, ([2],))
    src.cache.free().result(WAIT_S)
    assert registered(name) >= ours | theirs
    pair.move(verb, twin, ([3],), dst, ([2],))
    dst.receives(twin, [3], [2])
    dst.verify()
    twin.cache.free().result(WAIT_S)
    assert not registered(name) & theirs
    assert_settles(pair.d)
    pair.d.close()
    assert registered(name) - before <= {opened(name).sample().address}


def test_local_comes_before_a_fabric_and_a_link_can_change_between_them(fleet, name):
    p, d = (fleet.node(small_bytes=0, fabrics=name) for _ in range(2))
    src, dst = kv.source(p), kv.poisoned(d)
    for block, (asked, path) in enumerate([("auto", "readv"), (name, name), ("tcp", "socket")]):
        pull = d.pull(d.link(p.address, transport=asked), src.remote([7]), dst.region([block]))
        assert pull.result(WAIT_S).paths == (path,)
        dst.receives(src, [7], [block])
    dst.verify()


@pytest.mark.parametrize(
    "settings", [{"fabrics": "none"}, {"listen": "0.0.0.0:0", "insecure": True}], ids=str
)
def test_a_peer_cannot_make_a_daemon_load_the_library(fleet, name, settings):
    served = fleet.serve(**settings)
    with pytest.raises(kvlink.IncompatibleError, match=f"name {name} in its setting fabrics"):
        fleet.node().link(served.address, transport=name)
    with open(f"/proc/{served.pid}/maps") as maps:
        assert name not in maps.read()


def test_a_daemon_beyond_loopback_opens_the_fabric_that_it_names(fleet, name):
    p = fleet.node(listen="0.0.0.0:0", insecure=True, fabrics=name)
    assert fleet.node().link(p.address, transport=name).transport == name
