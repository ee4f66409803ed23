"""The program of a command: the Python that `placewise run` turns into, or a child process."""

import atexit
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from placewise._children import delivery, environment
from placewise._children.exits import at_any_exit, at_termination
from placewise._dry_run import DryRun
from placewise._options import Options
from placewise._report import Report
from placewise._report.output import publish
from placewise._report.verdict import first_line

from . import SCHEDULERS, SCHEDULERS_WAY_OUT, start_run


def begin(encoded: str, outer_inbox: str | None) -> None:
    """Called by `sitecustomize`, before the program's first line."""
    options = Options.decode(encoded)
    print(first_line(options), file=sys.stderr, flush=True)
    if outer_inbox and not options.audit:
        delivery.report_to(outer_inbox)
    run = start_run(options)
    run.watch("")
    is_shutting_down = threading.Event()

    def end(is_signalled: bool = False) -> None:
        """The simulation is left on: finalizers and daemon threads may still use their GPU."""
        lines, status = publish(run.final_report(), options)
        # After Ctrl-C Python dies by the signal, which tells a shell to stop too.
        is_signalled |= isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        last_lines = _WrittenWhenFreed(lines, 0 if is_signalled else status)
        if is_shutting_down.is_set():
            # The program's finalizers run after the exit handlers, and may print. Python empties
            # `sys` after every other module (`finalize_modules` in pylifecycle.c).
            vars(sys)["_placewise_last_lines"] = last_lines

    at_any_exit(end)
    if options.keep_going or options.record:
        at_termination(lambda: end(is_signalled=True))
    atexit.register(is_shutting_down.set)


class _WrittenWhenFreed:
    """Lines for stderr that follow all other output, and the exit status if the run has failed.

    It holds all that it needs, since modules and builtins may be gone by the time it is freed.
    """

    def __init__(self, lines: list[str], status: int) -> None:
        encoding = getattr(sys.__stderr__, "encoding", "utf-8")
        self._bytes = "\n".join([*lines, ""]).encode(encoding, "backslashreplace")
        self._streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
        self._write = os.write
        # Nothing else changes the status this late. `os._exit` itself would call us back.
        self._exit = sys.modules[os.name]._exit
        self._status = status
        self._if_open = contextlib.suppress(OSError, ValueError)

    def __del__(self) -> None:
        for stream in self._streams:
            with self._if_open:
                stream.flush()
        with self._if_open:
            self._write(2, self._bytes)
        if self._status:
            self._exit(self._status)


class Ended(NamedTuple):
    report: Report
    status: int  # as `subprocess` gives it
    interruption: int  # the signal that this process got meanwhile, or 0


def run_as_child(
    command: list[str], options: Options, kept: Sequence[str] = (), output: int | None = None
) -> Ended:
    """Without values, only the folders in `kept` change. `ValueError` if that cannot be ensured."""
    run = start_run(options)
    try:
        if options.values:
            ending = _wait_for(subprocess.Popen(command, close_fds=False))
            return Ended(run.final_report(), *ending)
        folder = os.environ[environment.INBOX]
        for name in SCHEDULERS:
            script = f"#!/bin/sh\necho 'placewise: {name} {SCHEDULERS_WAY_OUT}' >&2\nexit 2\n"
            Path(folder, name).write_text(script)
            Path(folder, name).chmod(0o700)
        run.patches.item(os.environ, "PATH", os.pathsep.join([folder, *os.get_exec_path()]))
        with DryRun([folder, *kept]) as dry_run:
            if not (dry_run.by_kernel or environment.is_python(command[0])):
                raise ValueError(
                    f"{shlex.join(command[:2])} is no Python program, and on this machine only "
                    "those can be kept from changing your files. Give its Python line instead, "
                    "such as `python train.py` or `torchrun train.py`"
                )
            ending = _wait_for(dry_run.start(command, output))
        return Ended(replace(run.final_report(), scratch=dry_run.scratch), *ending)
    except OSError as error:
        if error.filename != command[0]:
            raise
        why = f"{error.strerror}; name its interpreter first"
        raise ValueError(f"cannot start {command[0]}: {why}") from None
    finally:
        run.stop()


def _wait_for(child: subprocess.Popen[bytes]) -> tuple[int, int]:
    """The program decides what becomes of a signal. A terminal sends Ctrl-C to it as well."""
    interruption = 0

    def forward(number: int, _: object) -> None:
        nonlocal interruption
        interruption = number
        if number != signal.SIGINT or not (os.name == "nt" or any(map(os.isatty, range(3)))):
            child.send_signal(number)

    before = {it: signal.signal(it, forward) for it in (signal.SIGINT, signal.SIGTERM)}
    try:
        return child.wait(), interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def status_for_shell(status: int) -> int:
    """A shell stops its script only if a command dies by Ctrl-C, so this process then does too."""
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return 128 - status if status < 0 else status
