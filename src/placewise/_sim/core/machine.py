"""The simulated machine: its GPUs, which is current, whether they have started, what they hold."""

import functools
import gc
import numbers
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch

from placewise._errors import NotSimulatedError
from placewise._options import Options
from placewise._options.models import MODELS, Model

from .backend import Backend, Fault
from .call import Refusal
from .events import Watcher, Watchers
from .frames import Line, file_and_line, user_line
from .live_storages import LiveStorages
from .placement import HOST, Placement, device_at, is_gpu, simulated

_Part = TypeVar("_Part")

Queue = tuple[int, int]  # a GPU's index, and the number of one of its streams
# The live GPU storages, the oldest first, each with what `state.syncs` was when it was made, or one
# of the two values below. A key removes itself as its storage dies, so iterate over a copy.
Made = dict[weakref.ref[torch.UntypedStorage], int]
_UNWRITTEN = 0  # No kernel wrote it as it was made.
OLDER_THAN_ITS_TAG = -1  # It is a gradient, which backward made unseen.

_LARGE = 1 << 20
_MOST_UNCOUNTED = 1024


class _State:
    """What the hot path reads."""

    __slots__ = ("autocast_used", "fast", "large", "machine", "operations", "ready", "syncs")

    def __init__(self) -> None:
        self.machine: Machine | None = None
        self.ready = {"cpu"}  # the names of the devices that are present and started
        self.fast: set[str] = set()  # the GPUs among them, unless they are watched
        self.operations = 0
        self.autocast_used = False  # Until it is, the fast path need not ask torch.
        self.syncs = 1  # It grows whenever the host may have waited for a GPU.
        # From this many bytes, the fast path tells `Machine.placed` of a new storage. On a smaller
        # one it only notes `syncs`, as `_placewise_made`, which costs a quarter as much.
        self.large = _LARGE

    def refresh(self) -> None:
        machine = self.machine
        simulated.on_placed = machine.placed if machine else None
        gpus = set()
        if machine is not None:
            self.large = 0 if machine.lists_all else _LARGE
            simulated.device_type = machine.backend.device_type
            machine.backend.show_started(machine.started)
            if machine.started and not machine.forked:
                gpus = {sys.intern(str(device_at(index))) for index in range(machine.count())}
        self.ready = {"cpu", *gpus}
        self.fast = set() if machine and machine.watchers else gpus


state = _State()


class _Selection(threading.local):
    def __init__(self) -> None:
        self.index = 0
        self.streams: dict[int, int] = {}


class Machine:
    def __init__(self, options: Options, backend: Backend) -> None:
        self.options = options
        self.backend = backend
        self.started = False
        self.forked = False  # from a process that had started its GPUs
        self.default_on_gpu = False  # by `set_default_tensor_type`
        self.watchers = Watchers()
        self.sink: Callable[[Refusal], None] | None = None
        self.keep_going = False
        self.memory = self._empty_memory()
        self.made: Made = {}
        self.lists_all = False  # Until then, `made` lacks the fast path's small results.
        self.contexts: set[int] = set()  # the GPUs that have been used
        self.backwards = 0  # how many have run on a GPU
        self.pinned_ranges: dict[int, int] = {}  # the sizes of memory pinned in place, by address
        # By the id of a CPU tensor's `.device`: that object, and the tensor's origin.
        self.device_sources: dict[int, tuple[torch.device, Placement]] = {}
        self.not_simulated: Counter[tuple[Line, str]] = Counter()  # by line and message
        self.stand_ins: set[str] = set()  # a sentence for each library that one has replaced
        state.syncs += 1
        self._began = state.operations, state.syncs
        self._most_uncounted = _MOST_UNCOUNTED
        self._visible: list[int] = []
        self._selection = _Selection()
        self._parts: dict[object, Any] = {}

    @property
    def model(self) -> Model:
        return MODELS[self.options.model]

    def part(self, kind: Callable[["Machine"], _Part]) -> _Part:
        """The state that a stand-in keeps for this machine, made on first use."""
        if kind not in self._parts:
            self._parts.setdefault(kind, kind(self))
        part: _Part = self._parts[kind]
        return part

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        """A storage was given a device or a new size."""
        if (index := placement.index) != HOST:
            made, memory = self.made, self.memory
            made.setdefault(weakref.ref(storage, made.pop), state.syncs)
            if index not in self.contexts:
                self.use(index)
            if not memory.exact:
                if storage.nbytes() >= _LARGE or memory.use_of(storage):
                    memory.enter(storage, index)
                if len(made) > self._most_uncounted:
                    self.count_small_storages()
        if self.watchers:
            self.watchers.placed(storage, placement)

    def all_made(self) -> Made:
        """A copy of `made`, which from now on has the fast path's small storages too."""
        if not self.lists_all:
            self.lists_all = True
            operations, syncs = self._began
            state.refresh()
            for found in gc.get_objects() if state.operations > operations else ():
                is_storage = type(found) is torch.UntypedStorage
                if is_storage and (made := vars(found).get("_placewise_made", 0)) >= syncs:
                    self.made.setdefault(weakref.ref(found, self.made.pop), made)
        return self.made.copy()

    def count_small_storages(self) -> None:
        """Until the count is exact, small storages join it in bulk, at their origin's line."""
        made = self.made.copy()
        self._most_uncounted = len(made) + len(made) // 8 + _MOST_UNCOUNTED
        for key in made:
            if (storage := key()) is not None and self.memory.use_of(storage) is None:
                tag: Placement = vars(storage)["_placewise"]
                site = tag.origin.site
                self.memory.enter(storage, tag.index, line=site and file_and_line(site))

    def mark_idle(self, storage: Any) -> None:
        """No kernel is writing this new storage, so no stream has to wait for one."""
        if isinstance(storage, torch.UntypedStorage) and (key := weakref.ref(storage)) in self.made:
            self.made[key] = _UNWRITTEN

    def use(self, index: int) -> None:
        """The driver makes a context on a GPU when it is first used."""
        if index not in self.contexts and index < self.options.gpus:
            self.contexts.add(index)
            self.memory.take_outside("context", self.backend.kernel_memory.context_size(), index)

    def _empty_memory(self) -> LiveStorages:
        allocator = functools.partial(self.backend.allocator, self.options.memory)
        return LiveStorages(self.options.gpus, allocator, self.stream)

    def forked_after_start(self) -> None:
        """No GPU works in the child, and a thread that is gone may hold a lock."""
        self.forked, self.watchers, self.memory = True, Watchers(), self._empty_memory()
        self.made, self.contexts = {}, set()
        state.refresh()

    def watch(self, watcher: Watcher, on: bool = True) -> None:
        others = [other for other in self.watchers if other is not watcher]
        self.watchers = Watchers([*others, watcher] if on else others)
        state.refresh()

    @contextmanager
    def collecting(self, sink: Callable[[Refusal], None], keep_going: bool) -> Iterator[None]:
        """Hand each placement error to `sink`. With `keep_going`, do not raise it as well."""
        before = self.sink, self.keep_going
        try:
            self.sink, self.keep_going = sink, keep_going
            yield
        finally:
            self.sink, self.keep_going = before

    def visible(self) -> list[int]:
        """The physical GPU behind each index, which is fixed once they have started."""
        return self._visible if self.started else self.backend.visible(self.options)

    def count(self) -> int:
        return len(self.visible())

    def boot(self) -> None:
        """What starting the driver does on hardware. torch's lazy initialisation calls it."""
        self._visible = self.visible()
        if not self._visible:
            raise self.backend.device_error(Fault.NO_GPU, 0, 0)
        self.started = True
        state.refresh()

    def checked(self, index: int | None) -> int:
        """Start the GPUs, and give the index of a GPU: the current one for `None` or a negative."""
        if self.forked or not self.started:
            self.backend.start()
        return self._selection.index if index is None or index < 0 else self.present(index)

    def present(self, index: int) -> int:
        """`index`, if there is such a GPU. Asking starts nothing."""
        if index >= self.count():
            if self.backend.ignores_index:
                return 0
            raise self.backend.device_error(Fault.BAD_INDEX, index, self.count())
        return index

    def selected(self) -> int:
        """This thread's current GPU. Asking starts nothing."""
        return self._selection.index

    def select(self, index: int) -> int:
        """Make a GPU current in this thread, and return the one that was. Negatives do nothing."""
        if index < 0:
            return -1
        before, self._selection.index = self._selection.index, self.checked(index)
        return before

    def stream(self, index: int) -> int:
        """The number of this thread's current stream on a GPU. The default stream is 0."""
        return self._selection.streams.get(index, 0)

    def queue(self, index: int) -> Queue:
        return index, self.stream(index)

    def select_stream(self, index: int, stream: int) -> None:
        self._selection.streams[index] = stream

    def index_of(self, device: Any) -> int:
        """The GPU that a `device=` argument means, or `HOST`."""
        device = as_device(device)
        return self.checked(device.index) if is_gpu(device) else HOST


def current() -> Machine:
    if state.machine is None:
        raise RuntimeError("this part of a simulated GPU was used after its simulation ended")
    return state.machine


def as_device(device: Any) -> torch.device:
    """`torch.device(device)`, where a bare index means a simulated GPU."""
    if type(device) is torch.device:
        return device
    if type(device) is str:
        return _parsed(device)
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return torch.device(simulated.device_type, int(device))
    return torch.device(device)


@functools.lru_cache(maxsize=256)
def _parsed(name: str) -> torch.device:
    return torch.device(name)


def not_simulated(what: str, advice: str = "") -> NotSimulatedError:
    """The error to raise for `what`, counted so that a program cannot swallow it unnoticed."""
    error = NotSimulatedError(f"placewise cannot simulate {what}. {advice}".rstrip())
    if state.machine is not None:
        state.machine.not_simulated[user_line(), str(error)] += 1
    return error


def unsupported(what: str) -> Callable[..., NoReturn]:
    """A stand-in for a function that needs `what`."""

    def stand_in(*_: Any, **__: Any) -> NoReturn:
        raise not_simulated(what)

    return stand_in


def _after_fork() -> None:
    if state.machine is not None and state.machine.started:
        state.machine.forked_after_start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
