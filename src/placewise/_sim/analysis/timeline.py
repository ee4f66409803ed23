"""One GPU's memory over time, and what held it at its peak, in space that does not grow."""

from array import array

from placewise._sim.core.frames import Line, described
from placewise._sim.report.entries import Allocation, Use

_MOST_POINTS = 512


class History:
    """Unlike the allocator's, these peaks are never reset."""

    def __init__(self) -> None:
        self.peak_allocated = self.peak_reserved = self.failures = 0
        self.stride = 1  # allocations for each point
        self._allocated = array("q", [0]) * _MOST_POINTS
        self._reserved = array("q", [0]) * _MOST_POINTS
        self._point = -1
        self._room = 0  # for allocations in the last point
        self._live: dict[Line, tuple[int, int]] = {}  # bytes and tensors
        self._at_peak: dict[Line, tuple[int, int]] | None = None  # `None` while the peak lasts
        self._uses = dict.fromkeys(Use, 0)
        self._uses_at_peak = self._uses  # a copy, once the peak is over
        self._count = self._count_at_peak = 0

    def add(
        self, line: Line, size: int, allocated: int, reserved: int, use: Use = Use.OTHER
    ) -> int:
        """Returns the allocation's number."""
        self._count += 1
        self._uses[use] += size
        held, count = self._live.get(line, (0, 0))
        self._live[line] = held + size, count + 1
        if allocated > self.peak_allocated:
            self.peak_allocated, self._at_peak = allocated, None
            self._uses_at_peak, self._count_at_peak = self._uses, self._count
        if reserved > self.peak_reserved:
            self.peak_reserved = reserved
        if not self._room:
            self._start_point()
        self._room -= 1
        if allocated > self._allocated[self._point]:
            self._allocated[self._point] = allocated
        if reserved > self._reserved[self._point]:
            self._reserved[self._point] = reserved
        return self._count

    def move(self, number: int, size: int, old: Use, new: Use) -> None:
        """A live allocation turns out to have another use."""
        was_at_peak = self._at_peak is not None and number <= self._count_at_peak
        for uses in (self._uses, self._uses_at_peak) if was_at_peak else (self._uses,):
            uses[old] -= size
            uses[new] += size

    def remove(self, line: Line, size: int, use: Use = Use.OTHER) -> None:
        if self._at_peak is None:
            self._at_peak, self._uses_at_peak = dict(self._live), dict(self._uses)
        self._uses[use] -= size
        held, count = self._live[line]
        if count == 1:
            del self._live[line]
        else:
            self._live[line] = held - size, count - 1

    def live(self) -> list[Allocation]:
        return _ranked(self._live)

    def at_peak(self) -> list[Allocation]:
        return _ranked(self._live if self._at_peak is None else self._at_peak)

    def by_use(self) -> dict[str, int]:
        return {use.value: size for use, size in self._uses_at_peak.items()}

    def curves(self) -> tuple[list[int], list[int]]:
        """Allocated and reserved memory."""
        count = self._point + 1
        return self._allocated[:count].tolist(), self._reserved[:count].tolist()

    def _start_point(self) -> None:
        if self._point + 1 == _MOST_POINTS:
            half = _MOST_POINTS // 2
            for curve in (self._allocated, self._reserved):
                curve[:] = array("q", [*map(max, curve[::2], curve[1::2]), *[0] * half])
            self.stride, self._point = 2 * self.stride, half - 1
        self._point += 1
        self._room = self.stride


def _ranked(lines: dict[Line, tuple[int, int]]) -> list[Allocation]:
    largest = sorted(lines.items(), key=lambda item: (-item[1][0], item[0]))
    return [Allocation(*described(line), count, size) for line, (size, count) in largest]
