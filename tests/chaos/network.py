"""Four hosts on a bridge, inside namespaces that vanish with this process."""

import itertools
import os
import subprocess

HOSTS = {"p0": "10.77.0.1", "p1": "10.77.0.2", "d0": "10.77.0.3", "d1": "10.77.0.4"}
PAIRS = list(itertools.product(("p0", "p1"), ("d0", "d1")))
FOLDER = "/run"  # a tmpfs of our own
PORT = 7600


def isolate(command):
    """Become `command`, as process 1 of new namespaces. Its end kills all that it started."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    spaces = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    os.execvp("unshare", ["unshare", *user, *spaces, *command])


def _ip(*lines, host=None):
    command = [*(inside(host) if host else []), "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(lines) + "\n", text=True, check=True)


def build():
    subprocess.run(["mount", "-n", "-t", "tmpfs", "chaos", FOLDER], check=True)
    _ip("link set lo up", "link add name switch type bridge", "link set switch up")
    for host, ip in HOSTS.items():
        _ip(
            f"netns add {host}",
            f"link add name {host} type veth peer name eth0 netns {host}",
            f"link set dev {host} master switch up",
        )
        _ip("link set lo up", f"address add {ip}/24 dev eth0", "link set eth0 up", host=host)


def inside(host):
    return ["nsenter", f"--net=/run/netns/{host}"]


def address(host):
    return f"{HOSTS[host]}:{PORT}"


def control(host):
    return f"ipc://{FOLDER}/{host}.control"


def transport(a, b):
    """Each host has one peer over `local` and one over `tcp`."""
    return "local" if a[1] == b[1] else "tcp"


def unplug(host):
    """Its packets are lost in both directions, and nobody is told. Returns the repair."""
    _ip(f"link set dev {host} nomaster")
    return lambda: _ip(f"link set dev {host} master switch")


def mute(host, peer):
    """It hears `peer`, but what it sends there is lost. Returns the repair."""
    entry = f"{HOSTS[peer]} dev eth0"
    _ip(f"neighbour replace {entry} lladdr 02:00:00:00:00:01 nud permanent", host=host)
    return lambda: _ip(f"neighbour del {entry}", host=host)
