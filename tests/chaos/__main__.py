"""Run two prefill and two decode daemons under faults, and check every byte.

Prints one JSON object, and exits with 1 if it lists a violation. A seed fixes the faults and what
each client draws from, but not how they interleave.
"""

import argparse
import json
import os
import sys

from tests.chaos import network
from tests.chaos.sabotage import BUGS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--transfers", type=int, default=3000, help="successes to compare")
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--sabotage", choices=BUGS, help="put a bug in the daemons")
    options = parser.parse_args()
    if os.environ.get("CHAOS_ISOLATED") != "1" or os.getpid() != 1:
        os.environ.update(CHAOS_ISOLATED="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        network.isolate([sys.executable, "-m", "tests.chaos", *sys.argv[1:]])

    from tests.chaos.run import Run

    report = Run(**vars(options)).perform()
    print(json.dumps(report, indent=1))
    return 1 if report["violations"] else 0


if __name__ == "__main__":
    sys.exit(main())
