"""The options of the pytest plugin. pytest loads this in every run, so it imports nothing more."""

import argparse
import os

import pytest

_NAME = "placewise-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = "run the tests on this many simulated CUDA GPUs (0: none)"
    group = parser.getgroup("placewise")
    group.addoption("--simulate-gpus", metavar="N", help=purpose)
    group.addoption(
        "--simulate-keep-going",
        action="store_true",
        help="go on after a misplaced tensor, and fail the test at its end with each mistake",
    )
    group.addoption(
        "--simulate-report",
        action="append",
        metavar="FILE",
        help="record transfers, waits and memory, and write a .json or .html file (repeatable)",
    )
    # From pytest 9 on, a TOML file may hold a real integer, which a string option refuses.
    if int(pytest.version_tuple[0]) >= 9:
        parser.addini("simulate_gpus", purpose, type="int")
    else:
        parser.addini("simulate_gpus", purpose)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_gpu: skip this test when the GPUs are simulated")
    if not config.pluginmanager.has_plugin(_NAME):
        # A conftest loaded the plugin, or set the option, after the hook above had run.
        _start(config, config.option)


def _start(config: pytest.Config, arguments: argparse.Namespace) -> None:
    option: str | None = arguments.simulate_gpus
    source = "the ini option simulate_gpus" if option is None else "--simulate-gpus"
    try:
        gpus = int((config.getini("simulate_gpus") or 0) if option is None else option)
    except (TypeError, ValueError, pytest.UsageError):
        raise pytest.UsageError(f"{source} takes a whole number of GPUs, such as 2") from None
    inherited = os.environ.get("PLACEWISE_SIMULATION")
    keep_going, reports = arguments.simulate_keep_going, arguments.simulate_report or []
    if not gpus and not inherited:
        if keep_going or reports:
            flag = "--simulate-keep-going" if keep_going else "--simulate-report"
            raise pytest.UsageError(f"{flag} needs simulated GPUs: add --simulate-gpus=N")
        return

    from dataclasses import replace

    from placewise._sim.children.environment import decode
    from placewise._sim.options import Options
    from placewise._sim.report import output

    from .hooks import SimulatedRun

    try:
        files = [output.checked(file) for file in reports]
    except ValueError as error:
        raise pytest.UsageError(f"--simulate-report: {error}") from None
    outer = decode(inherited) if inherited else Options.checked()
    try:
        options = Options.checked(gpus) if gpus else outer
    except ValueError as error:
        raise pytest.UsageError(f"{source}: {error}") from None
    options = replace(
        options, keep_going=keep_going or outer.keep_going, record=bool(files) or outer.record
    )
    config.pluginmanager.register(SimulatedRun(config, options, files, announce=bool(gpus)), _NAME)
