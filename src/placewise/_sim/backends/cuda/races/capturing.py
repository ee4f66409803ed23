"""Which streams are being captured into a graph, and what CUDA forbids on them."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from placewise._sim.backends.cuda.errors import cuda_error
from placewise._sim.core.frames import describe, user_site
from placewise._sim.core.machine import Machine

from .history import History
from .order import Mark, Order, Queue

_CAPTURING = "operation not permitted when stream is capturing"


def captures(machine: Machine) -> dict[Queue, "Streams"]:
    """A part of the machine: the capture that each stream is in, if any."""
    return {}


class Streams:
    """Those of one capture. Their work has an order of its own, and is not on the GPU yet.

    `record(name, index, run, args, uses)` adds work that is no operator.
    """

    def __init__(self, machine: Machine, origin: Queue, record: Callable[..., Any]) -> None:
        self.origin = origin
        self.record = record
        self.order = Order()
        self.history = History(self.order)
        self.is_open, self.began = True, time.perf_counter()
        self._captures = machine.part(captures)
        self._captures[origin] = self
        self._mistake = ""

    def join(self, queue: Queue, mark: Mark) -> None:
        """A stream that waits for an event of the capture becomes a part of it."""
        if not queue[1]:
            text = "operation would make the legacy stream depend on a capturing blocking stream"
            self.forbid("a wait by the default stream", text)
        if self._captures.setdefault(queue, self) is not self:
            self.forbid("a wait", "operation would result in a merge of separate capture sequences")
        self.order.wait(queue, mark)

    def forbid(self, what: str, text: str = _CAPTURING) -> NoReturn:
        site = user_site()
        note = (
            f"placewise: raised by a simulated GPU.\n  A graph cannot capture {what}"
            f"{f', at {describe(site)}' if site else ''}\n"
            "  Likely fix: move it out of the capture. The host has no part in a replay, so it can "
            "neither wait there nor learn a value or a size."
        )
        self._mistake = self._mistake or note
        raise cuda_error(text, note)

    def close(self) -> None:
        self.is_open, self.record = False, _closed
        for queue in [queue for queue, capture in self._captures.items() if capture is self]:
            del self._captures[queue]

    def check_ending(self) -> None:
        if self._mistake:
            raise cuda_error(
                "operation failed due to a previous error during capture", self._mistake
            )
        ends = self.order.mark_all().items()
        if not all(self.order.is_before(queue, ticket, self.origin) for queue, ticket in ends):
            raise cuda_error(
                "capturing stream has unjoined work",
                "placewise: raised by a simulated GPU.\n  Likely fix: before the capture ends, "
                "have its stream call wait_stream on each stream that branched from it.",
            )


def _closed(*_: Any) -> None:
    """An event may outlive its capture, and must not keep the graph alive."""
