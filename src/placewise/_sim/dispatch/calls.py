"""Running one builtin call: find its device, choose the fast or the exact path, tag the results."""

import enum
import functools
import inspect
import re
from typing import Any

import torch

from placewise._sim.core.backend import Failure, Fault
from placewise._sim.core.call import Operand, Refusal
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
from placewise._sim.core.torch_private import C, any_autocast, dispatch_depth, keys_kept, unseen

from . import autocast, cpu_kernels, rng
from .dispatch_mode import exactly, suspended
from .plans import Plan, plans

_HOST_REQUEST = re.compile(r"DefaultCPUAllocator: .* you tried to allocate (\d+) bytes")


class _Path(enum.IntEnum):
    DIRECT = enum.auto()
    EXACT = enum.auto()  # under the dispatch mode, which sees each operator
    JUDGED = enum.auto()  # and compares its devices


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call whose results are on the device of its tensors."""
    machine = current()
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not tensors:
        index = machine.checked(None) if machine.default_on_gpu else HOST
        return run_on(Placement(index, How.DEFAULTED, user_site()), func, args, kwargs)
    plan = plans[func]
    with unseen():
        placements = list(map(placement_of, tensors))
        if machine.watchers:
            machine.watchers.calling(plan.name, tensors)
        source = first_gpu(placements)
        if source is None:
            pairs = zip(tensors, placements, strict=True)  # A wrapper is asked nothing, as below.
            source = next((p for t, p in pairs if is_wrapper(t) or t.dim()), None)
            target, path = (source or placements[0]).for_result(), _Path.DIRECT
            if machine.watchers and machine.watchers.needs_operators(tensors):
                path = _Path.EXACT
        else:
            mixed = False
            for tensor, placement in zip(tensors, placements, strict=True):
                if placement.name not in state.ready:
                    _require_present(machine, tensor, placement)
                mixed |= placement.index != source.index
            if plan.rule:
                apply_rule(plan.rule, args, kwargs)
            target, path = source.derived, _path_within_a_gpu(plan, tensors)
            if mixed and plan.needs.follows_first:
                target = placements[0].for_result()
            elif mixed and (
                "out" in kwargs or not _is_scalar_arithmetic(plan, tensors, placements)
            ):
                path = _Path.JUDGED
    return _execute(plan, target, path, func, args, kwargs)


def run_on(target: Placement, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call whose results go to `target`, wherever its tensors are."""
    plan = plans[func]
    exact = target.index != HOST and plan.exact
    if current().watchers and not exact:  # A GPU tensor that is read as a number is a wait.
        with unseen():
            exact = first_gpu(map(placement_of, tensors_in((*args, *kwargs.values())))) is not None
    return _execute(plan, target, _Path.EXACT if exact else _Path.DIRECT, func, args, kwargs)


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


def _path_within_a_gpu(plan: Plan, tensors: list[torch.Tensor]) -> _Path:
    exact = plan.exact or _any_unusual(tensors)
    exact = exact or (tensors[0].dtype in plan.exact_dtypes and plan.suspects(tensors))
    if exact or (plan.needs.nondeterministic and C._get_deterministic_algorithms()):
        return _Path.EXACT
    return _Path.DIRECT


def _execute(plan: Plan, target: Placement, path: _Path, func: Any, args: Any, kwargs: Any) -> Any:
    if plan.random or "generator" in kwargs:
        refuse(rng.check_generator(plan.name, target, args, kwargs))
    if target.index == HOST:
        return _call(plan, target, path, func, args, kwargs)
    state.operations += 1
    if current().watchers and not _is_quiet(plan, args, kwargs):
        path = max(path, _Path.EXACT)
    try:
        if not (state.autocast_used and under_autocast()):
            return _call(plan, target, path, func, args, kwargs)
        with keys_kept():
            autocast.switch_to_gpu()
            if plan.heavy and autocast.is_on():
                path = max(path, _Path.EXACT)
            return _call(plan, target, path, func, args, kwargs)
    except Exception as error:
        return after_failure(error, target, func, args, kwargs)


def under_autocast() -> bool:
    """torch's own answer leaves out some devices."""
    return bool(any_autocast()) or autocast.is_on()


def after_failure(error: Exception, target: Placement, func: Any, args: Any, kwargs: Any) -> Any:
    """The CPU may lack a kernel that the GPU has, or word an error in another way."""
    plan = plans[func]
    if not tensors_in((*args, *kwargs.values())):
        _require_room(error, target)

    def retry(*args: Any, **kwargs: Any) -> Any:
        return _call(plan, target, _Path.EXACT, func, args, kwargs)

    failure = Failure(error, plan.name.removeprefix("aten::"), args, kwargs, retry)
    result = plans.backend.after_failure(failure) if raised_by_kernel(error) else NotImplemented
    if result is NotImplemented:
        try:
            raise error
        finally:
            del error, failure  # Or the traceback would hold itself, and the program's tensors.
    settle(result, target)
    return result


def _require_room(error: Exception, target: Placement) -> None:
    """Even where memory is not followed, a new tensor that is larger than the GPU cannot be made.

    Only a factory's request is known to be the GPU's too: the CPU's kernels have temporaries.
    """
    request, capacity = _HOST_REQUEST.search(str(error)), current().options.memory
    if request and int(request[1]) > capacity:
        raise plans.backend.allocator(capacity).out_of_memory(
            int(request[1]), target.index
        ) from None


def _is_quiet(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A view's size or index may be a GPU tensor, which is a wait."""
    if not plan.quiet:
        return False
    if plan.name.startswith("_foreach_"):
        with unseen():
            return not current().watchers.needs_operators(tensors_in(args))
    return not tensors_in((*args[1:], *kwargs.values()))


@calls_torch
def _call(plan: Plan, target: Placement, path: _Path, func: Any, args: Any, kwargs: Any) -> Any:
    if path is not _Path.DIRECT:
        with exactly(target, judging=path is _Path.JUDGED):
            result = func(*args, **kwargs)
        if plan.exact_dtypes:
            cpu_kernels.note_half_graph(result)
    elif plan.random:
        with suspended(), rng.drawing(target.index):
            result = func(*args, **kwargs)
    elif dispatch_depth():  # In a watched backward, whose mode would take a CPU call for a GPU's.
        with suspended():
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    with unseen():
        settle(result, target)
    return result


def _is_scalar_arithmetic(plan: Plan, tensors: list[torch.Tensor], tags: list[Placement]) -> bool:
    """A GPU tensor and a CPU scalar, the commonest call that spans devices."""
    if not plan.needs.takes_cpu_scalar or len(tensors) != 2:
        return False
    if tags[1].index == HOST:
        return tensors[1].dim() == 0 and plan.name != "rsub"
    in_place = plan.name.endswith("_") and plan.name != "__eq__"
    return tags[0].index == HOST and tensors[0].dim() == 0 and not in_place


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
