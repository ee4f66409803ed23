"""Bringing every thread into the simulation. torch keeps its modes per thread."""

import threading
from concurrent.futures import thread as pool
from typing import Any

from .. import modes
from ..machine import state
from ..patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "_bootstrap_inner", _simulated)
    # A thread that is older than the simulation joins when it is handed work, or wakes from a
    # wait on an event or a queue.
    patches.wrap(pool._WorkItem, "run", _simulated)
    patches.wrap(threading.Condition, "_acquire_restore", _woken)


def _simulated(original: Any, *args: Any) -> Any:
    if modes.is_attached():
        return original(*args)
    try:
        modes.attach()
        return original(*args)
    finally:
        modes.detach()


def _woken(original: Any, *args: Any) -> Any:
    if state.machine and not modes.is_attached():
        modes.attach()
    return original(*args)
