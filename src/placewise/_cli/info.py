"""`placewise info`: the devices, what "auto" picks, and why."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterator

import torch

from placewise._devices.accelerator import backend, present, why_absent
from placewise._devices.precision import PRECISION_NAMES, choose_precision
from placewise._devices.resolve import (
    DEVICE_VARIABLE,
    DeviceUnavailableError,
    choose,
    locate,
    memory,
)
from placewise._distributed.launchers import detect


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    commands.add_parser("info", description=__doc__).set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    status = 0
    for section in (_versions, _devices, _choice, _stage_choices, _launch):
        try:
            for line in section():
                print(line)
        except (ValueError, DeviceUnavailableError) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
    return status


def _versions() -> Iterator[str]:
    yield f"torch {torch.__version__}, Python {platform.python_version()}"


def _devices() -> Iterator[str]:
    yield "devices:"
    for device in present():
        yield f"  {device!s:8} {', '.join(_facts(device))}"


def _facts(device: torch.device) -> Iterator[str]:
    if device.type == "cpu":
        yield platform.machine()
    elif device.type == "mps":
        yield torch.backends.mps.get_name()
    elif hasattr(backend(device.type), "get_device_name"):
        yield backend(device.type).get_device_name(device.index)
    try:
        free, total = memory(device)
        yield f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    except RuntimeError:  # A back end that keeps no account, or a GPU that another process holds.
        yield "memory unknown"
    yield f"best precision {PRECISION_NAMES[choose_precision(None, device)]}"


def _choice() -> Iterator[str]:
    request, variable = choose(DEVICE_VARIABLE)
    if variable is not None:
        reason = f"{variable}={os.environ[variable]} says so."
    elif request.type == "cpu":
        reason = f"there is no accelerator. {why_absent(None)}"
    else:
        reason = "it is the current accelerator."
    yield f'"auto" picks {locate(request, variable)}, because {reason}'


def _stage_choices() -> Iterator[str]:
    for name in sorted(os.environ):
        if (match := re.fullmatch(r"PLACEWISE_(.+)_DEVICE", name)) and choose(name)[1]:
            yield f'stage "{match[1].lower()}" picks {locate(*choose(name))}, because of {name}.'


def _launch() -> Iterator[str]:
    launch = detect(os.environ)
    if launch.launcher is not None:
        local = "" if launch.local_rank is None else f", local rank {launch.local_rank}"
        yield f"launched by {launch.launcher.name}: rank {launch.rank} of {launch.size}{local}"
