"""Graphs: a capture keeps its thread's writes for later, and other threads must not disturb it."""

import contextlib

from torch.utils._python_dispatch import TorchDispatchMode

from standin import rules


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        for op, args, kwargs in self.work:
            op(*args, **kwargs)


class _Recording(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.is_view:
            return op(*args, **kwargs or {})
        assert op._schema.is_mutable, f"the stand-in captures only work in place, not {op}"
        self._graph.work.append((op, args, kwargs or {}))
        return (kwargs or {}).get("out", args[0])


@contextlib.contextmanager
def capture(graph):
    before = len(rules.broken)
    with rules.capture(), _Recording(graph):
        yield
    if rules.broken[before:]:
        raise RuntimeError("operation failed due to a previous error during capture")
