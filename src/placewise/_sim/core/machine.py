"""The simulated machine: which GPUs it shows, which is current, and whether CUDA has started."""

import functools
import numbers
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from placewise._sim.errors import NotSimulatedError
from placewise._sim.options import MODELS, Options

from .events import Watcher

HOST = -1  # The index of every device that is not a simulated GPU.

_Part = TypeVar("_Part")


class _State:
    """What the hot path reads."""

    __slots__ = ("autocast_used", "fast_gpus", "machine", "operations", "ready_gpus")

    def __init__(self) -> None:
        self.machine: Machine | None = None
        self.ready_gpus = 0  # GPUs below this index are present and started,
        self.fast_gpus = 0  # and below this one not watched either.
        self.operations = 0
        self.autocast_used = False  # Until it is, the fast path need not ask torch.

    def refresh(self) -> None:
        machine = self.machine
        ready = machine and machine.started and not machine.forked
        self.ready_gpus = machine.count() if machine and ready else 0
        self.fast_gpus = 0 if machine and machine.watchers else self.ready_gpus
        if machine is not None:  # `runtime.cuda_api` restores both.
            torch.cuda._initialized = machine.started
            torch.cuda._cached_device_count = None


state = _State()


class _Selection(threading.local):
    index = 0


class Machine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.model = MODELS[options.model]
        self.started = False
        self.forked = False  # from a process that had started CUDA
        self.default_on_gpu = False  # by `set_default_tensor_type`
        self.watchers: list[Watcher] = []
        self.not_simulated: dict[str, NotSimulatedError] = {}
        self.unsupported_count = 0
        self._visible: list[int] = []
        self._selection = _Selection()
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[["Machine"], _Part]) -> _Part:
        """The state that a stand-in keeps for this machine, made on first use."""
        if kind not in self._parts:
            self._parts.setdefault(kind, kind(self))
        part: _Part = self._parts[kind]
        return part

    def watch(self, watcher: Watcher, on: bool = True) -> None:
        others = [other for other in self.watchers if other is not watcher]
        self.watchers = [*others, watcher] if on else others
        state.refresh()

    def visible(self) -> list[int]:
        """The physical GPU behind each index. CUDA reads its variable once, when it starts."""
        if self.started:
            return self._visible
        listed: list[Any] = torch.cuda._parse_visible_devices()
        physical = {uuid_of(gpu): gpu for gpu in range(self.options.gpus)}
        visible = []
        for entry in listed:
            gpu = physical.get(entry.removeprefix("GPU-")) if isinstance(entry, str) else entry
            if gpu is None or gpu >= self.options.gpus:
                break
            visible.append(gpu)
        return visible

    def count(self) -> int:
        return len(self.visible())

    def boot(self) -> None:
        """What `torch._C._cuda_init` does on hardware. torch's lazy initialisation calls it."""
        self._visible = self.visible()
        if not self._visible:
            error = RuntimeError("No CUDA GPUs are available")
            error.add_note("placewise: CUDA_VISIBLE_DEVICES hides every simulated GPU.")
            raise error
        self.started = True
        state.refresh()

    def checked(self, index: int | None) -> int:
        """Start CUDA, and give the index of a GPU: the current one for `None` or a negative."""
        if self.forked or not self.started:
            torch.cuda.init()
        return self._selection.index if index is None or index < 0 else self.present(index)

    def present(self, index: int) -> int:
        """`index`, if there is such a GPU. Asking does not start CUDA."""
        if index >= self.count():
            error = torch.AcceleratorError(
                "CUDA error: invalid device ordinal\n"
                "GPU device may be out of range, do you have enough GPUs?"
            )
            error.add_note(
                f"placewise: cuda:{index} was asked for, and the last simulated GPU is "
                f"cuda:{self.count() - 1}."
            )
            raise error
        return index

    def selected(self) -> int:
        """This thread's current GPU. Asking does not start CUDA."""
        return self._selection.index

    def select(self, index: int) -> int:
        """Make a GPU current in this thread, and return the one that was. Negatives do nothing."""
        if index < 0:
            return -1
        before, self._selection.index = self._selection.index, self.checked(index)
        return before

    def index_of(self, device: Any) -> int:
        """The GPU that a `device=` argument means, or `HOST`."""
        device = as_device(device)
        return self.checked(device.index) if device.type == "cuda" else HOST


def current() -> Machine:
    if state.machine is None:
        raise RuntimeError("this part of a simulated GPU was used after its simulation ended")
    return state.machine


def as_device(device: Any) -> torch.device:
    """`torch.device(device)`, where a bare index means CUDA."""
    if type(device) is torch.device:
        return device
    if type(device) is str:
        return _parsed(device)
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return torch.device("cuda", int(device))
    return torch.device(device)


@functools.lru_cache(maxsize=256)
def _parsed(name: str) -> torch.device:
    return torch.device(name)


def uuid_of(physical: int) -> str:
    return f"00000000-0000-4000-8000-{physical:012x}"


def not_simulated(what: str, advice: str = "") -> NotSimulatedError:
    """The error to raise for `what`, counted so that a program cannot swallow it unnoticed."""
    error = NotSimulatedError(f"placewise cannot simulate {what}. {advice}".rstrip())
    if state.machine is not None:
        state.machine.unsupported_count += 1
        # A copy, since the raised one would keep the program's frames and tensors alive.
        state.machine.not_simulated.setdefault(str(error), NotSimulatedError(str(error)))
    return error


def unsupported(what: str) -> Callable[..., NoReturn]:
    """A stand-in for a function that needs `what`."""

    def stand_in(*_: Any, **__: Any) -> NoReturn:
        raise not_simulated(what)

    return stand_in


def _after_fork() -> None:
    if state.machine is not None and state.machine.started:
        state.machine.forked = True
        state.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
