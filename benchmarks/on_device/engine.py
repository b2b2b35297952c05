"""A decode step as an engine runs it, which transfers must not slow down."""

import time

import torch

from on_device.contender import finish


class Engine:
    """Matrix products that memory bounds, and many small kernels that Python's speed bounds."""

    def __init__(self, device, layers, width):
        self._device, self._module = device, torch.get_device_module(device)
        self._graph_class = getattr(self._module, f"{device.type.upper()}Graph")
        shapes = (32, width), (32, 4 * width), (32, width), (4, width, 4 * width)
        self._x, self._wide, self._y, weights = (
            torch.empty(shape, dtype=torch.float16, device=device).fill_(1 / width)
            for shape in shapes
        )
        self._weights = [weights[layer % 4] for layer in range(layers)]  # more than any L2 cache
        self.eager()  # a capture may not be the first to load a library
        self._graph = self._graph_class()
        with self._module.graph(self._graph):
            self.eager()

    def eager(self):
        for weight in self._weights:
            torch.mm(torch.mm(self._x, weight, out=self._wide), weight.T, out=self._y)
            for _ in range(20):
                self._y.mul_(0.5)

    def graphed(self):
        sorted(range(20_000), key=lambda n: -n)  # a scheduler: a millisecond or two of Python
        for _ in range(len(self._weights)):  # and the step's inputs
            self._x.mul_(1)
        self._graph.replay()

    def step_ms(self, seconds):
        """The mean of each kind of step, since a transfer delays only some."""
        found = {}
        for step in (self.graphed, self.eager):
            start, count = time.perf_counter(), 0
            while (passed := time.perf_counter() - start) < seconds:
                step()
                finish(self._device)
                count += 1
            found[step.__name__] = passed / count * 1e3
        return found

    def captures(self, seconds):
        """Whether a graph whose capture took this long then does its work."""
        graph, counter = self._graph_class(), self._y.zero_()
        try:
            with self._module.graph(graph):
                for _ in range(20):
                    counter.add_(1)
                    time.sleep(seconds / 20)
        except RuntimeError:
            return False
        graph.replay()
        return bool((counter.cpu() == 20).all())
