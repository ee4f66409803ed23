"""Counting by the program's line. Syncs are also shown to `set_sync_debug_mode` as they happen."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from placewise._report import ranked_transfers, ranked_waits
from placewise._report.rows import Transfer, Wait
from placewise._sim.core.call import Call
from placewise._sim.core.events import Copy, Watcher
from placewise._sim.core.frame_tricks import is_first_in, is_printing, running_call
from placewise._sim.core.frames import Line, described, user_line, user_stacklevel
from placewise._sim.core.machine import Machine
from placewise._sim.core.placement import HOST, device_at
from placewise._sim.core.stand_ins import ThreadValue

_WARN, _RAISE = 1, 2  # sync debug modes


class LineCounts:
    """How often each line of the program did something, and for which reasons."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """It is for a forked child, where a thread that is gone may hold the old lock."""
        self._lock = threading.RLock()
        self._counts: Counter[tuple[Line, str]] = Counter()

    def add(self, reason: str) -> None:
        key = user_line(), reason
        with self._lock:
            self._counts[key] += 1

    def rows(self) -> list[Wait]:
        counts = list(self._counts.items())
        return ranked_waits(Wait(*described(line), n, [reason]) for (line, reason), n in counts)


class Choices(LineCounts, Watcher):
    """The lines at which a strict run chose a result."""

    def chose(self, what: str) -> None:
        if is_first_in(running_call(), what):
            self.add(what)


class TransferCounter(Watcher):
    """One torch call is at most one wait, however often it stops. In backward, each counts."""

    def __init__(self, machine: Machine) -> None:
        self.debug_mode, self._complaint = 0, ""
        self._machine = machine
        self._muted = ThreadValue(False)
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._transfers: dict[Line, list[int]] = {}  # count, bytes to a GPU, bytes to the CPU
        self.waits = LineCounts()

    def set_debug_mode(self, mode: int, complaint: str) -> None:
        self.debug_mode, self._complaint = mode, complaint
        self._machine.watch(self, on=bool(mode) or self._machine.options.record)

    def transfers(self) -> list[Transfer]:
        return ranked_transfers(
            Transfer(*described(line), count, to_gpu + to_cpu, to_gpu, to_cpu)
            for line, (count, to_gpu, to_cpu) in self._transfers.copy().items()
        )

    def muted(self) -> AbstractContextManager[None]:
        """Surround a call whose CPU kernel reads values where CUDA's does not."""
        return self._muted.set(True)

    def syncs_of(self, call: Call) -> Iterable[Copy | str]:
        return () if self._muted.value else self._machine.backend.waits(call)

    def operated(self, call: Call, result: Any) -> None:
        for event in self.syncs_of(call):
            if isinstance(event, Copy):
                self.copied(event)
            else:
                self.waited(event, call.index, flagged=True)

    def copied(self, copy: Copy) -> None:
        if not copy.size or (copy.source == HOST) == (copy.target == HOST):
            return
        to_cpu = copy.target == HOST
        if self._machine.options.record:
            line, call = user_line(), running_call()
            first = not is_printing(call) or is_first_in(call, "transfer")
            with self._lock:
                totals = self._transfers.setdefault(line, [0, 0, 0])
                totals[0] += first
                totals[1 + to_cpu] += copy.size
        if not copy.non_blocking:
            reason = f"blocking copy to {'the CPU' if to_cpu else 'a GPU'}"
            self.waited(reason, max(copy.source, copy.target), flagged=True)

    def waited(self, what: str, index: int, flagged: bool) -> None:
        call = running_call()
        if not is_first_in(call, "wait"):
            return
        if self._machine.options.record:
            self.waits.add("printing" if is_printing(call) else what)
        if flagged and self.debug_mode == _WARN:
            warnings.warn(self._complaint, stacklevel=user_stacklevel())
        elif flagged and self.debug_mode == _RAISE:
            error = RuntimeError(self._complaint)
            error.add_note(f"placewise: the host waited for {device_at(index)}: {what}.")
            raise error
