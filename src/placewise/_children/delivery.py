"""The report of all simulations of this process, and its delivery to the process at the top."""

import functools
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from placewise._errors import not_simulated_behind
from placewise._patching import Patches, when_imported
from placewise._report import Report, counts_of, merged, since

from . import environment, inbox
from .exits import at_any_exit, at_termination


class Source(ABC):
    """A simulation, as a run sees it that may have begun before torch was imported.

    The findings of one that is `of_run` belong to the run. Others have reports of their own.
    """

    of_run: bool
    has_findings: bool

    @abstractmethod
    def own_report(self, full: bool) -> Report:
        """That of this process. Unless `full`, it has only operations, gaps and errors."""

    @abstractmethod
    def start_errors_afresh(self) -> None: ...

    @abstractmethod
    def forked(self) -> None: ...


_running: list[Source] = []
_finished = Report()
reporting: list[Source] = []  # Their findings belong to a run, or to the parent process.
_to_parent: "_Sender | None" = None


def include(simulation: Source, patches: Patches) -> None:
    def fold() -> None:
        global _finished
        if simulation in _running:
            _finished = merged([_finished, _share(simulation)])
            _running.remove(simulation)

    patches.on_undo(fold)
    _running.append(simulation)
    if simulation.of_run:
        reporting.append(simulation)
        if _to_parent is not None and simulation.has_findings:
            at_termination(deliver)  # torchrun ends the other ranks so when one fails.


def counts() -> Report:
    """The operations and gaps of all simulations that this process has had."""
    return merged([_finished, *map(_share, _running)])


def _share(simulation: Source) -> Report:
    """The outermost simulation counts the operations of those inside it."""
    report = counts_of(simulation.own_report(full=False))
    return report if simulation is _running[0] else replace(report, operations=0)


def report_since(start: Report, simulations: Sequence[Source], full: bool) -> Report:
    """What was counted after `start`, with the findings of these."""
    found = (replace(each.own_report(full), operations=0, gaps=[]) for each in simulations)
    return merged([since(counts(), start), *(each for each in found if each.processes or not full)])


def with_fatal_gaps(report: Report) -> Report:
    """Mark those that ended this process. Its error may quote that of a child."""
    fatal = not_simulated_behind(getattr(sys, "last_value", None))
    gaps = [replace(gap, fatal=True) if gap.headline in fatal else gap for gap in report.gaps]
    return replace(report, gaps=gaps)


def report_to(address: str) -> None:
    """Send what this process does from now on to the inbox at `address`."""
    global _to_parent
    if _to_parent is None or _to_parent.pid != os.getpid():
        _to_parent = _Sender(address)
        at_any_exit(deliver)
        when_imported("multiprocessing.connection", _deliver_before_answering)
    report_from_forks()


def deliver(thorough: bool = True) -> None:
    if _to_parent is not None:
        _to_parent.deliver(thorough)


@functools.cache
def report_from_forks() -> None:
    def in_child() -> None:
        reporting[:] = [each for each in _running[-1:] if each.has_findings or each.of_run]
        for simulation in _running:
            simulation.forked()
        if address := os.environ.get(environment.INBOX):
            report_to(address)
            if reporting and reporting[0].has_findings:
                at_termination(deliver)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


@functools.cache
def _deliver_before_answering() -> None:
    """A pool ends its workers with a signal, so their last chance is when they send a result."""

    def delivering(send: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(send)
        def deliver_and_send(*args: Any, **kwargs: Any) -> None:
            deliver(thorough=False)
            send(*args, **kwargs)

        return deliver_and_send

    connection = sys.modules["multiprocessing.connection"]._ConnectionBase
    connection.send = delivering(connection.send)
    connection.send_bytes = delivering(connection.send_bytes)


class _Sender:
    def __init__(self, address: str) -> None:
        self.pid = os.getpid()
        self._address = address
        self._name = inbox.new_sender()
        self._lock = threading.RLock()
        self._start = self._delivered = counts()  # A forked child starts with its parent's counts.

    def deliver(self, thorough: bool) -> None:
        """Unless `thorough`, reports are made anew only if a GPU has been used meanwhile."""
        if self.pid != os.getpid():
            return
        with self._lock:
            now = counts()
            if now != self._delivered or thorough:
                report = report_since(self._start, reporting, full=True)
                if now != self._delivered or report.processes:
                    inbox.post(self._address, self._name, with_fatal_gaps(report))
                self._delivered = now
