"""Which line of the program is running, and which of its calls. No frame is kept."""

import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from placewise._sim.dispatch.function_mode import Interceptor

from .frames import is_user_file

Line = tuple[str, int]

_NOWHERE: Line = ("<torch>", 0)  # as in a thread of torch's own
_DEEPEST = 8
_ONLY_OURS = 3  # references: the frame's, our variable and the argument
_CALL = Interceptor.__torch_function__.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_PRINTING = torch._tensor_str._str.__code__


def user_line() -> Line:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        file = frame.f_code.co_filename
        if is_user_file[file]:
            return file, frame.f_lineno or 0
        frame = frame.f_back
    return _NOWHERE


def described(line: Line) -> tuple[str, int, str]:
    """The file, the number and the text."""
    return *line, linecache.getline(*line).strip()


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    """The innermost first."""
    return [f for f in _outwards(sys._getframe(1)) if is_user_file[f.f_code.co_filename]]


def user_stack() -> list[str]:
    """The program's last frames as `file:line in function`, the outermost first."""
    frames = reversed(user_frames()[:_DEEPEST])
    return [f"{f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for f in frames]


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning names the program's line."""
    levels = enumerate(_outwards(sys._getframe(1)), 1)
    return next((level for level, f in levels if is_user_file[f.f_code.co_filename]), 1)


def running_call() -> FrameType | None:
    """The frame of the torch call that is under way. Printing is one call, and backward is none."""
    call = None
    in_backward = False
    for frame in _outwards(sys._getframe(1)):
        code = frame.f_code
        if code is _PRINTING:
            return frame
        if is_user_file[code.co_filename]:
            break
        in_backward |= code is _BACKWARD
        if code is _CALL and call is None and not in_backward:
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
    for frame in _outwards(sys._getframe(1)) if sys.version_info < (3, 13) else ():
        code, snapshot = frame.f_code, frame.f_locals
        # The program may hold the same dictionary, from `locals()`.
        if code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) == _ONLY_OURS:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
