"""The function mode, through which every torch call passes. Its first half is the fast path."""

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import modes
from .calls import run
from .descent import descend
from .frames import hide_own_frames
from .kernels import cpu_lacks_kernel
from .machine import state
from .placement import ATOMS, PLAIN_TYPES, first_gpu, guessing, placement_of, settle, tensors_in
from .plans import WITH_DEVICE, handler_for, plans
from .torch_private import any_autocast, faking, no_function_override, subclasses_enabled, unseen

_Tensor = torch.Tensor


class Interceptor(TorchFunctionMode, modes.Ours):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            plan = plans[func]
            if plan.blind:
                return func(*args, **kwargs) if kwargs else func(*args)
            if not (plan.simple and state.fast_gpus) or kwargs or any_autocast():
                return _intercept(func, types, args, kwargs or {})

            # Plain tensors, all on one GPU: run the call and tag what it made.
            placement: Any = None
            try:
                for argument in args:
                    if type(argument) in PLAIN_TYPES:
                        tag = argument.untyped_storage()._placewise
                        if placement is None:
                            placement = tag.derived
                            if plan.exact_dtypes and argument.dtype in plan.exact_dtypes:
                                break
                        elif tag.index != placement.index:
                            break
                    elif type(argument) not in ATOMS:
                        break
                else:
                    if 0 <= placement.index < state.fast_gpus:
                        tag = placement
                        placement = _ONE_GPU
            except (AttributeError, RuntimeError):  # No tensor, no tag or no storage.
                pass
            if placement is not _ONE_GPU:
                return _intercept(func, types, args, {})
            state.operations += 1
            try:
                result = func(*args)
            except RuntimeError as error:
                if not cpu_lacks_kernel(error):
                    raise
                result = _FAILED
            if result is _FAILED:
                return run(func, args, {})
            if type(result) is _Tensor:
                try:
                    storage: Any = result.untyped_storage()
                    if storage._placewise is None:
                        storage._placewise = tag
                    return result
                except RuntimeError:
                    pass
            settle(result, tag)
            return result
        except BaseException as error:
            hide_own_frames(error)
            raise


_ONE_GPU, _FAILED = object(), object()
modes.use(Interceptor())


class _Deferral(threading.local):
    pending = False


_deferral = _Deferral()


def _intercept(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if state.machine is None or faking():  # A thread may outlive its simulation.
        return func(*args, **kwargs)
    if types and subclasses_enabled() and any(map(_overrides_functions, types)):
        return _defer(func, args, kwargs)
    plan = plans[func]
    if plan.handler:
        return plan.handler(func, args, kwargs)
    if plan.in_python:
        return descend(func, types, args, kwargs)
    if kwargs and (kwargs.get("device") is not None or kwargs.get("pin_memory")):
        return handler_for(WITH_DEVICE)(func, args, kwargs)
    return run(func, args, kwargs)


def _overrides_functions(kind: Any) -> bool:
    return kind is not _Tensor and kind.__torch_function__ is not no_function_override


def _defer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Let an argument's `__torch_function__` go first, and see the calls that it makes.

    Declining would do that, but one that turns modes off would then return untagged results. So
    the call is made again, and declined the second time.
    """
    if _deferral.pending:
        _deferral.pending = False
        return NotImplemented
    with unseen():
        source = first_gpu(map(placement_of, tensors_in((args, list(kwargs.values())))))
    try:
        with guessing(source), modes.seen():
            _deferral.pending = True
            result = func(*args, **kwargs)
    finally:
        _deferral.pending = False
    if source is not None:
        with unseen():
            settle(result, source.derived)
    return result
