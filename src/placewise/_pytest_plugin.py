"""The options of the pytest plugin. pytest loads this in every run, so it imports nothing more."""

import os

import pytest

_NAME = "placewise-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = "run the tests on this many simulated CUDA GPUs (0: none)"
    parser.getgroup("placewise").addoption("--simulate-gpus", metavar="N", help=purpose)
    # From pytest 9 on, a TOML file may hold a real integer, which a string option refuses.
    if int(pytest.version_tuple[0]) >= 9:
        parser.addini("simulate_gpus", purpose, type="int")
    else:
        parser.addini("simulate_gpus", purpose)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace.simulate_gpus)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_gpu: skip this test when the GPUs are simulated")
    if not config.pluginmanager.has_plugin(_NAME):
        # A conftest loaded the plugin, or set the option, after the hook above had run.
        _start(config, config.option.simulate_gpus)


def _start(config: pytest.Config, option: str | None) -> None:
    source = "the ini option simulate_gpus" if option is None else "--simulate-gpus"
    try:
        gpus = int((config.getini("simulate_gpus") or 0) if option is None else option)
    except (TypeError, ValueError, pytest.UsageError):
        raise pytest.UsageError(f"{source} takes a whole number of GPUs, such as 2") from None
    inherited = os.environ.get("PLACEWISE_SIMULATION")
    if not gpus and not inherited:
        return

    from ._pytest_run import SimulatedRun
    from ._sim.children import decode
    from ._sim.options import Options

    try:
        options = decode(inherited) if inherited and not gpus else Options.checked(gpus)
    except ValueError as error:
        raise pytest.UsageError(f"{source}: {error}") from None
    config.pluginmanager.register(SimulatedRun(config, options, announce=bool(gpus)), _NAME)
