"""Copies within this process: on the host, on a device, and through bounded buffers."""

from kvlink.cache.runs import Runs
from kvlink.transport.base import Check
from kvlink.transport.copy.host import copy_strided
from kvlink.transport.copy.staging import Staging


def copy(source: Runs, target: Runs, staging: Staging, check: Check) -> None:
    if source.memory.on_host and target.memory.on_host and copy_strided(source, target, check):
        return
    with staging.receiving.slot(check, source, target) as slot:
        slot.copy(source, target, check)
