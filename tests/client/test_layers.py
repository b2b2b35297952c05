"""Layers that move as they are marked ready, by a pull of a key and by a push to an expect."""

import logging
import time
from dataclasses import dataclass

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, Pair, keys, until

BLOCKS, INTO = [7, 2, 3], [1, 9, 4]
LAYERS = range(kv.PAGED.layers)


@dataclass
class Event:
    passed: bool = False
    asked: int = 0

    def query(self):
        self.asked += 1
        return self.passed

    def wait_polled(self):
        asked = self.asked
        until(lambda: self.asked > asked + 2, "the event to be polled")


def begin(pair, verb, region, into, *, key="k", timeout_s=WAIT_S, **options):
    """The sender's handle and the receiver's."""
    if verb == "pull":
        sender = pair.p.publish(key, region, layered=True, **options)
        return sender, pair.d.pull(pair.to_p(), key, into, timeout_s=timeout_s)
    receiver = pair.d.expect(key, into, timeout_s=10 * WAIT_S)
    sender = pair.p.push(pair.to_d(), region, key, layered=True, timeout_s=timeout_s, **options)
    return sender, receiver


class Flow:
    """A layered transfer, whose source holds wrong values until a layer is computed."""

    def __init__(self, pair, verb, **options):
        self.src, self.dst = pair.source(), pair.poisoned()
        for layer in LAYERS:
            for plane in self.src.planes(layer):
                plane.zero_()
        regions = self.src.region(BLOCKS), self.dst.region(INTO)
        self.sender, self.receiver = begin(pair, verb, *regions, **options)

    def compute(self, layer):
        for plane, values in zip(self.src.planes(layer), self.src.reference[layer], strict=True):
            plane.copy_(values)

    def lands(self, layer):
        """It arrives, and nothing has but the layers before it."""
        self.receiver.layer(layer).result(WAIT_S)
        self.dst.receives(self.src, BLOCKS, INTO, layers=[layer])
        self.dst.verify()

    def send(self, *layers):
        for layer in layers:
            self.compute(layer)
            self.sender.layer_ready(layer)
            self.lands(layer)

    def succeeds(self):
        self.sender.result(WAIT_S)
        return self.receiver.result(WAIT_S)


def test_each_layer_moves_when_it_is_ready_in_any_order(any_pair, verb):
    flow = Flow(any_pair, verb, meta=b"about")
    last = flow.receiver.layer(1)
    flow.send(2, 0, 3)
    assert not any(handle.done() for handle in (last, flow.sender, flow.receiver))
    flow.send(1)
    moved = flow.succeeds()
    assert last.result(WAIT_S) is None
    assert moved.nbytes == flow.dst.receives(flow.src, BLOCKS, INTO)
    assert (moved.meta, moved.paths) == (b"about", (any_pair.path,))
    assert flow.receiver.layer(0).done()


def test_a_layer_marked_again_moves_once(pair, verb):
    flow = Flow(pair, verb)
    flow.send(0, 0, 1, 0, 2, 3)
    assert flow.succeeds().nbytes == flow.dst.receives(flow.src, BLOCKS, INTO)
    flow.sender.layer_ready(3)


def test_layers_marked_before_the_receiver_comes_move_when_it_does(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    if verb == "pull":
        sender = pair.p.publish("k", src.region(BLOCKS), layered=True)
    else:
        sender = pair.p.push(pair.to_d(), src.region(BLOCKS), "k", layered=True)
    for layer in (3, 0, 1):
        sender.layer_ready(layer)
    into = dst.region(INTO)
    receiver = pair.d.pull(pair.to_p(), "k", into) if verb == "pull" else pair.d.expect("k", into)
    for layers in ([0, 1, 3], [2]):
        for layer in layers:
            sender.layer_ready(layer)
            receiver.layer(layer).result(WAIT_S)
        dst.receives(src, BLOCKS, INTO, layers=layers)
        dst.verify()


def test_a_layer_waits_for_its_event_and_no_other_layer_does(any_pair, verb):
    flow, slow, quick = Flow(any_pair, verb), Event(), Event(passed=True)
    flow.sender.layer_ready(0, slow)
    flow.compute(1)
    flow.sender.layer_ready(1, quick)
    flow.lands(1)
    slow.wait_polled()
    flow.send(2, 3)
    flow.compute(0)
    slow.passed = True
    flow.lands(0)
    flow.succeeds()


def test_the_event_of_the_whole_call_holds_back_every_layer(pair, verb):
    whole = Event()
    flow = Flow(pair, verb, ready=whole)
    flow.sender.layer_ready(0)
    whole.wait_polled()
    pair.d.check(pair.to_p())
    flow.dst.verify()
    flow.compute(0)
    whole.passed = True
    flow.lands(0)
    flow.send(1, 2, 3)
    flow.succeeds()


def test_an_event_that_fails_cancels_its_transfer(pair, verb, caplog):
    class Broken:
        def query(self):
            raise RuntimeError("the device is lost")

    flow = Flow(pair, verb)
    flow.send(0)
    with caplog.at_level(logging.CRITICAL, "kvlink"):
        flow.sender.layer_ready(1, Broken())
        with pytest.raises(kvlink.NotFoundError if verb == "pull" else kvlink.CancelledError):
            flow.receiver.result(WAIT_S)
    flow.dst.verify()


def test_a_layer_that_never_comes_is_a_deadline_error(pair, verb):
    flow = Flow(pair, verb, timeout_s=1.5)
    never = flow.receiver.layer(2)
    flow.sender.layer_ready(2, Event())
    flow.send(0, 1, 3)
    for handle in (never, flow.receiver, flow.receiver.layer(2)):
        with pytest.raises(kvlink.DeadlineError, match=r"layers \[2\] never became ready"):
            handle.result(WAIT_S)
    flow.dst.verify()
    flow.sender.cancel()


def test_a_key_that_expires_short_of_a_layer_is_a_deadline_error(pair):
    flow = Flow(pair, "pull", ttl_s=1)
    with pytest.raises(kvlink.DeadlineError, match="expired with layers that never became ready"):
        flow.receiver.result(WAIT_S)
    assert flow.sender.result(WAIT_S) == "expired"
    flow.dst.verify()


def test_transfers_that_wait_for_a_layer_block_no_other(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    stuck = [  # more than a link has connections
        begin(pair, verb, src.region([n]), dst.region([n]), key=f"stuck {n}", timeout_s=200)
        for n in range(12)
    ]
    for sender, _ in stuck:
        sender.layer_ready(0)
    for _, receiver in stuck:
        receiver.layer(0).result(WAIT_S)
    flow = Flow(pair, verb)
    flow.send(*LAYERS)
    flow.succeeds()
    for sender, receiver in stuck:
        assert not receiver.done()
        sender.cancel()


def test_a_gap_between_layers_may_outlast_the_peer_timeout(fleet, verb):
    p, d = (fleet.node(peer_timeout_s=1.5) for _ in range(2))
    flow = Flow(Pair(p, d, "tcp", "socket", "cpu", []), verb)
    flow.send(0)
    time.sleep(2)
    flow.send(1, 2, 3)
    flow.succeeds()


def test_a_sender_that_cancels_ends_the_receivers_wait(pair, verb):
    flow = Flow(pair, verb)
    flow.send(0)
    waiting = flow.receiver.layer(1)
    flow.sender.cancel()
    for handle in (waiting, flow.receiver):
        with pytest.raises(kvlink.NotFoundError if verb == "pull" else kvlink.CancelledError):
            handle.result(WAIT_S)
    flow.sender.layer_ready(1)
    flow.dst.verify()


def test_nothing_lands_after_the_receiver_has_cancelled(pair, verb):
    flow = Flow(pair, verb)
    flow.send(0)
    waiting = flow.receiver.layer(1)
    waiting.cancel()
    for handle in (waiting, flow.receiver):
        with pytest.raises(kvlink.CancelledError):
            handle.result(WAIT_S)
    for layer in LAYERS:
        flow.sender.layer_ready(layer)
    if verb == "pull":  # the key is still good for another
        pair.d.pull(pair.to_p(), "k", pair.poisoned().region(INTO)).result(WAIT_S)
    else:
        with pytest.raises(kvlink.NotFoundError):
            flow.sender.result(WAIT_S)
    flow.dst.verify()


def test_a_sender_that_exits_short_of_a_layer_fails_its_receiver(pair, verb):
    flow = Flow(pair, verb, timeout_s=200)
    flow.send(0)
    waiting = flow.receiver.layer(1)
    pair.p.close()
    for handle in (waiting, flow.receiver):
        with pytest.raises((kvlink.NotFoundError, kvlink.LinkError, kvlink.ClosedError)):
            handle.result(WAIT_S)
    flow.dst.verify()


def test_a_receiver_that_exits_ends_its_waits_and_leaves_the_key(pair):
    flow = Flow(pair, "pull")
    flow.send(0)
    waiting = flow.receiver.layer(1)
    pair.d.close()
    with pytest.raises(kvlink.ClosedError):
        waiting.result(WAIT_S)
    assert keys(pair.p) == ["k"]
    flow.sender.cancel()


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_key_with_every_layer_marked_outlives_its_client(pair):
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    lease = pair.p.publish("k", src.region(BLOCKS), layered=True)
    for layer in LAYERS:
        lease.layer_ready(layer)
    pair.p.close()
    assert pair.d.pull(link, "k", dst.region(INTO)).result(WAIT_S).tokens == 24
    dst.receives(src, BLOCKS, INTO)
    dst.verify()


def stage(rank, layer_ids):
    shard = kvlink.Shard(len(LAYERS), kv.PAGED.heads, pp_rank=rank, pp_size=2, layer_ids=layer_ids)
    return kv.PAGED.but(layers=len(layer_ids), shard=shard)


def test_pipeline_stages_send_their_layers_each_in_its_own_time(pair, fleet, verb):
    nodes, dst = [pair.p, fleet.node()], pair.poisoned()
    sources = [kv.source(nodes[0], stage(0, [0])), kv.source(nodes[1], stage(1, [1, 2, 3]))]
    ends = [(node, src.region(BLOCKS)) for node, src in zip(nodes, sources, strict=True)]
    if verb == "pull":
        senders = [node.publish("k", region, layered=True) for node, region in ends]
        receiver = pair.d.pull([node.address for node in nodes], "k", dst.region(INTO))
    else:
        receiver = pair.d.expect("k", dst.region(INTO))
        senders = [node.push(pair.d.address, region, "k", layered=True) for node, region in ends]
    with pytest.raises(kvlink.InvalidRequestError, match="layer 0 is not one"):
        senders[1].layer_ready(0)
    for rank, layer in [(1, 2), (0, 0), (1, 3), (1, 1)]:
        assert not receiver.done()
        senders[rank].layer_ready(layer)
        receiver.layer(layer).result(WAIT_S)
        dst.receives(sources[rank], BLOCKS, INTO, layers=[layer])
        dst.verify()
    for handle in (receiver, *senders):
        handle.result(WAIT_S)


def test_a_pipeline_stage_receives_without_waiting_for_anothers_layers(pair, fleet, verb):
    nodes, src = [pair.d, fleet.node()], pair.source()
    targets = [kv.poisoned(nodes[0], stage(0, [0])), kv.poisoned(nodes[1], stage(1, [1, 2, 3]))]
    ends = [(node, dst.region(INTO)) for node, dst in zip(nodes, targets, strict=True)]
    if verb == "pull":
        sender = pair.p.publish("k", src.region(BLOCKS), layered=True)
        receivers = [node.pull(pair.p.address, "k", into) for node, into in ends]
    else:
        receivers = [node.expect("k", into) for node, into in ends]
        sender = pair.p.push([n.address for n in nodes], src.region(BLOCKS), "k", layered=True)
    for receiver, dst in zip(receivers, targets, strict=True):
        assert not sender.done()
        dst.verify()
        for layer in dst.spec.layer_ids:
            sender.layer_ready(layer)
        receiver.result(WAIT_S)
        dst.receives(src, BLOCKS, INTO)
        dst.verify()
    sender.result(WAIT_S)


def test_a_layer_lands_in_every_region_that_has_it_and_waits_for_no_other(pair, verb):
    held = [[0, 1], [0, 2], [3]]
    ends = [(pair.source(), pair.poisoned(), layers) for layers in held]
    regions = [src.region(BLOCKS, layers=layers) for src, _, layers in ends]
    into = [dst.region(INTO, layers=layers) for _, dst, layers in ends]
    sender, receiver = begin(pair, verb, regions, into)
    for layer in (1, 0, 2, 3):
        assert not receiver.done()
        sender.layer_ready(layer)
        receiver.layer(layer).result(WAIT_S)
        for src, dst, layers in ends:
            if layer in layers:
                dst.receives(src, BLOCKS, INTO, layers=[layer])
            dst.verify()
    receiver.result(WAIT_S)


def test_each_side_of_remapped_layers_uses_its_own_ids(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    region, into = src.region(BLOCKS, layers=[0, 1]), dst.region(INTO, layers=[3, 2])
    if verb == "pull":
        sender = pair.p.publish("k", region, layered=True)
        receiver = pair.d.pull(pair.to_p(), kvlink.Region("k", layers=[0, 1]), into)
    else:
        receiver = pair.d.expect("k", into)
        sender = pair.p.push(pair.to_d(), region, kvlink.Region("k", layers=[3, 2]), layered=True)
    for layer, to_layer in [(1, 2), (0, 3)]:
        sender.layer_ready(layer)
        receiver.layer(to_layer).result(WAIT_S)
        dst.receives(src, BLOCKS, INTO, layers=[layer], to_layers=[to_layer])
        dst.verify()


def test_a_push_by_cache_id_tells_its_sender_of_each_layer(pair):
    src, dst = pair.source(), pair.poisoned()
    push = pair.start("push", src, (BLOCKS,), dst, (INTO,), layered=True)
    for layer in (3, 1, 0, 2):
        push.layer_ready(layer)
        push.layer(layer).result(WAIT_S)
        dst.receives(src, BLOCKS, INTO, layers=[layer])
        dst.verify()
    push.result(WAIT_S)


def test_a_wrong_mark_is_refused_and_changes_nothing(pair, verb):
    flow = Flow(pair, verb)
    for wrong, cause in [
        (lambda: flow.sender.layer_ready(4), "layer 4 is not one"),
        (lambda: flow.sender.layer_ready("0"), "layer"),
        (lambda: flow.sender.layer_ready(0, ready=True), "must be a device event"),
        (lambda: flow.receiver.layer_ready(0), "layered=True"),
        (lambda: flow.receiver.layer(4), "layer 4 is not one"),
    ]:
        with pytest.raises(kvlink.InvalidRequestError, match=cause):
            wrong()
    flow.send(3, 2, 1, 0)
    flow.succeeds()


def test_a_region_with_no_layers_has_none_to_wait_for(pair):
    nothing = pair.d.expect("k", pair.poisoned().region(INTO, layers=[]))
    with pytest.raises(kvlink.InvalidRequestError, match="layer 0 is not one"):
        nothing.layer(0)


def test_a_key_released_while_layers_move_is_not_found_rather_than_a_broken_link(pair, fleet):
    src, dst, relay = pair.source(kv.LARGE), pair.poisoned(kv.LARGE), fleet.relay(pair.p.address)
    link, blocks = pair.to_p(relay), range(kv.LARGE.blocks)
    for _ in range(10):  # the other stripes end in any order
        lease = pair.p.publish("k", src.region(blocks), layered=True)
        pull, before = pair.d.pull(link, "k", dst.region(blocks)), relay.carried
        for layer in (0, 1, 2):
            lease.layer_ready(layer)
        until(lambda before=before: relay.carried > before + (1 << 18), "the layers to move")
        lease.cancel()
        with pytest.raises(kvlink.NotFoundError):
            pull.result(WAIT_S)
        lease.result(WAIT_S)
