"""Running one builtin call: find its device, choose the fast or the exact path, tag the results."""

import functools
import inspect
import re
from typing import Any

import torch

from placewise._sim.core.backend import Fault
from placewise._sim.core.call import Call, Operand, Refusal
from placewise._sim.core.frame_tricks import calls_torch
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import Machine, current, state
from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    How,
    Placement,
    first_gpu,
    is_gpu,
    is_wrapper,
    placement_of,
    settle,
    tag_of,
    tensors_in,
)
from placewise._sim.core.refusal import raised_by_kernel, refuse
from placewise._sim.core.schema import signature_of
from placewise._sim.core.torch_private import (
    C,
    Operator,
    any_autocast,
    dispatch_depth,
    keys_kept,
    unseen,
)

from . import autocast, cpu_kernels, rng
from .dispatch_mode import exactly, suspended
from .plans import Plan, plans

_HOST_REQUEST = re.compile(r"DefaultCPUAllocator: .* you tried to allocate (\d+) bytes")


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call whose results are on the device of its tensors."""
    machine = current()
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not tensors:
        index = machine.checked(None) if machine.default_on_gpu else HOST
        return run_on(Placement(index, How.DEFAULTED, user_site()), func, args, kwargs)
    plan = plans[func]
    devices: list[Placement] = []  # those of a call that spans several, which are to be judged
    with unseen():
        placements = list(map(placement_of, tensors))
        if machine.watchers:
            machine.watchers.calling(plan.name, tensors)
        source = first_gpu(placements)
        if source is None:
            pairs = zip(tensors, placements, strict=True)  # A wrapper is asked nothing, as below.
            source = next((p for t, p in pairs if is_wrapper(t) or t.dim()), None)
            target = (source or placements[0]).for_result()
        else:
            target, mixed = source.derived, False
            for tensor, placement in zip(tensors, placements, strict=True):
                if placement.name not in state.ready:
                    _require_present(machine, tensor, placement)
                mixed |= placement.index != source.index
            if plan.needs.rule:
                apply_rule(plan.needs.rule, args, kwargs)
            if mixed and plan.needs.follows_first:
                target = placements[0].for_result()
            elif mixed:
                devices = placements
        on_host = target.index == HOST
        exact = on_host and bool(machine.watchers) and machine.watchers.needs_operators(tensors)
    if on_host:
        return _run_on_host(plan, target, func, args, kwargs, exact)
    return _run_on_gpu(plan, target, func, args, kwargs, tensors, devices)


def run_on(target: Placement, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call whose results go to `target`, wherever its tensors are."""
    tensors = tensors_in((*args, *kwargs.values()))
    if target.index != HOST:
        return _run_on_gpu(plans[func], target, func, args, kwargs, tensors, [])
    with unseen():  # A GPU tensor that is read as a number is a wait.
        exact = first_gpu(map(placement_of, tensors)) is not None
    return _run_on_host(plans[func], target, func, args, kwargs, exact)


@calls_torch
def run_operator(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run an aten operator that a handler chose, for dense tensors that it found on one GPU.

    The call is known in full, so unless a row computes it, its rows need no dispatch mode.
    """
    if current().watchers or dispatch_depth() or (state.autocast_used and under_autocast()):
        return run(operator, args, kwargs)
    tensors = tensors_in(args)
    target = require_present(tensors[0]).derived
    call = Call(signature_of(operator), args, kwargs, target.index)
    rows = cpu_kernels.rows_met(call, tensors)
    if any(row.compute or row.backward for row in rows):
        return run(operator, args, kwargs)
    for row in rows:
        refuse(row.check and row.check(call))
    state.operations += 1
    result = cpu_kernels.run(call, tensors, rows)
    settle(result, target)
    return result


def check_results(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Only what the program gets is checked: the CPU's kernels have temporaries of their own."""
    with unseen():
        given, results = (
            [t for t in tensors_in(values) if (tag := tag_of(t)) and tag.index != HOST]
            for values in ((*args, *kwargs.values()), [result])
        )
        for tensor in results:
            refuse(plans.backend.check_result(tensor, given))


def made_on(target: Placement, result: Any) -> Any:
    """Account for a call that has been run by other means."""
    state.operations += target.index != HOST
    settle(result, target)
    return result


def _any_unusual(tensors: list[torch.Tensor]) -> bool:
    for tensor in tensors:
        # A wrapper is not asked for its layout, which would run its `__torch_dispatch__`.
        wraps = type(tensor) not in PLAIN_TYPES and is_wrapper(tensor)
        if wraps or tensor.layout is not torch.strided:
            return True
    return False


def under_autocast() -> bool:
    """torch's own answer leaves out some devices."""
    return bool(any_autocast()) or autocast.is_on()


@calls_torch
def _run_on_host(
    plan: Plan, target: Placement, func: Any, args: Any, kwargs: Any, exact: bool
) -> Any:
    if plan.random or "generator" in kwargs:
        refuse(rng.check_generator(plan.name, target, args, kwargs))
    if exact or dispatch_depth():  # A watched backward's mode would take a CPU call for a GPU's.
        with exactly(target, judging=False) if exact else suspended():
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    with unseen():
        settle(result, target)
    return result


def _run_on_gpu(
    plan: Plan,
    target: Placement,
    func: Any,
    args: Any,
    kwargs: Any,
    tensors: list[torch.Tensor],
    devices: list[Placement],
) -> Any:
    if plan.random or "generator" in kwargs:
        refuse(rng.check_generator(plan.name, target, args, kwargs))
    plan.last_call = state.operations = state.operations + 1
    casting = state.autocast_used and under_autocast()
    form = None
    with unseen():
        watched = current().watchers and is_watched(plan, tensors)
        unusual = _any_unusual(tensors)
        if not (watched or plan.exact or unusual or any(p.guessed for p in devices)):
            form = plan.form_of(args, kwargs, sized=bool(devices))
    if form is not None and (casting or devices):
        lower = casting and autocast.is_on() and autocast.lower_precision()
        form = form, lower, *[placement.index for placement in devices]
    try:
        if not casting:
            return _call(plan, target, func, args, kwargs, form, bool(devices))
        with keys_kept():
            autocast.switch_to_gpu()
            return _call(plan, target, func, args, kwargs, form, bool(devices))
    except Exception as error:
        if not tensors:
            _require_room(error, target)
        explain_failure(error, func, args, kwargs)
        raise
    finally:
        state.syncs += unusual  # A sparse operator may wait for the size of its result.


@calls_torch
def _call(
    plan: Plan, target: Placement, func: Any, args: Any, kwargs: Any, form: Any, judging: bool
) -> Any:
    if (waits := plan.fast_forms.get(form)) is not None:
        with suspended():
            result = func(*args, **kwargs)
        with unseen():
            settle(result, target)
        state.syncs += waits
        return result
    with exactly(target, judging, plan.operators) as mode:
        result = func(*args, **kwargs)
    with unseen():
        settle(result, target)
        if mode.needed_in_backward:
            cpu_kernels.watch_backward_of(result)
        if form is not None and not (mode.needed or target.guessed or _is_undispatched()):
            results = tensors_in([result]) if judging else ()
            if all(placement_of(tensor).index == target.index for tensor in results):
                plan.fast_forms[form] = mode.waited
    return result


def _is_undispatched() -> bool:
    """Under `no_dispatch()` the mode sees no operator, and so has learned nothing."""
    return bool(C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.Python))


def explain_failure(error: Exception, func: Any, args: Any, kwargs: Any) -> None:
    """The GPU may fail in another way than the CPU's kernel did."""
    plan = plans[func]
    if raised_by_kernel(error) and not plan.in_python:
        plans.backend.explain_failure(error, plan.operators, lambda: func(*args, **kwargs))


def _require_room(error: Exception, target: Placement) -> None:
    """Even where memory is not followed, a new tensor that is larger than the GPU cannot be made.

    Only a factory's request is known to be the GPU's too: the CPU's kernels have temporaries.
    """
    request, capacity = _HOST_REQUEST.search(str(error)), current().options.memory
    if request and int(request[1]) > capacity:
        raise plans.backend.allocator(capacity).out_of_memory(
            int(request[1]), target.index
        ) from None


def is_watched(plan: Plan, tensors: list[torch.Tensor]) -> bool:
    """Whether the machine's watchers must see the operators of this call on a GPU."""
    if plan.is_view:
        return len(tensors) > 1  # A view's size or index may be a GPU tensor, which is a wait.
    return not plan.skips_watchers or current().watchers.needs_operators(tensors)


def apply_rule(rule: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A rule passes over a spelling of the call that it does not know, but hides no fault."""
    if _binds(rule, len(args), *kwargs):
        refuse(rule(*args, **kwargs) or None)


@functools.cache
def _binds(rule: Any, positionals: int, *keywords: str) -> bool:
    try:
        inspect.signature(rule).bind(*range(positionals), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _require_present(machine: Machine, tensor: torch.Tensor, placement: Placement) -> None:
    """A tensor keeps its GPU from an earlier simulation, or from the parent of a fork."""
    if placement.unreadable:
        refuse(Refusal(placement.unreadable, misplaced=False))
    if machine.forked:
        raise machine.backend.device_error(Fault.FORKED, placement.index, machine.count())
    if placement.index >= machine.count() or not is_gpu(placement.device):
        message = (
            f"this tensor is on {placement.device} from another simulation, and the present one "
            f"has {machine.count()} GPU(s) of type {machine.backend.device_type}"
        )
        fix = "simulate that GPU, or move the tensor to the CPU before its simulation ends"
        refuse(Refusal(message, [Operand("tensor", tensor, placement)], fix=fix, misplaced=False))
    machine.checked(placement.index)


def require_present(tensor: torch.Tensor) -> Placement:
    """The placement of a tensor that is about to be read."""
    placement = placement_of(tensor)
    if placement.name not in state.ready:
        _require_present(current(), tensor, placement)
    return placement
