"""What every run does, and the run whose simulation starts when the program imports torch.

Until then the program may set `OMP_NUM_THREADS` and the like, which torch reads as it loads.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from placewise import _size
from placewise._children import delivery, environment, inbox
from placewise._options import Options
from placewise._patching import Patches, when_imported
from placewise._report import Report, merged
from placewise._report.rows import Tests

if TYPE_CHECKING:
    from placewise._sim.lifetime import Lifetime


class Run:
    """Starts when it is made. Its children send it their reports, and so does a run inside it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.patches = Patches()
        self._inbox = inbox.Inbox(self.patches)

    def watch(self, test: str | None) -> None:
        """An audit follows calls while this test runs. It is `""` for a script, `None` for none."""

    def _reports(self, full: bool) -> list[Report]:
        """Those of this process and of its children."""
        raise NotImplementedError

    def report(self, full: bool = True) -> Report:
        """All that has happened so far. Unless `full`, only operations, gaps and errors count."""
        options = self.options
        start = Report(options.model, options.record, device=options.device, values=options.values)
        return merged([replace(start, peak_memory=[0] * options.gpus), *self._reports(full)])

    def final_report(self, tests: Tests | None = None) -> Report:
        self._pass_on()
        return delivery.with_fatal_gaps(replace(self.report(), tests=tests))

    def end_as_worker(self) -> None:
        """Send the report to the run that started this process, which gives the verdict."""
        self._pass_on()

    def _pass_on(self) -> None:
        """Stop listening to children. An enclosing simulation counts what they did too."""
        self._inbox.close(None if self.options.audit else lambda report: report)
        delivery.deliver()

    def stop(self) -> None:
        self._pass_on()
        self.patches.undo()


class SimulationRun(Run):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._start, self._earlier = delivery.counts(), len(delivery.reporting)
        # The program may start children before it imports torch, or never import it itself.
        environment.pass_on(options, self.patches)
        delivery.report_from_forks()
        _scheduled.append(scheduled := _Scheduled(options))
        self.patches.on_undo(scheduled.stop)
        when_imported("torch", _start_latest)

    def _reports(self, full: bool) -> list[Report]:
        own = delivery.report_since(self._start, delivery.reporting[self._earlier :], full)
        return [own, *self._inbox.reports()]

    def start_errors_afresh(self) -> None:
        for simulation in delivery.reporting[self._earlier :]:
            simulation.start_errors_afresh()


@dataclass(eq=False)
class _Scheduled:
    """A simulation that starts with torch. Of several, only the latest starts, as the innermost."""

    options: Options
    simulation: "Lifetime | None" = None

    def stop(self) -> None:
        _scheduled.remove(self)
        if self.simulation is not None:
            self.simulation.stop()
        if _scheduled:
            when_imported("torch", _start_latest)


_scheduled: list[_Scheduled] = []
_pending_calls: list[object] = []  # Python holds only their addresses.


def join(options: str, address: str | None) -> None:
    """Take part in the simulation of the parent process. torch has just been imported."""
    if address:
        delivery.report_to(address)
    _scheduled.insert(0, inherited := _Scheduled(Options.decode(options)))
    if _size.VARIABLE not in os.environ:
        _start_latest()
        return
    from placewise._size import start

    asked, inherited.options = inherited.options, start.adapted(inherited.options)
    _start_latest()
    if inherited.simulation is not None:
        start.install(inherited.simulation.patches, asked)


def _start_latest() -> None:
    from placewise._sim.dispatch import mode_stack
    from placewise._sim.lifetime import Lifetime

    if _scheduled and (latest := _scheduled[-1]).simulation is None:
        latest.simulation = Lifetime(latest.options, of_run=True)
        latest.simulation.start()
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
