"""What TLS and the checksum cost, against the same pull with neither.

    python benchmarks/security.py [--json]

Scattered blocks of 32 KiB over `tcp`, between two processes. The cases take turns.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
import trustme
from harness import Child

import kvlink

BLOCKS, WORDS = 8192, 8192  # 256 MiB, in blocks of 32 KiB
SIZES = {"large": (BLOCKS, 7), "small": (8, 200)}  # blocks, and pulls


def pattern():
    return torch.arange(BLOCKS * WORDS, dtype=torch.int32).view(BLOCKS, WORDS)


def cases(folder):
    authority = trustme.CA()
    made = authority.issue_cert("127.0.0.1")
    made.private_key_and_cert_chain_pem.write_to_path(own := f"{folder}/own.pem")
    authority.cert_pem.write_to_path(ca := f"{folder}/ca.pem")
    tls = {"tls_cert": own, "tls_key": own, "tls_ca": ca}
    return {"plain": {}, "checksum": {"checksum": True}, "TLS": tls}


class Source:
    def __init__(self):
        self.tensor, self.caches = pattern(), []

    def add(self, settings):
        node = kvlink.start(**settings)
        self.caches.append(node.register([self.tensor]))
        return node.address, self.caches[-1].id


class Case:
    def __init__(self, source, node, settings, tensor):
        address, self.id = source.add(settings)
        self.node, self.link = node, node.link(address, transport="tcp")
        self.tensor, self.cache = tensor, node.register([tensor])
        self.rng = np.random.default_rng(0)

    def pull(self, blocks):
        self.tables = [self.rng.permutation(BLOCKS)[:blocks] for _ in range(2)]
        theirs, ours = kvlink.Region(self.id, self.tables[0]), self.cache.region(self.tables[1])
        start = time.perf_counter()
        self.node.pull(self.link, theirs, ours).result()
        return time.perf_counter() - start

    def verify(self, blocks, wanted):
        self.tensor.fill_(-1)
        self.pull(blocks)
        for theirs, ours in zip(*self.tables, strict=True):
            if not torch.equal(self.tensor[ours], wanted[theirs]):
                sys.exit("wrong bytes")


def measure():
    with contextlib.ExitStack() as stack:
        enter, tensor, wanted = stack.enter_context, pattern(), pattern()
        source = enter(Child(Source))
        made = {
            name: Case(source, enter(kvlink.start(**settings)), settings, tensor)
            for name, settings in cases(enter(tempfile.TemporaryDirectory())).items()
        }
        seconds = {}
        for size, (blocks, pulls) in SIZES.items():
            for case in made.values():
                case.verify(blocks, wanted)
            rounds = [{name: c.pull(blocks) for name, c in made.items()} for _ in range(pulls)]
            seconds[size] = {name: statistics.median(r[name] for r in rounds) for name in made}
    for name in made:
        yield {
            "case": name,
            "256 MiB, GB/s": round(tensor.nbytes / seconds["large"][name] / 1e9, 2),
            "256 KiB, ms": round(seconds["small"][name] * 1e3, 2),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    torch.set_num_threads(1)
    for row in measure():
        print(json.dumps(row) if as_json else "  ".join(f"{k}: {v}" for k, v in row.items()))


if __name__ == "__main__":
    main()
