"""Acting at the end of a process, after the program has had its last word."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import NoReturn


def after_exit_handlers(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but it also follows the handlers that were registered earlier."""
    atexit.register(_CalledWhenFreed(callback).arm)


class _CalledWhenFreed:
    """`atexit` frees its handlers once it has run them all, and also when it is only cleared."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._armed = False

    def arm(self) -> None:
        self._armed = True

    def __del__(self) -> None:
        if self._armed:
            self._callback()


def at_any_exit(callback: Callable[[], None]) -> None:
    """Call back in this process alone, even from `os._exit`, by which forked workers leave."""
    pid, real_exit = os.getpid(), os._exit

    def call_back() -> None:
        if os.getpid() == pid:
            callback()

    @functools.wraps(real_exit)
    def _exit(status: int) -> NoReturn:
        try:
            call_back()
        finally:
            real_exit(status)

    after_exit_handlers(call_back)
    os._exit = _exit
