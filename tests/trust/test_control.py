"""The control socket is private, and over tcp it is encrypted."""

import grp
import os
import stat

import msgspec
import pytest
import zmq

import kvlink
from kvlink.runtime import zeromq
from kvlink.wire import control as calls
from tests.support.nodes import WAIT_S

SECRET = "correct-horse-battery"


@pytest.mark.parametrize(("shared", "modes"), [(False, (0o700, 0o600)), (True, (0o750, 0o660))])
def test_an_ipc_socket_is_private_whatever_the_umask(fleet, shared, modes):
    folder, group = f"{fleet.folder()}/new", grp.getgrgid(os.getegid()).gr_name
    fleet.callback(os.umask, os.umask(0))
    fleet.node(control=f"ipc://{folder}/control", control_group=group if shared else None)
    paths = folder, f"{folder}/control", f"{folder}/control{calls.LOCAL_SUFFIX}"
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in paths] == [*modes, modes[1]]


def test_a_tcp_socket_needs_a_secret():
    with pytest.raises(kvlink.InvalidRequestError, match="needs a secret"):
        kvlink.start(control="tcp://127.0.0.1:0")


@pytest.fixture
def control(fleet):
    node = fleet.node(control="tcp://127.0.0.1:0", secret=SECRET, name="a-telling-name")
    return node.status()["control"]


@pytest.mark.parametrize("secret", [None, "another"])
def test_a_tcp_socket_refuses_a_client_without_the_secret(control, secret):
    with pytest.raises(kvlink.AuthError, match="secret"):
        kvlink.connect(control, secret=secret, timeout_s=WAIT_S)


def test_knowing_the_daemons_public_key_is_not_enough(control):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, WAIT_S * 1000
        dealer.curve_serverkey = zmq.curve_public(zeromq.server_key(SECRET))
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.connect(control)
        attach = msgspec.Raw(calls.encode(calls.Attach(calls.VERSION, bytes(32))))
        dealer.send(calls.encode(calls.Envelope(b"", 1, attach)))
        assert calls.decode_answer(dealer.recv()).error.kind == "AuthError"


def test_a_tcp_socket_carries_no_plain_text(control, tap):
    relay = tap(control)
    with kvlink.connect(f"tcp://{relay.address}", secret=SECRET, timeout_s=WAIT_S) as client:
        assert client.status()["name"] == "a-telling-name"
    heard = relay.heard[True] + relay.heard[False]
    assert b"CURVE" in heard
    for plain in (b"a-telling-name", SECRET.encode(), calls.derive(SECRET, "proof")):
        assert plain not in heard
