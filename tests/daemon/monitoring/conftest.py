import json
import time

import pytest
import zmq

from tests.support.nodes import WAIT_S


class Subscriber:
    """A plain SUB socket, as any program would open. It is live once it has been made."""

    def __init__(self, context, endpoint, **options):
        self.socket, self.seen = context.socket(zmq.SUB), []
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.subscribe(b"")
        self.socket.connect(endpoint)
        self.next("subscriber.joined")

    def take(self, wait_s):
        if not self.socket.poll(max(0, int(wait_s * 1000))):
            return None
        topic, body = self.socket.recv_multipart()
        self.seen.append(event := json.loads(body))
        assert topic.decode() == event["kind"]
        return event

    def next(self, kind, **fields):
        deadline = time.monotonic() + WAIT_S
        while event := self.take(deadline - time.monotonic()):
            if event["kind"] == kind and fields.items() <= event.items():
                return event
        raise AssertionError(f"no {kind} with {fields} in {self.seen[-20:]}")


@pytest.fixture
def subscribe():
    context, made = zmq.Context(), []

    def subscribe(node, **options):
        made.append(Subscriber(context, node.status()["events"], **options))
        return made[-1]

    yield subscribe
    context.destroy(linger=0)
