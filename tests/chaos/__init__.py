"""Real daemons and clients under faults: `python -m tests.chaos --help`."""
