"""A run that audits packages. Its auditor starts when the program imports torch."""

import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from placewise._audit import baseline, fixes
from placewise._audit.package import Packages
from placewise._audit.results import Results, concluded
from placewise._children import inbox
from placewise._options import Options
from placewise._report import Report
from placewise._report.rows import Tests

from .run import Run

if TYPE_CHECKING:
    from placewise._audit.auditor import Auditor


class AuditRun(Run):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.packages = Packages(options.audit)
        self.gpu_tests: set[str] = set()  # those that `--simulate-gpus` would run on a GPU
        self.on_wait: Callable[[], AbstractContextManager[object]] = nullcontext  # for a replay
        self._results = Results()
        self._auditor: Auditor | None = None
        self._test: str | None = None
        self._tests = 0
        self._started_ns = time.time_ns()
        self.patches.on_import("torch", self._start_auditor)

    def _start_auditor(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            from placewise._audit.auditor import Auditor

            self._auditor = Auditor(
                self.options, self.packages, self._results, lambda: self.on_wait()
            )
        self.patches.on_undo(self._auditor.close)
        self.expect(self._tests)
        self.watch(self._test)

    def expect(self, tests: int) -> None:
        """An audit's budget depends on the number of tests."""
        self._tests = tests
        if self._auditor:
            self._auditor.expect(tests)

    def watch(self, test: str | None) -> None:
        self._test = test
        if self._auditor and test is None:
            self._auditor.pause()
        elif self._auditor and test is not None:
            self._auditor.watch(test)

    def _reports(self, full: bool) -> list[Report]:
        """A simulation that a test starts for itself is no part of the audit."""
        if self._auditor:
            self._auditor.finish()
        children = (report for report in self._inbox.reports() if report.audit)
        return [self._results.report(self.options, self.packages), *children]

    def final_report(self, tests: Tests | None = None) -> Report:
        self.watch(None)
        report = super().final_report(tests)
        assert report.audit is not None
        report = replace(report, audit=replace(report.audit, gpu_tests=len(self.gpu_tests)))
        report = baseline.applied(concluded(report), self.options)
        return fixes.applied(report, self._started_ns) if self.options.fix else report

    def end_as_worker(self) -> None:
        super().end_as_worker()
        if address := self._inbox.outer_address:
            inbox.post(address, inbox.new_sender(), self.report())
