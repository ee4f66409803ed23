"""The hooks of every pytest run under placewise, and those of a run on simulated GPUs."""

import inspect
import sys
import warnings
from collections.abc import Generator
from importlib import import_module

import pytest

from placewise import _dry_run
from placewise._errors import NotSimulatedError, is_device_error, not_simulated_behind
from placewise._options import Options
from placewise._report import Report, since
from placewise._report.output import publish
from placewise._report.rows import COLLECTED, LIMIT, Tests
from placewise._report.terminal import choice_lines, error_lines
from placewise._report.verdict import Verdict, first_line
from placewise._run import start_run
from placewise._run.run import SimulationRun

_USED_GPU = "placewise_used_gpu"  # xdist carries a report's attributes to the controller.
_SELECTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


class RunHooks:
    """`is_own` is false under a simulation that was asked for, and is summed up, elsewhere."""

    def __init__(self, config: pytest.Config, options: Options, is_own: bool) -> None:
        self._run = start_run(options)
        self._is_own = is_own
        self._ran: set[str] = set()
        self._on_gpu: set[str] = set()
        self._unfinished: set[str] = set()
        self._is_partial = False
        self._verdict = Verdict([], 0)
        config.add_cleanup(self._run.stop)

    def pytest_report_header(self) -> list[str]:
        return [first_line(self._run.options)] if self._is_own else []

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._is_partial |= bool(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unfinished.add(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._ran.add(report.nodeid)
        if getattr(report, _USED_GPU, False):
            self._on_gpu.add(report.nodeid)
        if not report.passed:
            self._unfinished.add(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if hasattr(config, "workerinput"):
            self._run.end_as_worker()  # Before the xdist controller hears that this one is done.
            return
        has_run = self._ran or session.exitstatus in (0, 1) or self._run.report(False).gaps
        if self._is_own and has_run and not config.option.collectonly:
            is_cut_short = session.shouldfail or session.exitstatus not in (0, 1)
            partial = self._is_partial or bool(is_cut_short) or _chooses_tests(config)
            tests = Tests(len(self._ran), len(self._on_gpu), partial, sorted(self._unfinished))
            self._verdict = publish(self._run.final_report(tests), self._run.options)
            session.exitstatus = session.exitstatus or self._verdict.status

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            lines, status = self._verdict
            for line in lines:
                terminal.write_line(line, red=bool(status) and line is lines[-1])


def _chooses_tests(config: pytest.Config) -> bool:
    """Whether the command line leaves out some of the project's tests."""
    if any(config.getoption(name, None) for name in _SELECTIONS):
        return True
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        return config.invocation_params.dir != config.rootpath
    given = [(config.invocation_params.dir / path).resolve() for path in config.args]
    usual = [path for name in ("tests", "test") if (path := config.rootpath / name).is_dir()]
    paths = [config.rootpath / path for path in config.getini("testpaths")] or usual
    return not all(any(map(p.resolve().is_relative_to, given)) for p in paths or [config.rootpath])


class SimulatedRun(RunHooks):
    """With `keep_going` a test also answers for its fixtures, and the first one for the imports."""

    _run: SimulationRun

    def __init__(self, config: pytest.Config, options: Options, is_own: bool) -> None:
        if not options.values:  # pytest's own files are written as ever.
            files = [config.getoption(name, None) for name in ("xmlpath", "log_file")]
            if config.pluginmanager.has_plugin("cacheprovider"):
                files.append(config.rootpath / config.getini("cache_dir"))
            for path in filter(None, (*options.reports, *files, ".coverage")):
                _dry_run.keep(str(path))
        super().__init__(config, options, is_own)
        self._counted = self._blamed = Report()

    def _news(self) -> Report:
        """What has happened, here and in child processes, since this was last asked."""
        earlier, self._counted = self._counted, self._run.report(full=False)
        return since(self._counted, earlier)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        self._news()
        report = yield
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        if report.failed and (reason := _why_skip(raised and raised.value, self._news())):
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, reason)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._is_own and session.items:
            # Or the simulation would start inside some test, among that test's own patches.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Failed to initialize NumPy")
                import_module("torch")
        self._news()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU, and these are simulated"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Fail the test at its end, with the placement errors that it was spared."""
        __tracebackhide__ = True
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            self._fail_on_mistakes()  # A real GPU would not have come so far.
            raise
        except BaseException as error:
            if mistakes := self._new_mistakes():
                error.add_note(mistakes)
            raise
        self._fail_on_mistakes()

    pytest_runtest_teardown = pytest_runtest_call

    def _fail_on_mistakes(self) -> None:
        if mistakes := self._new_mistakes():
            pytest.fail(mistakes, pytrace=False)

    def _new_mistakes(self) -> str:
        if not self._run.options.keep_going:
            return ""
        earlier, self._blamed = self._blamed, self._run.report(full=False)
        self._run.start_errors_afresh()
        errors = since(self._blamed, earlier).errors
        return "\n".join(error_lines([error for error in errors if error.kind == COLLECTED]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        news = self._news()
        setattr(report, _USED_GPU, news.operations > 0)
        if report.failed and news.choices:
            report.sections.append(("placewise", "\n".join(choice_lines(news.choices))))
        if report.skipped and not hasattr(report, "wasxfail"):
            return report
        # A swallowed error voids a pass too: `pytest.raises(RuntimeError)` would catch it. But a
        # fixture that got past one has done its job.
        if _expects_not_simulated(item) or (report.passed and report.when != "call"):
            news = Report()
        if reason := _why_skip(call.excinfo.value if call.excinfo else None, news):
            path, line, _ = item.reportinfo()
            report.outcome = "skipped"
            report.longrepr = (str(path), (line or 0) + 1, reason)
            vars(report).pop("wasxfail", None)
        return report


def _why_skip(error: BaseException | None, news: Report) -> str | None:
    """What was not simulated, unless the simulated GPU has failed the test all the same."""
    if is_device_error(error):
        return None
    caught = (gap.headline for gap in news.gaps if gap.kind == LIMIT and gap.file)
    messages = not_simulated_behind(error) or list(dict.fromkeys(caught))
    return f"Skipped: not simulated: {' | '.join(messages)}" if messages else None


def _expects_not_simulated(item: pytest.Item) -> bool:
    """A test that uses the class, as `pytest.raises(NotSimulatedError)` does, knows about it."""
    function = inspect.unwrap(getattr(item, "function", len))
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    modules = [vars(value) for value in values if inspect.ismodule(value)]
    values += (module.get(name) for module in modules for name in names)
    return any(value is NotSimulatedError for value in values)
