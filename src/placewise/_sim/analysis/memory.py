"""Counting what a program would hold on real GPUs, and what it holds it for.

Every run counts large tensors as they are tagged (`Machine.placed`), which is a lower bound. The
counter here sees every operator. It starts with a recorded run, or when a program asks.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from placewise._report.rows import Memory, Use
from placewise._sim.core.call import Call
from placewise._sim.core.events import Watcher
from placewise._sim.core.live_storages import Allocations, LiveStorages
from placewise._sim.core.machine import Machine, Queue, state
from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    How,
    Placement,
    home_of,
    parts_of,
    place,
    tag_of,
    tensors_in,
)
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import unseen
from placewise._sim.dispatch.plans import plans


class _Thread(threading.local):
    needs: Allocations | None = None  # of the operator that this thread is in
    results = 0  # how many of its results have been placed
    backwards = 0
    stepping = False


class MemoryCounter(Watcher):
    """A part of the machine."""

    def __init__(self, machine: Machine) -> None:
        self.missed_work = False  # The program computed before the count was exact.
        self.answered_low = False  # It was then told a peak, which leaves that work out.
        self._machine = machine
        self._kernels = machine.backend.kernel_memory
        self._thread = _Thread()
        self._uses = _Uses(machine, self._thread)
        self._is_peak_low = False
        self._without_workspace = state.operations  # when there last was none
        self._syncs: int | None = None  # `state.syncs`, once `record_stream` has been called
        # Each stream has one for each thread. `None` is autograd's own thread.
        self._workspaces: dict[Queue, dict[threading.Thread | None, object]] = {}
        self._unclaimed: dict[int, list[object]] = {}  # by GPU: those of work that was missed

    @property
    def _memory(self) -> LiveStorages:
        return self._machine.memory

    def start(self, patches: TorchPatches) -> None:
        if self._machine.options.record:
            self._watch()
            self._uses.install(patches)

    def asked(self, index: int) -> AbstractContextManager[Any]:
        """A GPU's allocator, for a program that asks about memory or sets a limit."""
        self.count_exactly()
        return self._memory.allocator(index)

    def count_exactly(self) -> None:
        """Watch from now on, and catch up with what the fast path has left behind."""
        machine = self._machine
        if self._memory.exact or machine.forked:
            return
        self._watch()
        operators = plans.operators_since(self._without_workspace)
        multiplied = not self._kernels.with_workspace.isdisjoint(operators)
        self.missed_work = self._is_peak_low = multiplied or bool(machine.backwards)
        with contextlib.suppress(torch.OutOfMemoryError):  # The next allocation will say so.
            machine.all_made()
            machine.count_small_storages()
            if machine.backwards:
                _place_gradients(machine)
            for index in sorted(machine.contexts) if multiplied else ():
                count = 2 if machine.backwards else 1
                self._unclaimed[index] = [self._new_workspace(index) for _ in range(count)]

    def peak_read(self) -> None:
        self.answered_low |= self._is_peak_low

    def peak_reset(self) -> None:
        self._is_peak_low = False

    def free_workspaces(self) -> None:
        self._without_workspace = state.operations
        self._workspaces.clear()
        self._unclaimed.clear()

    def rows(self, rank: int | None) -> list[Memory]:
        """One for each GPU that was asked for any memory."""
        machine, rows = self._machine, []
        if machine.options.record:
            self._uses.update()
        elif not self._memory.exact:
            with contextlib.suppress(RuntimeError):  # It is counted as a failure.
                machine.count_small_storages()
        for index, past in enumerate(self._memory.timelines):
            if not (past.peak_allocated or past.failures):
                continue
            allocator, (allocated, reserved) = self._memory.allocator_of(index), past.curves()
            row = Memory(
                gpu=machine.visible()[index],
                rank=rank,
                capacity=machine.options.memory,
                peak_allocated=past.peak_allocated,
                peak_reserved=past.peak_reserved,
                out_of_memory=past.failures,
                at_peak=past.at_peak(),
                stride=past.stride,
                allocated=allocated,
                reserved=reserved,
                by_use=past.by_use() if machine.options.record else {},
                exact=self._memory.exact and not self.missed_work,
                outside=allocator.outside,
                limit=allocator.limit,
                needed=past.peak_needed,
                workspace=[max(it - past.peak_allocated, 0) for it in past.with_workspace],
            )
            rows.append(row)
        return rows

    def _watch(self) -> None:
        self._memory.exact = True
        self._machine.watch(self)

    # Events

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        """A tensor from an earlier simulation counts from its first use."""
        memory = self._machine.memory
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES:
                continue
            use = memory.use_of(home := home_of(tensor))
            if use is None and (tag := home._placewise) and isinstance(home, torch.UntypedStorage):
                memory.enter(home, tag.index)
            # FSDP's whole parameters are in a module only for a while.
            if type(tensor) is nn.Parameter and use is not Use.PARAMETERS:
                memory.assign(home, Use.PARAMETERS)

    def operating(self, call: Call, tensors: list[torch.Tensor]) -> None:
        thread = self._thread
        thread.needs = needs = self._kernels.allocations(call, tensors)
        if needs is not None:
            thread.results = 0
            self._memory.require(needs.least, call.index)

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        memory, thread, index = self._machine.memory, self._thread, placement.index
        if self._syncs is not None and self._syncs != state.syncs:
            self._streams_finished()
        is_computed = placement.how is How.COMPUTED
        # With gradients enabled, backward is computing activations again.
        is_forward = not thread.stepping and (not thread.backwards or torch.is_grad_enabled())
        use = Use.ACTIVATIONS if is_computed and is_forward else Use.OTHER
        if (needs := thread.needs) is not None and is_computed:
            weight = needs.results[thread.results] if thread.results < len(needs.results) else None
            thread.results += 1
            memory.enter(storage, index, use, weight, late=needs.in_place)
        else:
            memory.enter(storage, index, use)
            if not is_computed and memory.use_of(storage) is Use.ACTIVATIONS:
                memory.assign(storage, Use.OTHER)  # A factory's result was a guess at first.

    def operated(self, call: Call, result: Any) -> None:
        thread, signature, index = self._thread, call.signature, call.index
        needs, thread.needs = thread.needs, None
        if signature.outputs and (signature.outputs[0] != "self" or _may_grow(signature.operator)):
            for tensor in tensors_in([result]):
                if (tag := tag_of(tensor)) is not None:
                    place(tensor, tag)  # Its storage may have a new size.
        if index == HOST:
            return
        if signature.name in self._kernels.with_workspace:
            self._take_workspace(index, None if thread.backwards else threading.current_thread())
        if needs is not None:
            memory = self._memory
            temporaries = [memory.take(size, index) for size in needs.temporaries]
            if needs.optional:
                memory.note_optional(needs.optional, index)
            del temporaries

    def stream_recorded(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        self._syncs = self._syncs or state.syncs
        self._memory.share(home_of(tensor), stream.stream_id)

    def backward_began(self) -> None:
        self._thread.backwards += 1
        self._thread.stepping = False  # A step that raises has no end.

    def backward_ended(self) -> None:
        self._thread.backwards = max(self._thread.backwards - 1, 0)
        self._uses.update_modules()

    def _streams_finished(self) -> None:
        self._syncs = state.syncs
        for index in self._machine.contexts:
            with self._memory.allocator(index) as allocator:
                allocator.streams_finished()

    def _take_workspace(self, index: int, thread: threading.Thread | None) -> None:
        """A thread that has ended leaves its workspace to the next."""
        taken = self._workspaces.setdefault(self._machine.queue(index), {})
        if thread in taken:
            return
        ended = [other for other in list(taken) if thread and other and not other.is_alive()]
        spare = [taken.pop(ended[0], None)] if ended else self._unclaimed.get(index)
        workspace = spare.pop() if spare else self._new_workspace(index)
        if self._memory.use_of(workspace):  # A step of a fused kernel gets none.
            taken[thread] = workspace

    def _new_workspace(self, index: int) -> object:
        line = self._kernels.workspace_name, 0
        return self._memory.take(self._kernels.workspace_size(), index, line)


@functools.cache
def _may_grow(operator: Any) -> bool:
    """Whether an operator may give its first argument a new or a larger storage."""
    return torch.Tag.inplace_view in operator.tags


def _place_gradients(machine: Machine) -> None:
    """A backward that nobody watched left its gradients without a tag."""
    with unseen():
        for leaf in gc.get_objects():
            kind = type(leaf)  # Not all types hash, so `PLAIN_TYPES` will not do.
            is_plain = kind is torch.Tensor or kind is nn.Parameter
            if not is_plain or not leaf.is_leaf or leaf.grad is None:
                continue
            tag = tag_of(leaf)
            if tag and tag_of(leaf.grad) is None and machine.memory.use_of(home_of(leaf)):
                place(leaf.grad, tag.as_guess())
                machine.mark_idle(home_of(leaf.grad))


class _Uses:
    """What each tensor is for. That often shows only later, as when a result becomes a gradient.

    A weak reference to a parameter would stop `swap_tensors`, so modules and optimizers are
    remembered instead.
    """

    def __init__(self, machine: Machine, thread: _Thread) -> None:
        self._machine = machine
        self._thread = thread
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        self._optimizers = weakref.WeakValueDictionary[int, torch.optim.Optimizer]()

    def install(self, patches: TorchPatches) -> None:
        patches.wrap(nn.Module, "_apply", self._apply)
        for handle in (
            nn.modules.module.register_module_parameter_registration_hook(self._registered),
            optimizers.register_optimizer_step_pre_hook(self._before_step),
            optimizers.register_optimizer_step_post_hook(self._after_step),
        ):
            patches.on_undo(handle.remove)

    def update(self) -> None:
        self.update_modules()
        for optimizer in list(self._optimizers.values()):
            self._optimizer(optimizer)

    def update_modules(self) -> None:
        self._parameters(p for it in list(self._modules.values()) for p in _own_parameters(it))

    def _apply(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._modules[id(module)] = module
        try:
            return original(module, *args, **kwargs)
        finally:
            self._parameters(_own_parameters(module))

    def _registered(self, module: nn.Module, name: str, parameter: Any) -> None:
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module
            self._parameters([parameter])

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._thread.stepping = True
            self._optimizers[id(optimizer)] = optimizer

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._thread.stepping = False
            self._optimizer(optimizer)

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._parameters(p for group in optimizer.param_groups for p in group["params"])
        with unseen():
            for entries in list(optimizer.state.values()):
                for tensor in tensors_in(entries.values()) if isinstance(entries, dict) else ():
                    self._tensor(tensor, Use.OPTIMIZER_STATE)

    def _parameters(self, parameters: Iterable[Any]) -> None:
        with unseen():
            for parameter in parameters:
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    self._tensor(parameter, Use.PARAMETERS)
                    if parameter.is_leaf and parameter.grad is not None:
                        self._tensor(parameter.grad, Use.GRADIENTS)

    def _tensor(self, tensor: torch.Tensor, use: Use) -> None:
        if type(tensor) not in PLAIN_TYPES:
            for part in parts_of(tensor):
                self._tensor(part, use)
        self._machine.memory.assign(home_of(tensor), use)


def _own_parameters(module: nn.Module) -> list[Any]:
    return list(vars(module).get("_parameters", {}).values())
