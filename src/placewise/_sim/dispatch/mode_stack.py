"""Keeping our function mode on a thread's stack, below every other mode.

At the bottom it sees a call last, as the dispatcher would: after a default device has been filled
in, and after any mode of the program's has had its say.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import thread as pool
from contextlib import contextmanager
from typing import Any

from placewise._sim.core.machine import state
from placewise._sim.core.stand_ins import ThreadValue, TorchPatches
from placewise._sim.core.torch_private import (
    function_depth,
    function_mode_at,
    pop_function_mode,
    push_function_mode,
)

_attached = ThreadValue(False)
_mode: list[Any] = [None]
# Each is called with True as a thread joins the simulation, and with False as it leaves.
followers: list[Callable[[bool], None]] = []


def use(mode: Any) -> None:
    _mode[:] = [mode]


def is_on() -> bool:
    return bool(function_depth()) and function_mode_at(0) is _mode[0]


def programs_modes() -> list[Any]:
    """The modes on this thread's stack other than ours, from the bottom."""
    stack = map(function_mode_at, range(function_depth()))
    return [mode for mode in stack if mode is not _mode[0]]


def _rebuild(with_ours: bool) -> None:
    others = programs_modes()
    while function_depth():
        pop_function_mode()
    for mode in [*_mode, *others] if with_ours else others:
        push_function_mode(mode)


def attach() -> None:
    """Bring this thread into the simulation."""
    for follow in followers:
        follow(True)
    _attached.value = True
    _rebuild(with_ours=True)


def detach() -> None:
    for follow in followers:
        follow(False)
    _rebuild(with_ours=False)
    _attached.value = False


def is_attached() -> bool:
    return _attached.value


def turn_on() -> None:
    """Put the mode back while torch has it popped. The caller sees to turning it off again."""
    if not is_on():
        _rebuild(with_ours=True)


def turn_off() -> None:
    _rebuild(with_ours=False)


@contextmanager
def _after(switch: Callable[[], None]) -> Iterator[None]:
    was_on = is_on()
    try:
        switch()
        yield
    finally:
        if is_on() != was_on:  # After an interrupt, this may run once the simulation is over.
            _rebuild(was_on and state.machine is not None)


# Runs the program's code from inside a handler, where torch has popped the mode.
seen = functools.partial(_after, turn_on)
# Takes the mode off the stack for a while.
lifted = functools.partial(_after, turn_off)


def call_lifted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A stand-in for a function of torch's that must find only the program's modes."""
    with lifted():
        return function(*args, **kwargs)


# Bringing every thread into the simulation. torch keeps its modes per thread.


def _simulated(original: Any, *args: Any) -> Any:
    if is_attached():
        return original(*args)
    try:
        attach()
        return original(*args)
    finally:
        detach()


def _woken(original: Any, *args: Any) -> Any:
    if state.machine and not is_attached():
        attach()
    return original(*args)


def install(patches: TorchPatches) -> None:
    patches.wrap(threading.Thread, "_bootstrap_inner", _simulated)
    # A thread that is older than the simulation joins when it is handed work, or wakes from a
    # wait on an event or a queue.
    patches.wrap(pool._WorkItem, "run", _simulated)
    patches.wrap(threading.Condition, "_acquire_restore", _woken)
