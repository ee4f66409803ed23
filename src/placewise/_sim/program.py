"""The start and the end of the Python that `placewise run` turns into."""

import atexit
import contextlib
import os
import sys
from dataclasses import replace

from . import children, summary, tally
from .causes import not_simulated_behind
from .exits import at_any_exit
from .run import Run


def begin(options: str, outer_inbox: str | None) -> None:
    """Called by `sitecustomize`, before the program's first line."""
    if outer_inbox:
        tally.report_to(outer_inbox)
    run = Run(children.decode(options))
    farewell = _Farewell()
    at_any_exit(lambda: farewell.say(_closing_text(run)))
    atexit.register(farewell.wait_for_shutdown)


def _closing_text(run: Run) -> str:
    # The simulation is left on: finalizers and daemon threads may still use their GPU.
    outcome = run.outcome()
    run.hand_in()
    fatal = not_simulated_behind(getattr(sys, "last_value", None))
    swallowed = (text for text in outcome.not_simulated if text.partition("\n")[0] not in fatal)
    lines = summary.closing_lines(replace(outcome, not_simulated=tuple(swallowed)))
    return "".join(f"{line}\n" for line in lines)


class _Farewell:
    """Text for stderr that follows all other output."""

    def __init__(self) -> None:
        self._shutting_down = False

    def wait_for_shutdown(self) -> None:
        self._shutting_down = True

    def say(self, text: str) -> None:
        words = _WrittenWhenFreed(text)
        if self._shutting_down:
            # The program's finalizers run after the exit handlers, and may print. Python empties
            # `sys` after every other module (`finalize_modules` in pylifecycle.c).
            vars(sys)["_placewise_farewell"] = words


class _WrittenWhenFreed:
    """Holds all that it needs, since modules and builtins may be gone by the time it is freed."""

    def __init__(self, text: str) -> None:
        encoding = getattr(sys.__stderr__, "encoding", "utf-8")
        self._bytes = text.encode(encoding, "backslashreplace")
        self._streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
        self._write = os.write
        self._if_open = contextlib.suppress(OSError, ValueError)

    def __del__(self) -> None:
        for stream in self._streams:
            with self._if_open:
                stream.flush()
        with self._if_open:
            self._write(2, self._bytes)
