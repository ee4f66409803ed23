"""Passing a simulation on to the Pythons that a program starts, through their environment."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from placewise import _startup
from placewise._options import TABLE, Options
from placewise._patching import Patches

OPTIONS = "PLACEWISE_SIMULATION"
PROGRAM = "PLACEWISE_PROGRAM"  # the id of the process that `placewise run` became, and its options
INBOX = "PLACEWISE_INBOX"  # the folder to which children send their reports
_STARTUP = os.path.dirname(os.path.abspath(_startup.__file__))
_ARGUMENTS_BEFORE_ENV = 10  # Of `subprocess.Popen`.


def pass_on(options: Options, patches: Patches) -> None:
    for name, value in variables(options).items():
        patches.item(os.environ, name, value)
    patches.set(subprocess.Popen, "__init__", _popen_init())


def _popen_init() -> Callable[..., None]:
    """For programs that copy their environment and replace PYTHONPATH, which loses the GPUs."""
    real_init = subprocess.Popen.__init__

    @functools.wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        env = os.environ if given is None else given
        if OPTIONS in env and len(args) <= _ARGUMENTS_BEFORE_ENV:
            path = python_path(env)
            if path != env.get("PYTHONPATH"):
                kwargs["env"] = {**env, "PYTHONPATH": path}
        real_init(self, *args, **kwargs)

    return init


def variables(options: Options) -> dict[str, str]:
    """What a Python needs in its environment to simulate `options`."""
    own = {name: getattr(Options, name) for name, option in TABLE.items() if not option.inherited}
    return {OPTIONS: replace(options, **own).encode(), "PYTHONPATH": python_path(os.environ)}


def unsimulated_environment() -> dict[str, str]:
    """This process's environment, for a child that must see the machine as it is."""
    ours = (OPTIONS, PROGRAM, INBOX)
    return {name: value for name, value in os.environ.items() if name not in ours}


def python_path(env: Mapping[str, Any]) -> str:
    """Our folder goes first, or another `sitecustomize` would hide ours, which hides none."""
    path = os.fsdecode(env.get("PYTHONPATH", ""))
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])


def is_interpreter(program: str) -> bool:
    name = os.path.basename(program)
    return program == sys.executable or bool(re.fullmatch(r"python[\d.]*t?(\.exe)?", name))


def is_python(program: str) -> bool:
    """Python itself, or a script for it. pip starts one with a long path through `sh`."""
    if is_interpreter(program):
        return True
    script = rb"#!(/bin/sh\n'''exec'.*|.*)\bpython[\d.]*\b"
    return bool(re.match(script, start_of(shutil.which(program) or program)))


def start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(512)
    except OSError:
        return b""
