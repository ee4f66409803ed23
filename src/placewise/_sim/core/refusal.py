"""Turning a verdict into the device's error, with our note on it."""

import traceback
from typing import Any

import torch

from .call import Refusal
from .explain import explain
from .frames import is_user_file
from .machine import Machine, current, state
from .placement import Placement
from .torch_private import undispatched, unseen

_MOST_SOURCES = 256


def refuse(refusal: Refusal | None) -> None:
    """Raise the refusal, if there is one. Where this returns, go on as if all were in place."""
    if refusal is None:
        return
    machine = current()
    if machine.sink is not None and refusal.misplaced:
        with unseen(), undispatched():
            machine.sink(refusal)
        if machine.keep_going:
            return
    raise _error_for(refusal)


def raised_by_kernel(error: Exception) -> bool:
    """Whether torch raised this: not a rule, nor the program's own code, such as a hook."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return not (hasattr(error, "_placewise") or any(is_user_file[file] for file in files))


def _error_for(refusal: Refusal) -> Exception:
    error = refusal.error(refusal.message)
    vars(error)["_placewise"] = True
    with unseen(), undispatched():
        error.add_note(explain(refusal))
    return error


def _sources(machine: Machine) -> dict[int, tuple[torch.device, Placement]]:
    """By the id of a device object, which the entry keeps from being used again."""
    return {}


def remember_source(device: torch.device, tag: Placement | None) -> torch.device:
    """Note that this new `device` object is the `.device` of a CPU tensor with this tag."""
    machine = state.machine
    if tag is not None and machine is not None and machine.keep_going:
        sources = machine.part(_sources)
        sources[id(device)] = device, tag.origin
        if len(sources) > 2 * _MOST_SOURCES:
            for key in list(sources)[:_MOST_SOURCES]:
                sources.pop(key, None)
    return device


def source_of(device: Any) -> Placement | None:
    """The root cause of a tensor that is on the CPU because of `device=other.device`."""
    entry = current().part(_sources).get(id(device))
    return entry[1] if entry else None
