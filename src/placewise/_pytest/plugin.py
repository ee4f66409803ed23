"""The options of the pytest plugin. pytest loads this in every run, so it imports little."""

import argparse
import os

import pytest

from placewise._children.environment import OPTIONS
from placewise._options import SIMULATION, TABLE, Options, flags, words
from placewise._options.flags import ENCLOSING_RUN, FLAG, INI, Setting
from placewise._run import with_checked_files

_NAME = "placewise-run"
_FORMS = {
    "int": "a whole number without quotes, such as 2",
    "args": 'a list, such as ["name"]',
    "bool": "true or false",
    "string": "one string, with commas between its names if it has several",
}
_Settings = dict[str, Setting]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("placewise")
    for name, option in TABLE.items():
        flags.add_flag(group.addoption, option.pytest_flag, name)
        if option.in_ini:
            parser.addini(option.ini_key, option.help, _ini_type(name), default=None)  # type: ignore[arg-type]
    group.addoption("--no-audit", action="store_true", help="leave out the ini file's audit")


def _ini_type(name: str) -> str:
    # From pytest 9 on, a TOML file may hold a real integer, which a string option refuses.
    if TABLE[name].metavar == "N" and int(pytest.version_tuple[0]) >= 9:
        return "int"
    return "args" if name in flags.LISTS else "string" if TABLE[name].metavar else "bool"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_gpu: skip this test when the GPUs are simulated")
    if not config.pluginmanager.has_plugin(_NAME):
        # A conftest loaded the plugin, or set the option, after the hook above had run.
        _start(config, config.option)


def _start(config: pytest.Config, arguments: argparse.Namespace) -> None:
    try:
        settings = _of_ini_file(config) | _of_enclosing_run()
        settings |= flags.settings_of_flags(arguments, in_pytest=True)
        _settle(settings, arguments.no_audit)
        if not settings.keys() & {"audit", "gpus", "devices"}:
            _refuse_idle_flags(settings)
            return
        options = with_checked_files(flags.options_from(settings, "--audit-devices"))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None

    from .audit import AuditedRun
    from .hooks import SimulatedRun

    is_own = any(each.rank != ENCLOSING_RUN for each in settings.values())
    hooks = (AuditedRun if options.audit else SimulatedRun)(config, options, is_own)
    config.pluginmanager.register(hooks, _NAME)


def _of_ini_file(config: pytest.Config) -> _Settings:
    settings = {}
    folder = config.inipath.parent if config.inipath else config.rootpath

    def beside_the_file(path: str) -> str:
        return str(folder / os.path.expanduser(path))

    for name, option in TABLE.items():
        source = f"the ini option {option.ini_key}"
        try:
            value = config.getini(option.ini_key) if option.in_ini else None
        except (AttributeError, TypeError, ValueError, pytest.UsageError):
            raise ValueError(f"{source} takes {_FORMS[_ini_type(name)]}") from None
        if value or type(value) is int:
            each = flags.setting(name, value, source, INI)
            if name == "reports":
                each = each._replace(value=[beside_the_file(path) for path in each.value])
            elif name == "baseline":
                each = each._replace(value=beside_the_file(each.value))
            settings[name] = each
    return settings


def _of_enclosing_run() -> _Settings:
    """What `placewise run`, or the simulation that started this process, was asked for."""
    if not (encoded := os.environ.get(OPTIONS)):
        return {}
    outer = Options.decode(encoded)
    names = [name for name in (*outer.given, "record") if TABLE[name].inherited]
    source = "the enclosing simulation"
    return {name: Setting(getattr(outer, name), source, ENCLOSING_RUN) for name in names}


def _settle(settings: _Settings, no_audit: bool) -> None:
    """Drop the settings that give way to others. No ini key gives way to another."""

    def rank(name: str) -> int:
        return settings[name].rank if name in settings else -1

    is_enclosed = OPTIONS in os.environ
    if "gpus" in settings and not settings["gpus"].value:  # Zero turns a simulation off.
        if rank("gpus") == rank("devices") == INI and "audit" not in settings:
            raise ValueError(
                "the ini option simulate_gpus = 0 turns simulation off, and simulate_device turns "
                "it on; remove one of them"
            )
        if rank("devices") == INI < rank("gpus") and (no_audit or "audit" not in settings):
            del settings["devices"]
        del settings["gpus"]
    if no_audit or (rank("audit") == INI and (is_enclosed or rank("gpus") > INI)):
        settings.pop("audit", None)
        if rank("devices") == INI and len(words(settings["devices"].value)) > 1:
            del settings["devices"]  # Only an audit takes several.
    if rank("audit") == rank("gpus") == INI:
        raise ValueError(
            "the ini options audit_devices and simulate_gpus each need a run of their own. Choose "
            "with --no-audit or --simulate-gpus=0, or keep only one of them in the file"
        )
    if "devices" in settings and "cuda" not in str(settings["devices"].value).lower():
        for name in ("gpus", "model"):  # They describe NVIDIA's GPUs, and this run is for a Mac.
            if 0 <= rank(name) < rank("devices"):
                del settings[name]
    if is_enclosed:
        settings.setdefault("devices", Setting("cuda", "the enclosing simulation", ENCLOSING_RUN))


def _refuse_idle_flags(settings: _Settings) -> None:
    for name, (_, source, rank) in settings.items():
        if rank == FLAG and SIMULATION in TABLE[name].modes:
            raise ValueError(f"{source} needs simulated GPUs: add --simulate-gpus=N")
        if rank == FLAG:
            raise ValueError(f"{source} is for an audit: add --audit-devices=PACKAGE")
