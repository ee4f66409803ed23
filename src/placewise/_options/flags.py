"""From flags and ini keys, as people type them, to `Options`."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from . import AUDIT, SIMULATION, TABLE, Options

INI, ENCLOSING_RUN, FLAG = range(3)  # Where settings disagree, the last of these wins.
LISTS = ("reports", "audit")  # the options that may be repeated


class Setting(NamedTuple):
    value: Any
    source: str  # as an error names it
    rank: int


def add_flag(add: Callable[..., object], flag: str, name: str) -> None:
    """`add` is argparse's `add_argument`, or pytest's `addoption`."""
    option = TABLE[name]
    how = {"action": "append" if name in LISTS else "store", "metavar": option.metavar}
    add(flag, help=option.help, **(how if option.metavar else {"action": "store_true"}))


def setting(name: str, value: Any, source: str, rank: int) -> Setting:
    """A flag's or an ini key's text as the option's value. A switch turns its default round."""
    if not TABLE[name].metavar:
        value = not getattr(Options, name)
    elif TABLE[name].metavar == "N":
        try:
            value = int(value)
        except (TypeError, ValueError):
            raise ValueError(f"{source} takes a whole number, such as 2, not {value!r}") from None
    elif isinstance(value, list) and name not in (*LISTS, "devices"):
        raise ValueError(f"{source} takes one value, not a list")
    return Setting(value, source, rank)


def settings_of_flags(arguments: argparse.Namespace, in_pytest: bool = False) -> dict[str, Setting]:
    settings = {}
    for name, option in TABLE.items():
        flag = option.pytest_flag if in_pytest else option.flag
        value = getattr(arguments, flag[2:].replace("-", "_"), None)
        if value is not None and value is not False:
            settings[name] = setting(name, value, flag, FLAG)
    return settings


def options_from(settings: dict[str, Setting], audit_flag: str) -> Options:
    """`ValueError` names the setting that is wrong. An ini key for the other mode waits for it."""
    mode = AUDIT if "audit" in settings else SIMULATION
    for name, (_, source, rank) in settings.items():
        if mode not in TABLE[name].modes and rank != INI:
            raise ValueError(
                f"an audit runs on the plain CPU, and cannot be combined with {source}; make a run "
                "for each"
                if mode == AUDIT
                else f"{source} is for an audit: add {audit_flag}=PACKAGE"
            )
    given = {name: each.value for name, each in settings.items() if mode in TABLE[name].modes}
    return Options.checked({name: each.source for name, each in settings.items()}, **given)
