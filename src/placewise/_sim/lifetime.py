"""Starting and stopping. The first simulation patches torch, and the last one restores it."""

import functools
import threading
import warnings
from dataclasses import replace
from importlib import import_module

import torch

from placewise._children import delivery, environment
from placewise._children.exits import after_exit_handlers
from placewise._children.inbox import Inbox
from placewise._options import Options
from placewise._report import Report, counts_of, merged

from .analysis.recorder import Recorder
from .core.machine import Machine, state
from .core.placement import simulated
from .core.stand_ins import TorchPatches
from .dispatch import autocast, function_mode, mode_stack, python_functions
from .dispatch.dispatch_mode import clear_dispatch_stack
from .dispatch.plans import plans
from .torch_api import (
    accelerator,
    autograd,
    compilers,
    custom_operators,
    factories,
    interop,
    legacy_types,
    mistakes,
    saved_tensors,
    tensors,
    transfers,
)

NEWEST_TESTED_TORCH = (2, 14)

# The engine, and the stand-ins that every back end shares.
_SHARED = (
    *(function_mode, python_functions, autocast, mode_stack),
    *(accelerator, tensors, factories, transfers, legacy_types, interop),
    *(autograd, saved_tensors, mistakes, custom_operators, compilers),
)

_lock = threading.RLock()
_stack: list["Lifetime"] = []
_torch_patches = TorchPatches()


class Lifetime(delivery.Source):
    """One simulation, from its start to its stop.

    One that is `of_run` leaves its children and its findings to the run that started it.
    """

    def __init__(self, options: Options, *, of_run: bool = False) -> None:
        self.options = options
        self.of_run = of_run
        self.has_findings = options.keep_going or options.record
        self._children: Inbox | None = None
        self._package = import_module(f"placewise._sim.backends.{options.device}")
        self.machine = Machine(options, self._package.BACKEND)
        self.patches = TorchPatches()  # its own, beside those that all simulations share
        self._running = False
        self._operations = 0

    @property
    def operations(self) -> int:
        """How many torch calls have used a GPU."""
        return self._operations + (state.operations if self._running else 0)

    def report(self) -> Report:
        return merged([self.own_report(), *(self._children.reports() if self._children else ())])

    def own_report(self, full: bool = True) -> Report:
        recorder = self.machine.part(Recorder)
        found = recorder.report() if full else recorder.brief_report()
        return replace(found, operations=self.operations)

    def start_errors_afresh(self) -> None:
        self.machine.part(Recorder).mistakes.start_afresh()

    def forked(self) -> None:
        self.machine.part(Recorder).forked()

    def start(self) -> None:
        if self in _stack:
            raise RuntimeError("this simulation is running; call simulate() again for an inner one")
        if _stack and (outer := _stack[0].options.device) != self.options.device:
            raise RuntimeError(
                f"cannot simulate {self.options.device} inside a simulation of {outer}: torch has "
                "one accelerator. Stop the outer simulation first, or use another process"
            )
        _warn_if_untested(torch.__version__)
        _detach_at_exit()
        self.machine = Machine(self.options, self.machine.backend)
        try:
            with _lock:
                self._operations, self._running = -state.operations, True
                _stack.append(self)
                if len(_stack) == 1:
                    self._patch_torch()
                self.machine.part(Recorder).start(self.patches)
                if self.has_findings and not self.of_run:
                    self._listen_to_children()
                state.machine = self.machine
                state.refresh()
                if not self.options.values:
                    from . import no_values  # Few simulations need it, and it takes time to load.

                    no_values.install(self.patches, self.options)
                mode_stack.attach()
                environment.pass_on(self.options, self.patches)
                delivery.include(self, self.patches)
        except BaseException:
            self.stop()
            raise

    def _patch_torch(self) -> None:
        simulated.device_type = self.options.device
        for module in (*_SHARED, self._package):
            module.install(_torch_patches)
        plans.use(self.machine.backend, _torch_patches.handlers)

    def _listen_to_children(self) -> None:
        self._children = Inbox(self.patches)
        self.patches.on_undo(functools.partial(self._children.close, counts_of))
        delivery.report_from_forks()

    def stop(self) -> None:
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
            stacklevel=5,
        )
