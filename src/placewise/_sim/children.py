"""Passing a simulation on to the Pythons that a program starts, through their environment."""

import functools
import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from . import channel, tally
from .options import Options

if TYPE_CHECKING:
    from .patches import Patches
    from .simulation import Simulation

OPTIONS = "PLACEWISE_SIMULATION"
PROGRAM_PID = "PLACEWISE_PROGRAM_PID"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install(simulation: "Simulation") -> None:
    pass_on(simulation.options, simulation.patches)
    tally.include(simulation)


def pass_on(options: Options, patches: "Patches") -> None:
    """Have child Pythons simulate `options`, until `patches` is undone."""
    for name, value in variables(options).items():
        patches.item(os.environ, name, value)
    real_init = subprocess.Popen.__init__

    # Programs often copy their environment and replace PYTHONPATH, which would lose the GPUs.
    @functools.wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        env = os.environ if given is None else given
        if OPTIONS in env and (path := _python_path(env)) != env.get("PYTHONPATH"):
            kwargs["env"] = {**env, "PYTHONPATH": path}
        real_init(self, *args, **kwargs)

    patches.set(subprocess.Popen, "__init__", init)


def variables(options: Options) -> dict[str, str]:
    """What a Python needs in its environment to simulate `options`."""
    return {OPTIONS: json.dumps(asdict(options)), "PYTHONPATH": _python_path(os.environ)}


def decode(options: str) -> Options:
    return Options(**json.loads(options))


def unsimulated_environment() -> dict[str, str]:
    """This process's environment, for a child that must see the machine as it is."""
    ours = (OPTIONS, PROGRAM_PID, channel.ADDRESS)
    return {name: value for name, value in os.environ.items() if name not in ours}


def _python_path(env: Mapping[str, Any]) -> str:
    """Our folder goes first, or another `sitecustomize` would hide ours, which hides none."""
    path = os.fsdecode(env.get("PYTHONPATH", ""))
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
