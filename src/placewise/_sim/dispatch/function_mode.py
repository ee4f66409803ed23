"""The function mode, through which every torch call passes. Its first half is the fast path."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from placewise._sim.core.frame_tricks import calls_torch
from placewise._sim.core.frames import hide_own_frames
from placewise._sim.core.machine import current, state
from placewise._sim.core.placement import (
    ATOMS,
    HOST,
    PLAIN_TYPES,
    Placement,
    first_gpu,
    guessing,
    placement_of,
    settle,
    tensors_in,
)
from placewise._sim.core.stand_ins import WITH_DEVICE, ThreadValue, TorchPatches
from placewise._sim.core.torch_private import (
    dispatch_depth,
    faking,
    no_function_override,
    subclasses_enabled,
    unseen,
)

from . import fake_calls, mode_stack
from .calls import apply_rule, check_results, explain_failure, is_watched, run, under_autocast
from .dispatch_mode import running_mode
from .plans import Plan, follow_switches, plans
from .python_functions import descend

_deferring = ThreadValue(False)
_NUMBERS = ATOMS - {torch.dtype}  # A dtype may pick another overload, with rows of its own.


class Interceptor(TorchFunctionMode):
    @calls_torch
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            try:
                plan = plans.known[func]
            except KeyError:
                plan = plans[func]
            target: Any = None
            if (dtypes := plan.row_dtypes) is not None and not kwargs:
                try:  # `_one_gpu`, written out for the commonest arguments
                    for value in args:
                        if (kind := type(value)) is Tensor or kind is Parameter:
                            if dtypes and value.dtype in dtypes:
                                target = None
                                break
                            if target is None:
                                target = value.untyped_storage()._placewise.derived
                            elif value.untyped_storage()._placewise.name is not target.name:
                                target = False
                                break
                        elif kind is not int and kind not in _NUMBERS:
                            target = _one_gpu(args, None, dtypes, _NUMBERS) or None
                            break
                except (AttributeError, RuntimeError):
                    target = False
            elif plan.metadata_only:
                return func(*args, **kwargs) if kwargs else func(*args)
            elif plan.is_getter and type(args[0]) in PLAIN_TYPES and state.machine:
                return plan.handler(func, args, {})  # type: ignore[misc]
            waits = False
            if not target:
                if target is None and plan.unhandled:
                    target, waits = _meets_no_row(plan, args, kwargs or {})
                if not target:
                    return _intercept(plan, func, types, args, kwargs or {})
            if target.name not in state.fast and not _passes_watchers(plan, target, args, kwargs):
                return _intercept(plan, func, types, args, kwargs or {})
            if plan.is_view and not waits:  # It has its tag already, and autocast leaves it alone.
                state.operations += 1
                return func(*args, **kwargs) if kwargs else func(*args)
            if state.autocast_used and under_autocast():
                return _intercept(plan, func, types, args, kwargs or {})

            plan.last_call = state.operations = state.operations + 1
            try:
                result = func(*args, **kwargs) if kwargs else func(*args)
            except Exception as error:
                explain_failure(error, func, args, kwargs or {})
                raise
            try:
                storage = result.untyped_storage()
                is_new: bool | None = storage._placewise is None
            except (AttributeError, RuntimeError):  # It is not one dense tensor.
                is_new = False if plan.in_place else None
            if is_new:  # `settle`, written out
                storage._placewise = target
                storage._placewise_made = state.syncs
                if storage.nbytes() >= state.large:
                    current().placed(storage, target)
            elif is_new is None:
                settle(result, target)
            if waits:
                state.syncs += 1
            return result
        except BaseException as error:
            hide_own_frames(error)
            raise


_mode = Interceptor()
# C++ looks the method up twice a call. Found on the instance, it is not bound afresh each time.
vars(_mode)["__torch_function__"] = _mode.__torch_function__


def install(patches: TorchPatches) -> None:
    mode_stack.use(_mode)
    follow_switches(patches)


def _one_gpu(
    values: Iterable[Any], target: Any, dtypes: Container[Any] = (), atoms: Container[Any] = ATOMS
) -> Any:
    """Where results go, if every tensor is plain, on one GPU, and has none of `dtypes`.

    Otherwise `False`, or `None` if there has been no tensor so far.
    """
    name = target and target.name
    for value in values:
        if type(value) in PLAIN_TYPES:
            try:
                if (tag := value.untyped_storage()._placewise).name is not name:
                    if target is not None or tag.index == HOST:
                        return False
                    target, name = tag.derived, tag.name
            except (AttributeError, RuntimeError):  # It has no tag, or no storage.
                return False
            if dtypes and value.dtype in dtypes:
                return False
        elif type(value) not in atoms:
            is_sequence = type(value) is list or type(value) is tuple
            if not is_sequence or (target := _one_gpu(value, target, dtypes, atoms)) is False:
                return False
            name = target and target.name
    return target


def _meets_no_row(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Where results go, if the call is known to meet no row, and whether the host may wait."""
    if "device" in kwargs or "pin_memory" in kwargs or not (state.fast or plan.skips_watchers):
        return None, False
    values, target, waits = (*args, *kwargs.values()) if kwargs else args, None, None
    # A tensor among the keywords may be read as a number, which is a wait that the form tells of.
    if plan.all_row_dtypes is not None and not tensors_in(kwargs.values()):
        target = _one_gpu(values, None, plan.all_row_dtypes, _NUMBERS)
    if not target:
        target = _one_gpu(values, None)
        if not target or (waits := plan.fast_forms.get(plan.form_of(args, kwargs))) is None:
            return None, False
    if plan.needs.rule is not None:
        apply_rule(plan.needs.rule, args, kwargs)
    return target, bool(waits)


def _passes_watchers(plan: Plan, target: Placement, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether a call on a watched GPU is fast all the same. If so, the watchers are told of it."""
    if not plan.skips_watchers or target.index == HOST or target.name not in state.ready:
        return False
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if running_mode() or is_watched(plan, tensors):
        return False
    current().watchers.calling(plan.name, tensors)
    return True


def _intercept(
    plan: Plan, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if state.machine is None:  # A thread may outlive its simulation.
        return func(*args, **kwargs)
    if plan.name == "item" and _is_unwatched_on_host(args[0]):  # An optimizer's counts of steps.
        return func(*args)
    # A fake tensor enters its mode by itself, after we have been asked.
    if (dispatch_depth() and faking()) or FakeTensor in map(type, args):
        return fake_calls.call(plan, func, types, args, kwargs)
    for kind in types:
        overrides = kind not in PLAIN_TYPES and kind.__torch_function__ is not no_function_override
        if overrides and subclasses_enabled():
            return _defer(func, args, kwargs)
    if plan.in_python:
        return descend(func, types, args, kwargs)
    handler = plan.handler or run
    if handler is run and kwargs and (kwargs.get("device") is not None or kwargs.get("pin_memory")):
        handler = plans.handlers[WITH_DEVICE]
    result = handler(func, args, kwargs)
    if plans.backend.checks_results:
        check_results(result, args, kwargs)
    return result


def _is_unwatched_on_host(tensor: Any) -> bool:
    try:
        if type(tensor) not in PLAIN_TYPES or tensor.untyped_storage()._placewise.index != HOST:
            return False
    except (AttributeError, RuntimeError):  # It has no tag, or no storage.
        return False
    return bool(state.fast) or not (running_mode() or current().watchers.needs_operators([tensor]))


def _defer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Let an argument's `__torch_function__` go first, and see the calls that it makes.

    Declining would do that, but one that turns modes off would then return untagged results. So
    the call is made again, and declined the second time.
    """
    if _deferring.value:
        _deferring.value = False
        return NotImplemented
    with unseen():
        source = first_gpu(map(placement_of, tensors_in((args, list(kwargs.values())))))
    with guessing(source), mode_stack.seen(), _deferring.set(True):
        result = func(*args, **kwargs)
    if source is not None:
        with unseen():
            settle(result, source.derived)
    return result
