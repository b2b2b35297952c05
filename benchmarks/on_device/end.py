"""One of a contender's two processes."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

from on_device.contender import check, clear, requests
from on_device.engine import Engine

MIB = 1 << 20


class End:
    def __init__(self, contender, kind):
        self._contender, self._device = contender, torch.device(kind, 0)
        self._module, self._stack = torch.get_device_module(kind), ExitStack()
        self._module.set_device(self._device)
        clear([torch.empty(8, dtype=torch.uint8, device=self._device)])  # which opens a context
        self._taken = 0

    def _free_bytes(self):
        """As the driver counts, so with other processes' memory and with kernels' code."""
        self._module.empty_cache()
        return self._module.mem_get_info()[0]

    def serve(self, w):
        return self._stack.enter_context(self._contender.source(w, self._device))

    def measure(self, w, invitation):
        free, self._w, seconds = self._free_bytes(), w, []
        joining = self._contender.destination(w, self._device, invitation)
        self._landing = pull, tensors, facts = self._stack.enter_context(joining)
        for request in requests(w):
            clear(tensors)
            start = time.perf_counter()
            pull(request)
            torch.accelerator.synchronize()  # so that nobody gains by returning early
            seconds.append(time.perf_counter() - start)
        pool = sum(tensor.nbytes for tensor in tensors if tensor.device.type != "cpu")
        self._taken = max(self._taken, free - self._free_bytes() - pool)  # a daemon keeps it
        check(w, tensors, request)
        later = statistics.median(seconds[1:])
        row = {"ms": later * 1e3, "GB/s": w.nbytes / later / 1e9, "first_ms": seconds[0] * 1e3}
        return row | {"MiB": self._taken / MIB} | facts()

    def leave(self):
        self._landing = self._engine = None
        self._stack.close()

    def start_engine(self, *size):
        self._engine = Engine(self._device, *size)

    def step_ms(self, seconds):
        return self._engine.step_ms(seconds)

    def captures(self, seconds):
        return self._engine.captures(seconds)

    def start_pulling(self, bytes_per_s):
        clear(self._landing.tensors)
        self._stop = threading.Event()
        thread = self._stack.enter_context(ThreadPoolExecutor(1))
        self._pulling = thread.submit(self._keep_pulling, requests(self._w)[0], bytes_per_s)

    def _keep_pulling(self, request, bytes_per_s):
        self._module.set_device(self._device)
        with self._module.stream(self._module.Stream(priority=-1)):  # or it waits for the steps
            start, moved = time.perf_counter(), 0
            while not (moved and self._stop.is_set()):
                self._landing.pull(request)
                moved += self._w.nbytes
                time.sleep(max(0, start + moved / bytes_per_s - time.perf_counter()))
        return moved / (time.perf_counter() - start)

    def stop_pulling(self):
        """The bytes a second that were kept up."""
        self._stop.set()
        bytes_per_s = self._pulling.result()
        check(self._w, self._landing.tensors, requests(self._w)[0])
        return bytes_per_s
