"""Bringing every thread into the simulation. torch keeps its modes per thread."""

import threading
from concurrent.futures import thread as pool
from typing import Any

from placewise._sim.core.machine import state
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.dispatch import mode_stack


def install(patches: TorchPatches) -> None:
    patches.wrap(threading.Thread, "_bootstrap_inner", _simulated)
    # A thread that is older than the simulation joins when it is handed work, or wakes from a
    # wait on an event or a queue.
    patches.wrap(pool._WorkItem, "run", _simulated)
    patches.wrap(threading.Condition, "_acquire_restore", _woken)


def _simulated(original: Any, *args: Any) -> Any:
    if mode_stack.is_attached():
        return original(*args)
    try:
        mode_stack.attach()
        return original(*args)
    finally:
        mode_stack.detach()


def _woken(original: Any, *args: Any) -> Any:
    if state.machine and not mode_stack.is_attached():
        mode_stack.attach()
    return original(*args)
