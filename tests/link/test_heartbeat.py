"""The heartbeat's clock, which jumps here."""

import socket
from types import SimpleNamespace

import pytest

from kvlink.link.heartbeat import Heartbeat, Word
from kvlink.runtime.channel import Channel
from tests.support.offline import Offline

TIMEOUT_S, INTERVAL_S = 4, 1


@pytest.mark.parametrize("heard_on_waking", [False, True])
def test_our_own_stall_is_not_the_peers_silence_and_buys_it_no_more_time(heard_on_waking):
    clock, lost = Offline(), []
    link = SimpleNamespace(lose=lambda _: lost.append(clock.time))
    near, far = socket.socketpair()
    with near, far:
        ours, theirs = (Heartbeat(clock, Channel(s, "peer"), link, TIMEOUT_S) for s in (near, far))
        ours.beat(clock.time, INTERVAL_S)
        clock.jump(3600)
        if heard_on_waking:
            theirs.say(Word.beat, 1000 * INTERVAL_S)
            ours.hear()
        for _ in range(TIMEOUT_S + 2):
            ours.beat(clock.time, INTERVAL_S)
            clock.jump(INTERVAL_S)
    assert lost and lost[0] >= 3600 + TIMEOUT_S - INTERVAL_S
