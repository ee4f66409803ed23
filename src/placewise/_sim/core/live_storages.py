"""Which block of which GPU each storage holds, and what a back end tells about its memory."""

import functools
import weakref
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock, get_ident
from typing import Any, NamedTuple

import torch

from placewise._report import wording
from placewise._report.rows import Allocation, Use
from placewise._report.terminal import table

from .call import Call
from .frames import Line, described, user_line
from .placement import HOST, device_at

_MOST_POINTS = 512
_MOST_LINES_IN_NOTE = 8
DANGEROUS = 16 << 20  # A smaller tensor is no danger to the host, and is charged once it exists.


class Allocator(ABC):
    """One GPU's memory. A block has a `size`, and is otherwise the allocator's own."""

    capacity: int
    allocated: int
    reserved: int
    outside = 0  # bytes that the driver and libraries have taken
    margin: float | None = None  # See `LiveStorages.overdraw`.

    @property
    def needed(self) -> int:
        """What would stay reserved if the cache were emptied."""
        return self.reserved

    @property
    def limit(self) -> int:
        """The most that it may reserve."""
        return self.capacity - self.outside

    @abstractmethod
    def allocate(self, request: int, stream: int) -> Any | None: ...

    @abstractmethod
    def can_allocate(self, request: int, stream: int) -> bool: ...

    @abstractmethod
    def free(self, block: Any) -> None: ...

    def free_later(self, block: Any) -> None:
        """Another stream may still be using the block, until `streams_finished`."""
        self.free(block)

    def streams_finished(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def out_of_memory(self, request: int, index: int) -> Exception: ...


class Allocations(NamedTuple):
    """What an operator allocates on a GPU, in bytes, beyond what its results on the CPU show."""

    least: int = 0  # Its largest result takes at least this much.
    results: Sequence[int | None] = ()  # of its first results. `None` is the CPU's size.
    in_place: bool = False  # Its result takes the place of an argument that is about to be freed.
    temporaries: Sequence[int] = ()
    optional: Sequence[int] = ()  # the least and the most that it takes if there is room


class KernelMemory(ABC):
    """What a back end's kernels and libraries allocate for themselves."""

    # The operators of a library that keeps a workspace for each thread and stream, and its name.
    with_workspace: frozenset[str] = frozenset()
    workspace_name = ""

    def workspace_size(self) -> int:
        return 0

    def context_size(self) -> int:
        """What the driver takes on each GPU that is used."""
        return 0

    @abstractmethod
    def allocations(self, call: Call, tensors: list[torch.Tensor]) -> Allocations | None: ...


class Timeline:
    """One GPU's memory over time, and what held it at its peak, in space that does not grow.

    Unlike the allocator's, these peaks are never reset.
    """

    def __init__(self) -> None:
        self.peak_allocated = self.peak_reserved = self.peak_needed = self.failures = 0
        self.with_workspace: list[int] = []  # the peak, with the least and the most of one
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


class _Holder(weakref.ref[Any]):
    """A storage as it was last seen. It has a block if it takes any memory."""

    __slots__ = ("block", "index", "key", "line", "number", "shared", "size", "stream", "use")
    block: Any
    index: int
    key: int
    line: Line
    number: int  # in its GPU's timeline
    shared: bool  # with another stream
    size: int
    stream: int
    use: Use


class _Scratch:
    """Stands for the storage of memory that no tensor holds."""

    def __init__(self, size: int) -> None:
        self.nbytes = lambda: size


class LiveStorages:
    """A storage may die in any thread, or in a collection that starts inside these very methods.

    So its death only joins a queue, by a C function that no interrupt can cut short, and the count
    is brought up to date before each use. An interrupt there may lose a block, and nothing worse.
    """

    def __init__(
        self, gpus: int, allocator: Callable[[], Allocator], stream: Callable[[int], int]
    ) -> None:
        self.exact = False  # Until a watcher sees every operator, the count is a lower bound.
        self.timelines = [Timeline() for _ in range(gpus)]
        # An allocator reads its settings from the environment when it is first used.
        self.allocator_of = functools.cache(lambda index: self._with_margin(allocator()))
        self._margin: float | None = None
        self._stream = stream
        self._holders: dict[int, _Holder] = {}  # by the storage's id
        self._owners: set[tuple[int, str]] = set()  # of memory outside the allocators
        self._dead: deque[_Holder] = deque()
        self._on_death = self._dead.append
        self._postponed: deque[Callable[[], None]] = deque()
        self._fusing: set[int] = set()  # the threads that are inside `uncounted`
        self._lock = RLock()
        self._busy = False

    def overdraw(self, margin: float) -> None:
        """Let a job go on past the GPU's memory, to learn how much it needs. Call this first.

        The cache is emptied as if the GPU were smaller by this fraction.
        """
        self._margin = margin

    def use_of(self, storage: Any) -> Use | None:
        """`None` for a storage that has not been entered."""
        holder = self._holders.get(id(storage))
        return holder.use if holder is not None and holder() is storage else None

    def enter(
        self,
        storage: Any,
        index: int,
        use: Use = Use.OTHER,
        weight: int | None = None,
        late: bool = False,
        line: Line | None = None,
    ) -> None:
        """Charge a GPU for a storage that is new, or has a new device or size.

        `weight` is what a GPU would need in its place. With `late`, the charge waits for the next
        one, and so follows whatever is freed until then.
        """
        if index >= len(self.timelines):  # From an earlier simulation, and about to be refused.
            return
        old = self._holder_of(storage)
        if old is None and (index == HOST or (self._fusing and get_ident() in self._fusing)):
            return
        size = storage.nbytes()
        if old is not None and old.index == index and old.size == size:
            return
        holder = _Holder(storage, self._on_death)
        holder.key, holder.index, holder.size = id(storage), index, size
        holder.line, holder.block, holder.shared = line or user_line(), None, False
        holder.use = use if old is None else old.use
        request = 0 if index == HOST else size if weight is None else weight
        with self._lock:
            if late or self._busy:
                self._holders[holder.key] = holder
                self._postponed.append(functools.partial(self._charge, holder, request, old))
                return
            try:
                self._busy = True
                if self._dead or self._postponed:
                    self._catch_up()
                self._charge(holder, request, old)
                self._holders[holder.key] = holder
            finally:
                self._busy = False

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For the steps of what is one kernel on a GPU. Place its results again afterwards."""
        try:
            self._fusing.add(get_ident())
            yield
        finally:
            self._fusing.discard(get_ident())

    def take(self, size: int, index: int, line: Line | None = None) -> object:
        """Charge a GPU for memory that no tensor holds, for as long as the result lives."""
        scratch = _Scratch(size)
        self.enter(scratch, index, line=line)
        return scratch

    def take_outside(self, owner: str, size: int, index: int) -> None:
        """Take memory from beside the allocator, for good. An owner's second request is ignored."""
        with self._lock:
            if (index, owner) not in self._owners:
                self._owners.add((index, owner))
                self.allocator_of(index).outside += size

    def note_optional(self, sizes: Sequence[int], index: int) -> None:
        """A kernel would now take the least or the most of `sizes`, if there were room."""
        timeline, allocated = self.timelines[index], self.allocated(index)
        before = timeline.with_workspace or [0, 0]
        timeline.with_workspace = [
            max(a, allocated + b) for a, b in zip(before, sizes, strict=True)
        ]

    def assign(self, storage: Any, use: Use) -> None:
        """Count a storage under this use, since it was made."""
        holder = self._holder_of(storage)
        if holder is None or holder.use is use:
            return
        with self._lock:
            if (block := holder.block) is not None:
                self.timelines[holder.index].move(holder.number, block.size, holder.use, use)
            holder.use = use

    def share(self, storage: Any, stream: int) -> None:
        """`record_stream`: the block is not used again until that stream has finished."""
        if (holder := self._holder_of(storage)) is not None and holder.block is not None:
            holder.shared |= stream != holder.stream

    def require(self, size: int, index: int) -> None:
        """Raise now if a large tensor would not fit, before the host is asked for its memory."""
        if size >= DANGEROUS and get_ident() not in self._fusing:
            with self.allocator(index) as allocator:
                if not allocator.can_allocate(size, self._stream(index)):
                    raise self._out_of_memory(size, index)

    def allocated(self, index: int) -> int:
        with self.allocator(index) as allocator:
            return int(allocator.allocated)

    @contextmanager
    def allocator(self, index: int) -> Iterator[Any]:
        """A GPU's allocator, up to date and for this thread alone."""
        with self._lock:
            was_busy = self._busy
            try:
                self._busy = True
                if not was_busy:
                    self._catch_up()
                yield self.allocator_of(index)
            finally:
                self._busy = was_busy

    def _with_margin(self, allocator: Allocator) -> Allocator:
        allocator.margin = self._margin
        return allocator

    def _holder_of(self, storage: Any) -> _Holder | None:
        holder = self._holders.get(id(storage))
        return holder if holder is not None and holder() is storage else None

    def _catch_up(self) -> None:
        while self._dead:
            holder = self._dead.popleft()
            if self._holders.get(holder.key) is holder:
                del self._holders[holder.key]
            self._release(holder)
        while self._postponed:
            self._postponed.popleft()()

    def _charge(self, holder: _Holder, request: int, old: _Holder | None) -> None:
        """As on a GPU, the new block is taken before the old one is given up."""
        if request and holder() is not None:
            index = holder.index
            allocator, timeline = self.allocator_of(index), self.timelines[index]
            holder.stream = self._stream(index)
            block = allocator.allocate(request, holder.stream)
            if block is None:
                raise self._out_of_memory(request, index)
            holder.number = timeline.add(
                holder.line, block.size, allocator.allocated, allocator.reserved, holder.use
            )
            holder.block = block
            timeline.peak_needed = max(timeline.peak_needed, allocator.needed)
        if old is not None:
            self._release(old)

    def _release(self, holder: _Holder) -> None:
        block, holder.block = holder.block, None
        if block is not None:
            self.timelines[holder.index].remove(holder.line, block.size, holder.use)
            allocator = self.allocator_of(holder.index)
            (allocator.free_later if holder.shared else allocator.free)(block)

    def _out_of_memory(self, request: int, index: int) -> Exception:
        timeline, allocator = self.timelines[index], self.allocator_of(index)
        timeline.failures += 1
        error = allocator.out_of_memory(request, index)
        rows = [
            (e, wording.size(e.bytes), wording.counted(e.count, "tensor")) for e in timeline.live()
        ]
        lines = [
            f"placewise: raised by a simulated GPU, on a request for {wording.size(request)}.",
            f"  The largest live tensors on {device_at(index)}, by line:"
            if rows
            else "  It holds no large tensor.",
            *(f"  {line}" for line in table(rows, _MOST_LINES_IN_NOTE)),
        ]
        if allocator.outside:
            lines.append(f"  The driver and libraries take {wording.size(allocator.outside)} more.")
        error.add_note("\n".join([*lines, f"  {wording.ESTIMATE}"]))
        return error
