"""A copy of the process as it is now, which waits for an order and sends back an answer.

It imports the functions of `os` by name, since a test may mock them there.
"""

import contextlib
import gc
import pickle
import random
import selectors
import signal
import sys
import warnings
from collections.abc import Callable
from io import BufferedReader, FileIO
from os import WTERMSIG, close, fork, kill, pipe, read, set_blocking, waitpid, write
from posix import _exit
from time import process_time
from typing import Any, NamedTuple, NoReturn

from . import isolation
from .results import CRASHED, HUNG, INTERRUPTED, Answer

Finish = Callable[[Answer], NoReturn]

# A fork sends a byte for each tick of CPU time. So a busy machine is not taken for a hang.
_TICK = 0.02
_TICK_BYTE = bytes([signal.SIGPROF])
_END = b"\0the end of the answer\0"
_is_a_fork = False


class Patience(NamedTuple):
    """When a fork is taken to hang. The clock decides nothing else in an audit."""

    busy: float  # seconds of CPU time
    asleep: float  # seconds on end without any


class Fork:
    """It does `work(order, finish)`, which returns the answer or ends early through `finish`."""

    def __init__(self, work: Callable[[Any, Finish], Answer]) -> None:
        orders, self._orders = pipe()
        self._answers, answers = pipe()
        self._patience = Patience(0, 0)
        self._answer: Answer | None = None
        randomness = random.getstate()  # Python reseeds in a fork.
        try:
            with _no_warning_of_threads():
                self._pid = fork()
            if not self._pid:
                random.setstate(randomness)
                _serve(work, orders, answers)
        except OSError:
            close(self._orders)
            close(self._answers)
            raise
        finally:
            close(orders)
            close(answers)

    def start(self, order: object, patience: Patience) -> None:
        self._patience = patience
        with contextlib.suppress(BrokenPipeError):
            _send(self._orders, pickle.dumps((order, patience)))

    def answer(self) -> Answer:
        """Wait for it, and end the fork."""
        if self._answer is None:
            try:
                answer = self._read()
            finally:
                killer = self.end()
            # Ctrl-C reaches the forks too.
            self._answer = Answer(INTERRUPTED) if killer == signal.SIGINT else answer
        return self._answer

    def _read(self) -> Answer:
        data = b""
        with contextlib.suppress(OSError), selectors.PollSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            while not data.endswith(_END):
                is_spinning = data.count(_TICK_BYTE) * _TICK > 2 * self._patience.busy
                if is_spinning or not selector.select(self._patience.asleep):
                    return Answer(HUNG)
                if not (more := read(self._answers, 1 << 20)):
                    break
                data += more
                if _is_a_fork:  # To wait for a fork that works is not to hang.
                    signal.raise_signal(signal.SIGPROF)
        return pickle.loads(data.lstrip(_TICK_BYTE)) if data.endswith(_END) else Answer(CRASHED)

    def end(self) -> int:
        """Returns the signal that has ended it."""
        status = 0
        if self._answer is None:
            self._answer = Answer(INTERRUPTED)
            # The program may have waited for any child, or closed every file.
            with contextlib.suppress(OSError):
                kill(self._pid, signal.SIGKILL)
                _, status = waitpid(self._pid, 0)
            with contextlib.suppress(OSError):
                close(self._orders)
                close(self._answers)
        return WTERMSIG(status)


def _no_warning_of_threads() -> contextlib.AbstractContextManager[object]:
    """Python 3.12 warns that such a fork may hang. One that does is counted as a gap."""
    if sys.version_info < (3, 12):
        return contextlib.nullcontext()
    return warnings.catch_warnings(action="ignore")


def _send(descriptor: int, data: bytes) -> None:
    while data:
        data = data[write(descriptor, data) :]


def _serve(work: Callable[[Any, Finish], Answer], orders: int, answers: int) -> NoReturn:
    global _is_a_fork

    def finish(answer: Answer) -> NoReturn:
        try:
            signal.setitimer(signal.ITIMER_PROF, 0)
            set_blocking(answers, True)
            _send(answers, pickle.dumps(answer) + _END)
        finally:
            _exit(0)

    def tick(*_: object) -> None:
        if process_time() > patience.busy:
            finish(Answer(HUNG))

    try:
        gc.disable()  # It would touch, and so copy, every page; and finalizers have effects.
        sys.settrace(None)
        signal.set_wakeup_fd(-1)
        isolation.let_go([orders, answers])
        if not _is_a_fork:
            isolation.unshare_memory()
        _is_a_fork = True
        order, patience = pickle.load(BufferedReader(FileIO(orders)))
        signal.alarm(int(20 * sum(patience)))  # in case it hangs and its parent is killed
        set_blocking(answers, False)
        signal.set_wakeup_fd(answers, warn_on_full_buffer=False)
        signal.signal(signal.SIGPROF, tick)
        signal.setitimer(signal.ITIMER_PROF, _TICK, _TICK)
        finish(sys.call_tracing(work, (order, finish)))  # This is inside a profile function.
    except SystemExit:
        finish(Answer("it exits"))
    except BaseException as error:
        finish(Answer.fault(error))
