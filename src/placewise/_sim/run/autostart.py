"""Simulations that start when the program imports torch.

Until then the program may set `OMP_NUM_THREADS` and the like, which torch reads as it loads.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from placewise._sim.children import delivery, environment
from placewise._sim.options import Options

from .startup._placewise_hook import after_torch

if TYPE_CHECKING:
    from placewise._sim.simulation import Simulation


class Request:
    """A wish for simulated GPUs. Of several, the latest is granted, as an inner one would rule."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.simulation: Simulation | None = None

    def submit(self) -> None:
        _requests.append(self)
        after_torch(_grant)

    def withdraw(self) -> None:
        _requests.remove(self)
        if self.simulation is not None:
            self.simulation.stop()
        if _requests:
            after_torch(_grant)


_requests: list[Request] = []
_pending_calls: list[object] = []  # Python holds only their addresses.


def join(options: str, inbox: str | None) -> None:
    """Take part in the simulation of the parent process. torch has just been imported."""
    if inbox:
        delivery.report_to(inbox)
    _requests.insert(0, Request(environment.decode(options)))
    _grant()


def _grant() -> None:
    from placewise._sim.dispatch import mode_stack
    from placewise._sim.simulation import Simulation

    if _requests and (request := _requests[-1]).simulation is None:
        request.simulation = Simulation(request.options, of_run=True)
        request.simulation.start()
        if threading.current_thread() is not threading.main_thread():
            _call_in_main_thread(mode_stack.attach)


def _call_in_main_thread(callback: Callable[[], None]) -> None:
    """Modes are per thread, and only the main thread itself can put ours on its stack."""
    import ctypes

    def pending(argument: None) -> int:
        callback()
        return 0

    _pending_calls.append(ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(pending))
    ctypes.pythonapi.Py_AddPendingCall(_pending_calls[-1], None)
