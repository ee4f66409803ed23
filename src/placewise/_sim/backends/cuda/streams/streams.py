"""Streams and events. Work is done as it is asked for. These note the order that a GPU keeps."""

import itertools
import threading
from typing import Any, Self

import torch

from placewise._sim.analysis.step_time import Clock, Moment
from placewise._sim.analysis.transfers import TransferCounter
from placewise._sim.backends.cuda.driver.asserts import cuda_error
from placewise._sim.core.call import Refusal, by_name
from placewise._sim.core.frames import direct_site
from placewise._sim.core.machine import Machine, Queue, as_device, current, not_simulated, state
from placewise._sim.core.placement import HOST, device_at
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import TorchPatches, class_stand_in
from placewise._sim.core.torch_private import C

from .capture import CUDAGraph
from .capture import install as install_graphs
from .order import CapturedStreams, Mark, capture_of, captures
from .races import Races

_AnyStream: Any = torch.Stream
_AnyEvent: Any = torch.Event
_CUDA = 1  # c10::DeviceType
_POOL = 32  # kStreamsPerPool in c10/cuda/CUDAStream.cpp. After that many, streams repeat.
_UNFINISHED = Refusal(  # c10/cuda/CUDAEvent.h
    "Both events must be completed before calculating elapsed time.",
    fix="the GPU is still at work by then, so call end.synchronize() first",
    misplaced=False,
)
_numbers = itertools.count()


class _Entered(threading.local):
    def __init__(self, machine: Machine) -> None:
        self.entered: list[tuple[int, Stream]] = []


def _priorities(machine: Machine) -> dict[Queue, int]:
    """A part of the machine: the priority with which each stream was last made."""
    return {}


def _races() -> Races:
    return current().part(Races)


def _clock() -> Clock:
    return current().part(Clock)


def _queue_of(stream: Any) -> Queue:
    return stream.device_index, stream.stream_id


def _host_waits(what: str, index: int, mark: Mark, flagged: bool = False) -> None:
    _races().host_waits(mark)
    transfers = current().part(TransferCounter)
    if transfers in current().watchers:
        transfers.waited(what, index, flagged)


class Stream(_AnyStream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> Self:
        index = known.get("device_index")
        if index is None and device is not None:
            index = torch.cuda._get_device_index(device, optional=True)
        is_new = "stream_id" not in known
        stream: Self = super().__new__(
            cls,
            stream_id=next(_numbers) % _POOL + 1 if is_new else known["stream_id"],
            device_index=current().checked(index),
            device_type=_CUDA,
        )
        priorities = current().part(_priorities)
        if is_new:
            current().use(stream.device_index)
            lowest, highest = cls.priority_range()
            priorities[_queue_of(stream)] = max(highest, min(priority, lowest))
        stream.priority = priorities.get(_queue_of(stream), 0)
        if is_new and (site := direct_site()):
            _races().stream_made(stream, site)
        return stream

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    native_handle = cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream  # the protocol's version, and the handle

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def query(self) -> bool:
        """A program that has been told "done" may read its results, as after a sync."""
        _races().host_waits(self._finished("Stream.query"))
        return True

    def is_capturing(self) -> bool:
        return capture_of(_queue_of(self)) is not None

    def synchronize(self) -> None:
        mark = self._finished("Stream.synchronize")
        _host_waits("Stream.synchronize", self.device_index, mark, flagged=True)

    def _finished(self, asked_by: str) -> Mark:
        if capture := capture_of(_queue_of(self)):
            capture.forbid(asked_by)
        _clock().wait(None, _clock().record(_queue_of(self)))
        return _races().order.mark(_queue_of(self))

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(Stream.record_event(stream))

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __enter__(self) -> Self:
        machine = current()
        before = machine.selected(), _current_stream(self.device_index)
        machine.part(_Entered).entered.append(before)
        _set_stream(self.stream_id, self.device_index)
        return self

    def __exit__(self, *_: object) -> None:
        index, stream = current().part(_Entered).entered.pop()
        _set_stream(stream.stream_id, stream.device_index)
        current().select(index)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event(_AnyEvent):  # type: ignore[misc]
    """Its times are estimates, from the GPUs' clock."""

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, "cpu")  # type: ignore[no-any-return]

    def __init__(self, enable_timing: bool = False, *flags: Any, **named: Any) -> None:
        self._timed = enable_timing
        options = by_name(("blocking", "interprocess", "external"), flags, named)
        self._external = options.get("external")
        self._index = HOST
        self._syncs = 0  # what `state.syncs` was at its record
        self._moment: Moment = ()
        self._outside: list[CapturedStreams] = []  # the captures that were open, and left it out
        self._mark: Mark = {}
        self._capture: CapturedStreams | None = None  # the one in which it was recorded

    @property
    def device(self) -> torch.device | None:
        return None if self._index == HOST else device_at(self._index)

    @property
    def cuda_event(self) -> int:
        return 0 if self._index == HOST else id(self)

    event_id = cuda_event

    def record(self, stream: Any = None) -> None:
        queue = _queue_of(_current_stream(None) if stream is None else stream)
        index = current().checked(queue[0])
        if self._index not in (HOST, index):
            raise RuntimeError(
                f"Event device {self._index} does not match recording stream's device {index}."
            )
        self._index, self._syncs, self._capture = index, state.syncs, capture_of(queue)
        self._outside = [] if self._capture else list(current().part(captures).values())
        self._moment = _clock().record(queue, self if self._timed and not self._capture else None)
        _races().may_have_ordered()
        self._mark = (self._capture or _races()).order.mark(queue)

    def wait(self, stream: Any = None) -> None:
        queue = _queue_of(_current_stream(None) if stream is None else stream)
        capture = capture_of(queue)
        if self._capture and self._capture.is_open:
            if not self._external:
                self._capture.join(queue, self._mark)
        elif capture and self._external:
            capture.external_events.append(self)
        elif capture and capture in self._outside:
            text = "dependency created on uncaptured work in another stream"
            capture.forbid("a wait for a stream that is not in the capture", text)
        elif self._index != HOST:
            _races().order.wait(queue, self._finished("Event.wait", queue))

    def query(self) -> bool:
        """A program that has been told "done" may read its results, as after a sync."""
        if self._index != HOST:
            mark = self._finished("Event.query")
            for capture in current().part(captures).values():
                if capture.strict_thread == threading.get_ident():
                    capture.forbid("Event.query")
            _races().host_waits(mark)
        return True

    def synchronize(self) -> None:
        if self._index != HOST:
            _host_waits("Event.synchronize", self._index, self._finished("Event.synchronize"))

    def _finished(self, asked_by: str, waiting: Queue | None = None) -> Mark:
        _clock().wait(waiting, self._moment)
        if self._capture is None:
            return self._mark
        if self._capture.is_open:
            text = "operation not permitted on an event last recorded in a capturing stream"
            self._capture.forbid(asked_by, text)
        return _races().order.mark_all(self._index)  # Each replay may have recorded it.

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if HOST in (self._index, end_event._index):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self._index != end_event._index:
            raise cuda_error(
                "invalid resource handle",
                f"placewise: raised by a simulated GPU.\n  The events were recorded on "
                f"{self.device} and {end_event.device}.\n  Likely fix: time each GPU with two "
                "events of its own.",
            )
        is_unawaited = end_event._syncs == state.syncs and _races().is_enabled()
        if is_unawaited and not end_event._capture and _clock().is_unfinished(end_event._moment):
            refuse(_UNFINISHED)
        end_event.query()  # CUDA gives a time only once both are done.
        return _clock().milliseconds(self._moment, end_event._moment)

    def ipc_handle(self) -> bytes:
        raise not_simulated("events shared between processes")

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {hex(self.cuda_event) if self.cuda_event else 'uninitialized'}>"


def _current_id(index: int | None) -> tuple[int, int, int]:
    index = current().checked(index)
    return _races().current(index)[1], index, _CUDA


def _current_stream(index: int | None) -> Stream:
    identifier, index, _ = _current_id(index)
    return Stream(stream_id=identifier, device_index=index)


def _set_stream(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    current().select(device_index)
    _races().current(device_index)  # In backward, the engine's own switch comes first.
    current().select_stream(device_index, stream_id)
    _races().may_have_ordered()
    _races().backward.switched((device_index, stream_id))


def _synchronize(index: int | None = None) -> None:
    index = current().checked(index)
    for (gpu, _), capture in current().part(captures).items():
        if gpu == index:
            capture.forbid("synchronize")
    current().use(index)
    _clock().synchronize(index)
    _host_waits("synchronize", index, _races().order.mark_all(index))


def _sleep(cycles: int) -> None:
    index = current().checked(None)
    _races().sleeping(index)
    _clock().sleep(_races().current(index), cycles)


def _is_capturing() -> bool:
    return capture_of(current().queue(current().selected())) is not None


def _new_future(original: Any, future: Any, *, devices: Any = None) -> None:
    """The CPU build has no events for a future's GPUs, so it is not told of them."""
    gpus = [as_device(device) for device in devices or () if _is_gpu(device)]
    original(future, devices=None if gpus else devices)
    future._gpus = [current().checked(gpu.index) for gpu in gpus]


def _hand_over(original: Any, future: Any, *args: Any, **kwargs: Any) -> Any:
    """A future orders its readers after the stream that set it, and after its callbacks.

    Which streams will wait for it or for its children is not seen, so all count as having done so.
    """

    def finish() -> None:
        for index in getattr(future, "_gpus", ()):
            _races().waited("Future", index, flagged=False)

    finish()
    result = original(future, *args, **kwargs)
    finish()
    return result


def _is_gpu(device: Any) -> bool:
    return device is None or as_device(device).type == "cuda"


def _any_stream(device: Any = None, *args: Any, **kwargs: Any) -> Any:
    if "stream_id" in kwargs:
        return (Stream if kwargs.get("device_type") == _CUDA else _AnyStream)(**kwargs)
    return (Stream if _is_gpu(device) else _AnyStream)(device, *args, **kwargs)


def _any_event(device: Any = None, **kwargs: Any) -> Any:
    return Event(**kwargs) if _is_gpu(device) else _AnyEvent(device, **kwargs)


def _external_stream(stream_ptr: int, device: Any = None, **_: Any) -> Stream:
    return Stream(device, stream_id=stream_ptr)


_CONSTRUCTORS: dict[type, Any] = {
    torch.cuda.Stream: Stream,
    torch.cuda.Event: Event,
    torch.cuda.ExternalStream: _external_stream,
}
_STAND_INS = {
    "Stream": class_stand_in(torch.cuda.Stream, Stream, Stream),
    "Event": class_stand_in(torch.cuda.Event, Event, Event),
    "ExternalStream": class_stand_in(torch.cuda.ExternalStream, _external_stream),
}
_ANY_STREAM = class_stand_in(_AnyStream, _any_stream, _STAND_INS["Stream"])
_ANY_EVENT = class_stand_in(_AnyEvent, _any_event, _STAND_INS["Event"])


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    """For the real classes, which a module may have imported before the simulation."""
    real = next(base for base in cls.__mro__ if base in _CONSTRUCTORS)
    return _CONSTRUCTORS[real](*args, **kwargs)


def _through_the_class(original: Any, instance: Any, *args: Any, **kwargs: Any) -> Any:
    """A call such as `torch.cuda.Stream.synchronize(stream)` finds the real class's method."""
    if isinstance(instance, Stream | Event | CUDAGraph):
        return getattr(instance, original.__name__)(*args, **kwargs)
    return original(instance, *args, **kwargs)


def install(patches: TorchPatches) -> None:
    for real in _CONSTRUCTORS:
        patches.set(real, "__new__", staticmethod(_new))
    for ours in (Stream, Event, CUDAGraph):
        real = getattr(torch.cuda, ours.__name__)
        for name in vars(ours).keys() & vars(real).keys():
            if not name.startswith("_"):
                patches.wrap(real, name, _through_the_class)
    for name, stand_in in _STAND_INS.items():
        patches.set(torch.cuda, name, stand_in)
    patches.set(torch, "Stream", _ANY_STREAM)
    patches.set(torch, "Event", _ANY_EVENT)
    functions: dict[str, Any] = {
        "_cuda_getCurrentStream": _current_id,
        "_cuda_getCurrentRawStream": lambda index: _current_id(index)[0],
        "_cuda_getDefaultStream": lambda index: (0, current().checked(index), _CUDA),
        "_cuda_getStreamFromExternal": lambda at, index: (at, current().checked(index), _CUDA),
        "_cuda_setStream": _set_stream,
        "_cuda_synchronize": _synchronize,
        "_accelerator_synchronizeDevice": _synchronize,
        "_cuda_isCurrentStreamCapturing": _is_capturing,
        "_cuda_sleep": _sleep,
        "_accelerator_getStream": _current_stream,
        "_accelerator_setStream": lambda stream: _set_stream(stream.stream_id, stream.device_index),
    }
    for name, function in functions.items():
        patches.provide(C, name, function)
    patches.provide(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", _is_capturing)
    patches.wrap(torch.futures.Future, "__init__", _new_future)
    for name in ("set_result", "then"):
        patches.wrap(torch.futures.Future, name, _hand_over)
    install_graphs(patches)
