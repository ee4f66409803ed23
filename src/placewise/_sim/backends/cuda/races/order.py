"""Which work is sure to be done before which: the one model of ordering, as vector clocks."""

import itertools
from collections.abc import Mapping

Queue = tuple[int, int]  # a GPU's index, and the number of one of its streams
# The last work of each stream that a point in time comes after. It is what an event records.
Mark = Mapping[Queue, int]

_tickets = itertools.count(1)  # One for the process, so an old simulation's mark orders nothing.


def nccl_queue(index: int, group: int) -> Queue:
    """Each process group has a stream of its own."""
    return index, -1 - group


def is_nccl(queue: Queue | None) -> bool:
    return queue is not None and queue[1] < 0


class Order:
    """A stream runs its work in turn, and later than all that the host has waited for.

    The host's threads count as one: how they hand work to each other is not known.
    """

    def __init__(self) -> None:
        self._streams: dict[Queue, dict[Queue, int]] = {}
        self._host: dict[Queue, int] = {}

    def enqueue(self, queue: Queue) -> int:
        """Put work on a stream, and give its ticket."""
        ticket = self._streams.setdefault(queue, {})[queue] = next(_tickets)
        return ticket

    def mark(self, queue: Queue) -> Mark:
        return dict(self._streams.get(queue, ()))

    def wait(self, queue: Queue | None, mark: Mark) -> None:
        """Hold back a stream's later work, or with `None` the host, until the mark is reached."""
        seen = self._host if queue is None else self._streams.setdefault(queue, {})
        for other, ticket in mark.items():
            if ticket > seen.get(other, 0):
                seen[other] = ticket

    def follow(self, queue: Queue | None, other: Queue) -> None:
        """Wait for all that another stream has been given so far."""
        self.wait(queue, self.mark(other))

    def mark_all(self, index: int | None = None) -> Mark:
        """The end of every stream of a GPU, or of all GPUs."""
        marks = [self.mark(queue) for queue in list(self._streams) if index in (None, queue[0])]
        return dict(sorted(item for mark in marks for item in mark.items()))

    def is_before(self, source: Queue, ticket: int, queue: Queue | None) -> bool:
        """Whether that work is done before a stream's next work, or with `None` by now."""
        if ticket <= self._host.get(source, 0):
            return True
        seen = self._streams.get(queue) if queue else None
        return seen is not None and ticket <= seen.get(source, 0)

    def is_idle(self) -> bool:
        """Whether the host has waited for everything."""
        streams = list(self._streams.items())
        return all(self.is_before(queue, seen.get(queue, 0), None) for queue, seen in streams)
