import os
import socket

import pytest

from kvlink.daemon import systemd


@pytest.fixture
def listener():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind("")  # a fresh abstract name
        sock.settimeout(10)
        yield sock


def aim_at(sock, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + sock.getsockname()[1:].decode())


def test_lines_reach_an_abstract_socket_as_one_datagram(listener, monkeypatch):
    aim_at(listener, monkeypatch)
    systemd.send("READY=1", "STATUS=prêt")
    assert listener.recv(100) == "READY=1\nSTATUS=prêt".encode()


def test_a_socket_that_nobody_reads_does_not_block(listener, monkeypatch, caplog):
    aim_at(listener, monkeypatch)
    for _ in range(100_000):
        systemd.send("WATCHDOG=1")
        if caplog.records:
            break
    assert "cannot notify systemd" in caplog.text


def test_a_missing_socket_is_logged_and_an_unset_one_is_not(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    systemd.send("READY=1")
    assert not caplog.records
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    systemd.send("READY=1")
    assert "gone" in caplog.text


@pytest.mark.parametrize(
    ("usec", "whose", "interval_s"),
    [
        ("30000000", None, 7.5),
        ("30000000", "mine", 7.5),
        ("30000000", "another's", None),
        (str(2**64 - 2), None, 60),
        ("0", None, None),
        ("-1", None, None),
        ("", None, None),
    ],
)
def test_the_ping_interval_follows_the_watchdog(monkeypatch, usec, whose, interval_s):
    monkeypatch.setenv("WATCHDOG_USEC", usec)
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    if whose:
        monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() if whose == "mine" else os.getppid()))
    assert systemd.ping_interval_s() == interval_s
