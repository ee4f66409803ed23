"""Copies and collectives that are under way. They are why a program with one stream is watched."""

import ctypes
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from placewise._sim.core.events import Copy
from placewise._sim.core.frames import Site
from placewise._sim.core.placement import HOST, home_of

from .history import Access

# A loop that uploads each batch without blocking is back on the fast path after these.
_UPLOADS_FOLLOWED = 8
_OPERATORS_FOLLOWED = 20_000  # since the last was started
_BYTES_COMPARED = 1 << 20


@dataclass(eq=False)
class _Flight:
    storage: "weakref.ref[Any]"
    access: Access
    sent: int | None  # a checksum of what an upload's source held

    def held(self) -> int | None:
        storage, region = self.storage(), self.access.region
        if storage is None or storage.nbytes() < region.end:
            return None
        size = min(region.end - region.start, _BYTES_COMPARED)
        return zlib.crc32(ctypes.string_at(storage.data_ptr() + region.start, size))


def is_followed(copy: Copy) -> bool:
    """Every download is. Of an upload, `is_worth_following` has just been asked."""
    if copy.source != HOST or copy.read is None:
        return True
    return getattr(home_of(copy.read), "_placewise_followed", True)


class InFlight:
    def __init__(self) -> None:
        self._flights: list[_Flight] = []
        self._uploads: Counter[Site | None] = Counter()
        self._operators = 0

    def is_worth_following(self, storage: Any, site: Site | None) -> bool:
        """Of an upload: one of the first from its line, or from a buffer that is used again."""
        self._uploads[site] += 1
        storage._placewise_uploads = uses = getattr(storage, "_placewise_uploads", 0) + 1
        worth = self._uploads[site] <= _UPLOADS_FOLLOWED or 1 < uses <= _UPLOADS_FOLLOWED
        storage._placewise_followed = worth
        return worth

    def is_filling(self, storage: Any) -> bool:
        return any(it.storage() is storage and it.access.writes for it in self._flights)

    def add(self, storage: Any, access: Access, is_upload: bool = False) -> None:
        flight = _Flight(weakref.ref(storage), access, None)
        if is_upload:
            flight.sent, storage._placewise_sent = flight.held(), True
        self._flights.append(flight)
        self._operators = 0
        if len(self._flights) >= 64 and len(self._flights).bit_count() == 1:  # at each doubling
            self._flights = [each for each in self._flights if each.storage() is not None]

    def written(self, storage: Any) -> None:
        """torch has been seen to write to pinned memory, so a change in it is accounted for."""
        if not hasattr(storage, "_placewise_sent"):  # as the target of each of many downloads
            return
        for flight in self._flights:
            if flight.storage() is storage:
                flight.sent = None

    def land(self, is_done: Callable[[Access], bool]) -> Iterator[Access]:
        """Forget what is done, and give the uploads among it whose source changed on the way."""
        done = {flight: is_done(flight.access) for flight in self._flights}
        self._flights = [flight for flight in done if not done[flight]]
        for flight in filter(done.get, done):
            if flight.sent is not None and flight.held() not in (None, flight.sent):
                yield flight.access

    def matters(self) -> bool:
        """Whether any is left whose memory the program still has. Ask once for each operator."""
        self._operators += 1
        while self._flights and self._flights[-1].storage() is None:
            self._flights.pop()
        return bool(self._flights) and self._operators < _OPERATORS_FOLLOWED

    def clear(self) -> None:
        self._flights = []
