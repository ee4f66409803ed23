"""The hooks of a pytest run that audits a package."""

import contextlib
import re
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from placewise._options import Options
from placewise._run.audit import AuditRun

from .hooks import RunHooks

_TAKES_DEVICE = "placewise_takes_device"  # xdist carries a report's attributes to the controller.
_GPU = re.compile(r"cuda|gpu|accelerator", re.IGNORECASE)


class AuditedRun(RunHooks):
    _run: AuditRun

    def __init__(self, config: pytest.Config, options: Options, is_own: bool) -> None:
        super().__init__(config, options, is_own)
        self._timer: tuple[pytest.Item, Any] | None = None
        self._test, self._is_watching = "", False
        self._run.on_wait = self._without_timeout

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        """A hook of pytest-timeout. The auditor itself stops a timer that works by a signal."""
        self._timer = (item, settings) if settings.method == "thread" else None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._timer = None

    @contextlib.contextmanager
    def _without_timeout(self) -> Iterator[None]:
        if timer := self._timer:
            timer[0].ihook.pytest_timeout_cancel_timer(item=timer[0])
        try:
            yield
        finally:
            if timer:
                timer[0].ihook.pytest_timeout_set_timer(item=timer[0], settings=timer[1])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        setattr(report, _TAKES_DEVICE, "device" in getattr(item, "fixturenames", ()))
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        super().pytest_collectreport(report)
        self._count_if_for_a_gpu(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        super().pytest_runtest_logreport(report)
        self._count_if_for_a_gpu(report)

    def _count_if_for_a_gpu(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        reason = report.longrepr[2] if report.skipped and type(report.longrepr) is tuple else ""
        if _GPU.search(reason) or getattr(report, _TAKES_DEVICE, False):
            self._run.gpu_tests.add(report.nodeid)

    def _watched(self, test: str) -> Generator[None, Any, Any]:
        if self._is_watching:  # A test or a fixture has asked for another fixture.
            return (yield)
        self._is_watching = True
        self._run.watch(test)
        try:
            return (yield)
        finally:
            self._is_watching = False
            self._run.watch(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        # pytest also collects the package's own modules, for their doctests or for their names.
        if type(collector) is pytest.Module:
            self._run.packages.add_tests(str(collector.path))
        return (yield from self._watched(collector.nodeid))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Any]) -> None:
        """Only now is the path as the tests have it."""
        if complaint := self._run.packages.complaint():
            if not hasattr(config, "workerinput"):
                raise pytest.UsageError(f"--audit-devices: {complaint}")
            items.clear()  # The controller finds that the package has no files, and says so.
        self._run.expect(len(items))
        for test in (getattr(item, "function", None) for item in items):
            # Hypothesis fails an example that is slow once, as one that is replayed is.
            if settings := getattr(test, "_hypothesis_internal_use_settings", None):
                vars(test)["_hypothesis_internal_use_settings"] = type(settings)(
                    settings, deadline=None
                )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(self) -> Generator[None, Any, Any]:
        """The rest of a test's setup is pytest's own code, which watching would only slow."""
        return (yield from self._watched(self._test))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield from self._watched(item.nodeid)
