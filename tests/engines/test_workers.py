"""The settings of the daemon in each worker of a serving engine."""

import socket
import subprocess
import sys

import pytest

import kvlink
from kvlink.daemon import config
from kvlink.engines import workers

LAST = workers.Rank(tp_rank=1, tp_size=2, pp_rank=1, pp_size=2, dp_rank=1)


def settings(monkeypatch, rank=LAST, host_ip=None, **env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return workers.settings_for(config.load(), rank, "prefill", host_ip)


def test_each_worker_gets_its_own_ports_sockets_and_name(monkeypatch):
    found = settings(
        monkeypatch,
        KVLINK_LISTEN="[::1]:7600",
        KVLINK_ADVERTISE="prefill-0:9600",
        KVLINK_CONTROL="ipc:///run/vllm",
        KVLINK_METRICS="127.0.0.1:9400",
        KVLINK_EVENTS="tcp://127.0.0.1:9500",
        KVLINK_TRANSPORT="nixl",
    )
    assert found.items() >= {
        ("listen", "[::1]:7607"),
        ("advertise", "prefill-0:9607"),
        ("control", "ipc:///run/vllm-7"),
        ("metrics", "127.0.0.1:9407"),
        ("events", "tcp://127.0.0.1:9507"),
        ("fabrics", "nixl"),
        ("name", f"{socket.gethostname()}/prefill/7"),
    }


def test_workers_with_one_process_id_both_start(monkeypatch):
    with kvlink.start(**settings(monkeypatch)) as a, kvlink.start(**settings(monkeypatch)) as b:
        assert a.status()["control"] != b.status()["control"]


def test_the_first_worker_keeps_the_events_path(monkeypatch):
    found = settings(monkeypatch, workers.Rank(), KVLINK_EVENTS="ipc:///run/events")
    assert found["events"] == "ipc:///run/events"


@pytest.mark.parametrize(
    ("listen", "host_ip", "right"),
    [
        ("0.0.0.0:7600", "10.77.0.1", ("0.0.0.0:7607", "10.77.0.1:7607")),
        ("0.0.0.0:0", "10.77.0.1", ("10.77.0.1:0", None)),
        ("0.0.0.0:7600", "127.0.0.1", ("0.0.0.0:7607", None)),
        ("10.77.0.2:7600", "10.77.0.1", ("10.77.0.2:7607", None)),
    ],
)
def test_a_worker_on_every_interface_gives_the_engines_address(monkeypatch, listen, host_ip, right):
    found = settings(monkeypatch, host_ip=host_ip, KVLINK_LISTEN=listen, KVLINK_SECRET="s")
    assert (found["listen"], found["advertise"]) == right


def test_the_daemons_debug_lines_pass_an_engines_stricter_handler(monkeypatch):
    monkeypatch.setenv("KVLINK_LOG_LEVEL", "debug")
    code = """
import logging
from kvlink.engines import workers
logging.getLogger("engine").addHandler(handler := logging.StreamHandler())
handler.setLevel(logging.INFO)
workers.load(logging.getLogger("engine.kvlink"))
logging.getLogger("kvlink").debug("a line")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == "a line\n"
