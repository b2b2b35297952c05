"""Mutual TLS on links."""

import datetime
import shutil
import socket
import ssl
import threading
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

import kvlink
from kvlink import address
from kvlink.daemon import config
from kvlink.runtime.channel import Channel
from kvlink.wire import peer as protocol
from tests.support import kv
from tests.support.certificates import Authority
from tests.support.nodes import WAIT_S, links, until


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_kv_arrives_whole(make_pair, tls, verb, way):
    pair = make_pair(way, secret="s", checksum=True, **tls)
    src, dst = pair.source(), pair.poisoned()
    pair.move(verb, src, ([3, 1, 7],), dst, ([0, 5, 2],))
    dst.receives(src, [3, 1, 7], [0, 5, 2])
    dst.verify()


@pytest.mark.parametrize("encrypted", [False, True])
def test_only_tls_hides_what_a_link_carries(fleet, tap, tls, encrypted):
    p, d = (fleet.node(secret="s", name="a-name", **tls if encrypted else {}) for _ in range(2))
    src, dst, relay = kv.source(p), kv.poisoned(d), tap(p.address)
    p.publish("a-telling-key", src.region([3]))
    d.pull(d.link(relay.address, transport="tcp"), "a-telling-key", dst.region([0])).result(WAIT_S)
    heard = relay.heard[True] + relay.heard[False]
    for plain in (b"a-name", b"a-telling-key", src.planes(0)[0][3].numpy().tobytes()[:64]):
        assert (plain in heard) != encrypted


def test_each_wrong_certificate_is_refused_with_its_cause(fleet, authority, tls, tmp_path):
    foreign = Authority(tmp_path).settings(trusts=authority)
    then = datetime.datetime(2001, 1, 1)
    expired = authority.settings(not_before=then, not_after=then + datetime.timedelta(1))
    for served, asked, cause in [
        (tls, {}, "the end that dialled has no tls_cert"),
        ({}, tls, "only the end that dialled has it"),
        (foreign, tls, "is refused: unable to get local issuer"),
        (tls, foreign, "refused our TLS certificate: .*unknown ca"),
        (expired, tls, "is refused: certificate has expired"),
        (tls, expired, "refused our TLS certificate: .*expired"),
        (authority.settings("elsewhere.test"), tls, "not valid for '127.0.0.1'"),
        (tls | {"secret": "one"}, tls | {"secret": "two"}, "the secret is wrong"),
    ]:
        with fleet.node(**served) as p, fleet.node(**asked) as d:
            with pytest.raises(kvlink.AuthError, match=cause):
                d.link(p.address)
            assert not links(p, "in")


def test_an_asker_with_no_certificate_is_refused(fleet, tls):
    p, context = fleet.node(**tls), ssl.create_default_context(cafile=tls["tls_ca"])
    channel = Channel(socket.create_connection(address.split(p.address), WAIT_S), "the daemon")
    fleet.callback(channel.close)
    channel.send(protocol.encode(protocol.StartTls()))
    channel.receive(256)
    channel.secure(context, "127.0.0.1")
    with pytest.raises(kvlink.AuthError, match="certificate required"):
        channel.receive(256)
    until(lambda: p.status()["errors"] == {"AuthError": 1})


def test_bad_files_are_named_and_leave_no_thread(authority, tls, tmp_path):
    (junk := tmp_path / "junk").write_text("junk")
    key = serialization.load_pem_private_key(Path(tls["tls_key"]).read_bytes(), None)
    how = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*how, serialization.BestAvailableEncryption(b"word"))
    (tmp_path / "locked").write_bytes(locked)
    before = set(threading.enumerate())
    for change, cause in [
        ({"tls_ca": None}, "set tls_ca too"),
        (dict.fromkeys(tls, ""), "set tls_cert and tls_key and tls_ca"),
        ({"tls_key": tmp_path / "absent"}, "cannot read tls_key .*No such file"),
        ({"tls_ca": junk}, "tls_ca .* holds no PEM certificate"),
        ({"tls_cert": junk}, "cannot use tls_cert .*junk"),
        ({"tls_key": authority.settings()["tls_key"]}, "key values mismatch"),
        ({"tls_key": tmp_path / "locked"}, "is encrypted"),
    ]:
        with pytest.raises(kvlink.InvalidRequestError, match=cause):
            kvlink.start(**tls | change)
    until(lambda: set(threading.enumerate()) <= before, "the threads to end")


def test_a_config_files_paths_start_at_its_folder(tls, tmp_path):
    (tmp_path / "c.toml").write_text("".join(f'{name} = "{name}"\n' for name in tls))
    copies = {name: shutil.copy(path, tmp_path) for name, path in tls.items()}
    settings = config.load(tmp_path / "c.toml")
    assert {name: getattr(settings, name) for name in tls} == copies


def test_the_heartbeat_carries_news_of_keys_and_goodbyes(fleet, tls):
    p, d = fleet.node(**tls), fleet.node(**tls)
    src, dst = kv.source(p), kv.poisoned(d)
    pushes = [p.push(d.address, src.region([at]), f"k{at}") for at in range(8)]
    until(lambda: links(d, "in") and links(p)[0]["state"] == "up" and not links(p)[0]["queued"])
    expects = [d.expect(f"k{at}", dst.region([at])) for at in range(8)]
    for handle in pushes + expects:
        handle.result(WAIT_S)
    dst.receives(src, range(8), range(8))
    dst.verify()
    d.unlink(p.address)
    until(lambda: not links(p), "the goodbye")


@pytest.mark.parametrize("mode", ["embedded"])
@pytest.mark.parametrize("fault", ["cancel", "damage"])
def test_a_fault_ends_its_transfer_and_the_link_goes_on(make_pair, fleet, tls, verb, fault):
    pair = make_pair(**tls)
    src, dst, relay = pair.source(), pair.poisoned(), fleet.relay(pair.server(verb).address)
    move = verb, src, (range(12),), dst, (range(12),)
    if fault == "cancel":
        relay.pause(after=50_000)
    else:
        relay.corrupt(lambda c, _: c[:9000] + bytes([c[9000] ^ 1]) + c[9001:] if c[9000:] else c)
    transfer = pair.start(*move, via=relay)
    if fault == "cancel":
        relay.wait_stalled()
        transfer.cancel()
        relay.resume()
    with pytest.raises(kvlink.CancelledError if fault == "cancel" else kvlink.LinkError):
        transfer.result(WAIT_S)
    pair.move(*move, via=relay)
    dst.receives(src, range(12), range(12))
    dst.verify()
