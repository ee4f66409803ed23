"""Choosing a device, and the calls that take any spelling of one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from . import accelerator
from .accelerator import UNINDEXED
from .parse import DeviceLike, Request, parse

DEVICE_VARIABLE = "PLACEWISE_DEVICE"


class DeviceUnavailableError(RuntimeError):
    """A device that was asked for by name is not present."""

    __module__ = "placewise"


class Memory(NamedTuple):
    """The memory of a device, in bytes."""

    free: int
    total: int


Memory.__module__ = "placewise"


class _Scope(NamedTuple):
    device: torch.device
    outer_indices: Mapping[str, int]  # By type, what was current before any stage changed it.


_scope: ContextVar[_Scope | None] = ContextVar("placewise_stage", default=None)


def resolve(device: DeviceLike = "auto") -> torch.device:
    """The `torch.device` that a tensor made on `device` would have.

    `device` is a `torch.device`, an index, a string such as "cuda:1" or "gpu", a tensor or a
    module. "auto" and None mean the stage in use, else `PLACEWISE_DEVICE`, else the current
    accelerator, else the CPU. A device that is named and absent raises `DeviceUnavailableError`.
    """
    if isinstance(device, torch.Tensor):
        return device.device
    request = parse(device)
    if request is not None:
        return locate(request)
    return stage_device() or locate(*choose(DEVICE_VARIABLE))


def device_index(device: DeviceLike = None, type: str = "cuda") -> int:
    """The index of `device`, which must be of this type; the current one if it names none."""
    expected = parse(type) if isinstance(type, str) else None
    if expected is None or expected.index_asked is not None:
        raise ValueError(f"type must be a bare device type such as 'cuda', got {type!r}.")
    request = expected if device is None else parse(device)
    if request is None:
        found = resolve()
        request = Request(found.type, found.index)
    wanted = expected.type or accelerator.accelerator()
    given = request.type or accelerator.accelerator() or wanted
    if given != wanted:
        raise ValueError(f"Expected a {type} device, got {request}. Pass type={given!r} for it.")
    return locate(Request(given, request.index_asked)).index or 0


def set_device(device: DeviceLike) -> None:
    """Make `device` the current one of its type in this thread. Does nothing for the CPU."""
    found = resolve(device)
    if found.type not in UNINDEXED:
        accelerator.select(found.type, found.index)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work queued on `device`. Does nothing for the CPU."""
    found = resolve(device)
    if found.type not in UNINDEXED:
        accelerator.synchronize(found.type, found.index)


def memory(device: DeviceLike = None) -> Memory:
    """The free and total bytes of `device`; for the CPU, those of the host."""
    found = resolve(device)
    if found.type == "meta":
        raise ValueError("The meta device has no memory. Ask about the CPU or an accelerator.")
    if found.type == "cpu":
        return Memory(*accelerator.host_memory())
    return Memory(*accelerator.free_and_total(found.type, found.index))


def choose(*variables: str) -> tuple[Request, str | None]:
    """The first device that a variable names, and that variable; else the accelerator or CPU."""
    for variable in variables:
        text = os.environ.get(variable, "").strip()
        try:
            request = parse(text or None)
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None
        if request is not None:
            return request, variable
    return Request(accelerator.accelerator() or "cpu", None), None


def locate(request: Request, variable: str | None = None) -> torch.device:
    """The canonical device for `request`, which came from `variable` if that is given."""
    type, index = request.type or accelerator.accelerator(), request.index_asked
    if type is not None and type in UNINDEXED:
        return torch.device(type)
    if type is None or not 0 <= (index or 0) < accelerator.count(type):
        source = f", which {variable} asks for," if variable else ""
        present = ", ".join(map(str, accelerator.present()))
        raise DeviceUnavailableError(
            f"The device {request}{source} is not available. Present: {present}. "
            + accelerator.why_absent(type)
        )
    return torch.device(type, accelerator.current_index(type) if index is None else index)


def locate_outside_stages(request: Request, variable: str | None = None) -> torch.device:
    """As `locate`, ignoring any change of the current device that a stage has made."""
    scope = _scope.get()
    if scope is not None and request.index_asked is None:
        type = request.type or accelerator.accelerator()
        if type is not None:
            request = Request(type, scope.outer_indices.get(type))
    return locate(request, variable)


def stage_device() -> torch.device | None:
    """The device of the stage in use in this thread, if any."""
    scope = _scope.get()
    return None if scope is None else scope.device


@contextmanager
def made_current(device: torch.device) -> Iterator[None]:
    """Make `device` current, and the meaning of "auto", in this thread."""
    outer = _scope.get()
    before = (
        {} if device.type in UNINDEXED else {device.type: accelerator.current_index(device.type)}
    )
    token = _scope.set(_Scope(device, {**before, **(outer.outer_indices if outer else {})}))
    try:
        set_device(device)
        yield
    finally:
        _scope.reset(token)
        for type, index in before.items():
            accelerator.select(type, index)
