"""Starting and stopping. The first simulation patches torch, and the last one restores it."""

import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import torch

from . import install
from .analysis.mistakes import as_exception_group
from .analysis.recorder import Recorder
from .backends.cuda import fused_kernels  # noqa: F401 (It registers handlers.)
from .children import environment, inbox
from .children.exits import after_exit_handlers
from .children.receiving import Gathering
from .core.machine import Machine, state
from .dispatch import mode_stack
from .dispatch.dispatch_mode import clear_dispatch_stack
from .errors import NotSimulatedError
from .options import Options
from .patches import Patches
from .report.entries import COLLECTED, Error, Report
from .report.merge import merged
from .report.terminal import error_lines

NEWEST_TESTED_TORCH = (2, 14)

_Function = TypeVar("_Function", bound=Callable[..., Any])

_lock = threading.RLock()
_stack: list["Simulation"] = []
_torch_patches = Patches()


class Simulation:
    """Simulated CUDA GPUs: a context manager and decorator, or `start()` and `stop()`.

    One that is `of_run` leaves its children and its findings to the run that started it.
    """

    def __init__(self, options: Options, *, of_run: bool = False) -> None:
        self.options = options
        self.of_run = of_run
        self.has_findings = options.keep_going or options.record
        self._children: Gathering | None = None
        self.machine = Machine(options)
        self.patches = Patches()  # its own, beside those that all simulations share
        self._running = False
        self._operations = 0

    @property
    def operations(self) -> int:
        """How many torch calls have used a GPU."""
        return self._operations + (state.operations if self._running else 0)

    @property
    def not_simulated(self) -> list[NotSimulatedError]:
        return list(self.machine.not_simulated.values())

    @property
    def unsupported_count(self) -> int:
        return self.machine.unsupported_count

    def report(self) -> Report:
        """What has been found so far, here and in child processes. It outlasts the simulation."""
        own = self.machine.part(Recorder).report()
        return merged([own, *self._children.reports()]) if self._children else own

    def errors(self) -> list[Error]:
        """Those of this process."""
        return self.machine.part(Recorder).errors()

    def start_errors_afresh(self) -> None:
        self.machine.part(Recorder).mistakes.start_afresh()

    def forked(self) -> None:
        if self.has_findings:
            self.machine.part(Recorder).forked()

    def start(self) -> Self:
        if self in _stack:
            raise RuntimeError("this simulation is running; call simulate() again for an inner one")
        _warn_if_untested(torch.__version__)
        _detach_at_exit()
        self.machine = Machine(self.options)
        try:
            with _lock:
                self._operations, self._running = -state.operations, True
                _stack.append(self)
                if len(_stack) == 1:
                    install.install(_torch_patches)
                if self.has_findings:
                    self._start_finding()
                state.machine = self.machine
                state.refresh()
                mode_stack.attach()
                environment.install(self)
        except BaseException:
            self.stop()
            raise
        return self

    def _start_finding(self) -> None:
        self.machine.part(Recorder).start(self.patches)
        if not self.of_run:
            self._children = Gathering()
            self.patches.on_undo(functools.partial(self._children.close, keep_reports=True))
            self.patches.item(os.environ, inbox.ADDRESS, self._children.address)

    def stop(self) -> None:
        """End the simulation. Doing so twice is harmless."""
        try:
            self._stop()
        except KeyboardInterrupt:
            self.stop()
            raise

    def _stop(self) -> None:
        with _lock:
            self._operations, self._running = self.operations, False
            # One that ends before an inner one leaves its patches until that has ended too.
            while _stack and not _stack[-1]._running:
                _stack[-1].patches.undo()
                _stack.pop()
            state.machine = _stack[-1].machine if _stack else None
            state.refresh()
            clear_dispatch_stack()
            if not _stack:
                mode_stack.detach()
                _torch_patches.undo()
            elif mode_stack.is_attached():
                mode_stack.attach()  # An interrupt may have lost the mode.

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop()
        if not self.options.keep_going:
            return
        errors = [entry for entry in self.report().errors if entry.kind == COLLECTED]
        # An exit would show no note, and might report success.
        if errors and (error is None or isinstance(error, SystemExit | GeneratorExit)):
            __tracebackhide__ = True
            raise as_exception_group(errors)
        if errors and error is not None:
            error.add_note("\n".join(error_lines(errors)))

    def __call__(self, function: _Function) -> _Function:
        """Give each call of `function` a simulation of its own."""
        if inspect.isclass(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"simulate() cannot decorate {function.__name__}; decorate plain functions and "
                "methods, or use `with simulate():` inside it"
            )
        fresh = functools.partial(Simulation, self.options)

        def call(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return (yield from function(*args, **kwargs))

        async def wait_for(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = iterate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait_for
        return cast(_Function, functools.wraps(function)(wrapper))


def simulate(
    gpus: int = 1,
    *,
    model: str = "A100",
    memory: int | str | None = None,
    keep_going: bool = False,
    record: bool = False,
) -> Simulation:
    """Make torch show `gpus` CUDA GPUs, which compute on the CPU and refuse what CUDA refuses.

    Args:
        gpus: How many GPUs there are, before `CUDA_VISIBLE_DEVICES` narrows them.
        model: Their name, compute capability and memory: `"T4"`, `"V100"`, `"A100"`, `"H100"`...
        memory: Each GPU's memory, in bytes or as `"16GiB"`. Implies `record`.
        keep_going: Collect placement errors, and raise them together on exit.
        record: Follow transfers, waits and memory, for `report()`.
    """
    return Simulation(Options.checked(gpus, model, memory, keep_going, record))


@functools.cache
def _detach_at_exit() -> None:
    """For a simulation that is never stopped.

    Under any function mode `torch.no_grad()` imports `torch._C`, and torch crashes when that
    fails, as it does in a finalizer while Python shuts down.
    """
    after_exit_handlers(mode_stack.detach)


@functools.cache
def _warn_if_untested(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) > NEWEST_TESTED_TORCH:
        tested = "{}.{}".format(*NEWEST_TESTED_TORCH)
        warnings.warn(
            f"placewise's simulator is tested up to torch {tested}, and this is {version}. "
            f"If it misbehaves, upgrade placewise or use torch {tested}.",
            stacklevel=4,
        )
