"""MPS's one stream, and its events. Work is done when it is asked for, so they only keep time."""

import time
from collections.abc import Callable
from typing import Any, Self

import torch

from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import device_at, is_gpu
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.torch_api.accelerator import synchronize
from placewise._sim.torch_api.class_proxy import class_stand_in

_AnyStream: Any = torch.Stream
_AnyEvent: Any = torch.Event
_MPS = 13  # c10::DeviceType


class Stream(_AnyStream):  # type: ignore[misc]
    def __new__(cls, *_: Any, **__: Any) -> Self:
        stream: Self = super().__new__(cls, stream_id=0, device_index=0, device_type=_MPS)
        return stream

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        synchronize()

    def wait_event(self, other: Any) -> None:
        pass

    wait_stream = wait_event

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record()
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Event(_AnyEvent):  # type: ignore[misc]
    """Its times are the CPU's, which say nothing of a GPU's speed."""

    _time: float | None = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        event: Self = super().__new__(cls, "cpu")
        return event

    def __init__(self, *_: Any, enable_timing: bool = False, **__: Any) -> None:
        self._timed = enable_timing

    @property
    def device(self) -> torch.device:
        return device_at(0)

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        current().watchers.waited("Event.query", 0, flagged=False)
        return True

    def synchronize(self) -> None:
        current().watchers.waited("Event.synchronize", 0, flagged=False)

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise RuntimeError("Events were not created with argument 'enable_timing=True'")
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


class _Handle(int):
    """What `torch.mps.Event` holds. It is 0, which torch never hands back to a driver to free."""

    event: Event


def _acquire(enable_timing: bool) -> _Handle:
    handle = _Handle()
    handle.event = Event(enable_timing=enable_timing)
    return handle


def _stand_in(real: Any, ours: type) -> type:
    def construct(device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "stream_id" in kwargs:
            return (ours if kwargs.get("device_type") == _MPS else real)(**kwargs)
        return (ours if device is None or is_gpu(as_device(device)) else real)(
            device, *args, **kwargs
        )

    return class_stand_in(real, construct)


def install(patches: TorchPatches) -> None:
    patches.set(torch, "Stream", _stand_in(_AnyStream, Stream))
    patches.set(torch, "Event", _stand_in(_AnyEvent, Event))
    functions: dict[str, Callable[..., Any]] = {
        "_accelerator_getStream": Stream,
        "_accelerator_setStream": lambda stream: None,
        "_mps_acquireEvent": _acquire,
        "_mps_recordEvent": lambda handle: handle.event.record(),
        "_mps_waitForEvent": lambda handle: handle.event.wait(),
        "_mps_queryEvent": lambda handle: handle.event.query(),
        "_mps_synchronizeEvent": lambda handle: handle.event.synchronize(),
        "_mps_elapsedTimeOfEvents": lambda start, end: start.event.elapsed_time(end.event),
    }
    for name, function in functions.items():
        patches.provide(C, name, function)
