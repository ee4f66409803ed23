"""All that the simulator reads from frames so that the fast path need not write it down.

Each function depends on how other code is written, and has a test in test_frame_tricks.py.
"""

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from .frames import is_user_file, outside_frame, outwards
from .placement import Placement

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ONLY_OURS = 3  # references: the frame's, our variable and the argument
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_PRINTING = torch._tensor_str._str.__code__
_HANDS_OVER = torch.overrides.handle_torch_function.__code__
_callers: set[CodeType] = set()


def calls_torch(function: _Function) -> _Function:
    """Marks a function that calls torch for the program, with the call's placement in `target`."""
    if "target" not in function.__code__.co_varnames:
        raise TypeError(f"{function.__qualname__} has no variable called `target`")
    _callers.add(function.__code__)
    return function


def _is_mode(frame: FrameType) -> bool:
    return frame.f_code in _callers and frame.f_code.co_name == "__torch_function__"


def running_target() -> Placement | None:
    """Where the results of the innermost torch call go. Backward is no call."""
    for frame in outwards(sys._getframe(1)):
        if frame.f_code is _BACKWARD:
            break
        if frame.f_code in _callers:
            return frame.f_locals.get("target") or None
    return None


def handed_over_by() -> FrameType | None:
    """The frame of the Python function that handed the running call to the mode, if one did."""
    frame: Any = sys._getframe(1)
    while not _is_mode(frame):
        frame = frame.f_back
    caller = frame.f_back
    return caller.f_back if caller and caller.f_code is _HANDS_OVER else None


def caller_names(name: str) -> bool:
    """Whether a stand-in's caller has `name` in its code. C++ has no frame, so for it, no."""
    frame = outside_frame()
    return frame is not None and name in frame.f_code.co_names


def running_call() -> FrameType | None:
    """The frame of the torch call that is under way. Printing is one call, and backward is none."""
    call = None
    in_backward = False
    for frame in outwards(sys._getframe(1)):
        code = frame.f_code
        if code is _PRINTING:
            return frame
        if is_user_file[code.co_filename]:
            break
        in_backward |= code is _BACKWARD
        if _is_mode(frame) and call is None and not in_backward:
            call = frame
    return call


def is_printing(call: FrameType | None) -> bool:
    return call is not None and call.f_code is _PRINTING


def is_first_in(call: FrameType | None, event: object) -> bool:
    """Whether this is the first such event of a `running_call`.

    The frame itself is marked, since holding it would keep its tensors alive, and its id may be
    the next call's too.
    """
    if call is None:
        return True
    seen = call.f_locals.setdefault("placewise: events", set())
    first = event not in seen
    seen.add(event)
    return first


def drop_snapshots_of_locals() -> None:
    """Before Python 3.13, reading `f_locals` leaves a copy of the variables in the frame.

    A program that goes on would find the tensors of that moment still alive.
    """
    for frame in outwards(sys._getframe(1)) if sys.version_info < (3, 13) else ():
        code, snapshot = frame.f_code, frame.f_locals
        # The program may hold the same dictionary, from `locals()`.
        if code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) == _ONLY_OURS:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
