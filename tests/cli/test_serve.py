import os
import re
import signal
import socket

import pytest

import kvlink
from kvlink.cli import options
from kvlink.daemon import folder


def test_plain_commands_find_a_plain_serve(shell):
    line = shell.first_line(shell.start("serve"))
    address, path = re.fullmatch(r"listening on (\S+), control at ipc://(\S+)\n", line).groups()
    assert path == f"{shell.folder}/kvlink-{os.geteuid()}/control"
    assert os.stat(os.path.dirname(path)).st_mode & 0o777 == 0o700
    assert shell.json("check") == {
        "address": address,
        "name": socket.gethostname(),
        "role": "mixed",
        "healthy": True,
    }


def test_the_default_is_the_units_daemon_where_the_user_has_none(tmp_path, monkeypatch):
    system, own = tmp_path / "system", tmp_path / f"kvlink-{os.geteuid()}/control"
    monkeypatch.setattr(options, "SYSTEM_SOCKET", system)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert options.find_control() == f"ipc://{own}"
    system.touch()
    assert options.find_control() == f"ipc://{system}"
    own.touch()
    assert options.find_control() == f"ipc://{own}"


def test_the_default_is_an_engines_daemon_and_several_are_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    killed, one, two = (folder.endpoint(f"{folder.ENGINE}{pid}") for pid in range(3))
    with socket.socket(socket.AF_UNIX) as left:
        left.bind(killed.removeprefix("ipc://"))
    with kvlink.start(control=one):
        assert options.find_control() == one
        with kvlink.start(control=two), pytest.raises(kvlink.InvalidRequestError) as refused:
            options.find_control()
    assert str(refused.value).endswith(f"one of {one} {two}")


@pytest.mark.parametrize("flaw", ["open", "symlink"])
def test_a_default_folder_that_is_not_private_is_refused(shell, flaw):
    folder = shell.folder / f"kvlink-{os.geteuid()}"
    if flaw == "symlink":
        folder.symlink_to(shell.folder)
    else:
        folder.mkdir()
        folder.chmod(0o777)
    assert f"{folder} is not private" in shell.fails("serve")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_frees_its_endpoints(shell, number):
    first = shell.serve()
    with kvlink.start() as peer:
        peer.link(first.address)
        first.send_signal(number)
        assert first.wait(30) == 0
    assert "Traceback" not in first.stderr.read()
    again = shell.serve("--listen", first.address, "--control", first.control)
    assert (again.address, again.control) == (first.address, first.control)


def test_it_says_in_one_line_why_it_cannot_start(shell):
    first = shell.serve()
    line = shell.fails("serve", "--listen", first.address)
    assert first.address in line and "in use" in line
    assert first.control.removeprefix("ipc://") in shell.fails("serve", "--control", first.control)
    assert "prefill, decode, mixed" in shell.fails("serve", "--role", "both")
    assert "control_group needs control" in shell.fails("serve", KVLINK_CONTROL_GROUP="staff")
    assert "No such file" in shell.fails("serve", "--config", shell.folder / "absent.toml")
    assert shell.json("check", "--control", first.control)["address"] == first.address


def test_flags_beat_the_environment_which_beats_the_file(shell):
    config, control = shell.folder / "kvlink.toml", f"ipc://{shell.folder}/from-file"
    config.write_text(f'name = "file"\nrole = "mixed"\ncontrol = "{control}"\n')
    env = {"KVLINK_CONFIG": config, "KVLINK_NAME": "environment", "KVLINK_ROLE": "decode"}
    shell.first_line(shell.start("serve", "--name", "flag", **env))
    state = shell.json("status", "--config", config)
    assert (state["name"], state["role"], state["control"]) == ("flag", "decode", control)


def test_commands_give_the_secret_to_a_tcp_control_endpoint(shell):
    served = shell.serve("--control", "tcp://127.0.0.1:0", KVLINK_SECRET="open sesame")
    shell.env["KVLINK_CONTROL"] = served.control
    assert shell.json("check", KVLINK_SECRET="open sesame")["address"] == served.address
    assert "secret" in shell.fails("check", KVLINK_SECRET="open barley")


def test_the_secret_from_a_file_guards_links_and_is_never_shown(shell):
    (shell.folder / "secret").write_bytes(b"open sesame\r\n")
    there = shell.serve(KVLINK_SECRET_FILE=shell.folder / "secret")
    with kvlink.start(secret="open sesame") as node:
        assert node.link(there.address).address == there.address

    shell.env["KVLINK_SECRET"] = "open barley"
    assert "secret" in shell.fails("link", there.address, "--control", shell.serve().control)
    state = shell.text("status", "--json", "--control", there.control, KVLINK_SECRET="open sesame")
    there.terminate()
    assert "sesame" not in state + "".join(there.communicate(timeout=30))
