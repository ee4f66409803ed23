"""Calls on fake tensors, which compilers trace with. These keep track of their own devices.

What is left to do is to give C++ the GPU's alias, and to apply the GPU's autocast.
"""

import functools
import numbers
from typing import Any

import torch

from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import is_gpu, legacy_type_name, simulated, tensors_in
from placewise._sim.core.torch_private import any_autocast, keys_kept, unseen

from . import autocast
from .plans import Plan
from .python_functions import descend

# Names for simulated GPUs that torch's C++ can hold: CPU devices with an index.
#
# A tracer gives C++ tensors that have no storage to tag, and C++ derives new devices from theirs.
# It must never see a real GPU's name, since autograd would ask for the driver and abort the
# process. So `cuda:1` goes in as `cpu:65`, and is turned back wherever a device reaches Python or a
# graph.


_FIRST = 64  # An index has seven bits, and there are at most 64 GPUs.
_CURRENT = _FIRST - 1  # for a GPU named without an index


@functools.cache
def _device(kind: str, index: int | None) -> torch.device:
    with unseen():
        return torch.device(kind) if index is None else torch.device(kind, index)


def to_alias(value: Any) -> Any:
    """A simulated GPU's alias. Any other value is returned as it is."""
    if type(value) is not torch.device or not is_gpu(value):
        return value
    return _device("cpu", _CURRENT if value.index is None else _FIRST + value.index)


def from_alias(value: Any) -> Any:
    """The GPU that an alias stands for. Any other value is returned as it is."""
    if type(value) is not torch.device or (value.index or 0) < _CURRENT or value.type != "cpu":
        return value
    return _device(simulated.device_type, None if value.index == _CURRENT else value.index - _FIRST)


# Their handlers need no values.
_HANDLED = frozenset({"device", "_parse_to", "get_device", "record_stream"})
# C++ builds the tensor on the CPU, and sees no need to move it to an alias.
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


def call(plan: Plan, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if plan.in_python:
        return descend(func, types, args, kwargs, _call_builtin)
    if plan.handler and plan.name in _HANDLED:
        return plan.handler(func, args, kwargs)
    if plan.name == "type":
        return _cast(func, *args, **kwargs)
    if plan.name == simulated.device_type:
        func, args, kwargs = _as_move(*args, **kwargs)
    if func is torch._C.TensorBase.to and args[1:] and _names_a_device(args[1]):
        args = (args[0], _resolved(args[0], as_device(args[1])), *args[2:])
    if _names_a_device(kwargs.get("device")):
        device = as_device(kwargs["device"])
        kwargs = {**kwargs, "device": _resolved(args[0], device) if plan.name == "to" else device}
    if plan.name in _FROM_DATA:
        return _from_data(func, args, kwargs)
    return _call_builtin(func, args, kwargs)


def _call_builtin(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    aliased = list(map(to_alias, args))
    keywords = {name: to_alias(value) for name, value in kwargs.items()}
    if not (any_autocast() and _any_on_gpu(args, kwargs)):
        return func(*aliased, **keywords)
    with keys_kept():
        autocast.switch_to_gpu()
        return func(*aliased, **keywords)


def _names_a_device(value: Any) -> bool:
    return isinstance(value, torch.device | str | numbers.Integral) and not isinstance(value, bool)


def _any_on_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    with unseen():
        return any(is_gpu(tensor.device) for tensor in tensors_in((*args, *kwargs.values())))


def _as_move(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`tensor.cuda()` and its like, as a call of `to`."""
    args = tensor, simulated.device_type if device is None else device
    return torch._C.TensorBase.to, args, {**options, "non_blocking": non_blocking}


def _cast(func: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.type`, whose legacy types name a device."""
    if dtype is None:
        return legacy_type_name(tensor, is_gpu(tensor.device))
    if isinstance(dtype, torch.dtype) or dtype in (torch.Tensor, "torch.Tensor"):
        return func(tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    device = as_device(current().selected() if f".{simulated.device_type}." in name else "cpu")
    moved = tensor if tensor.device.type == device.type else tensor.to(to_alias(device))
    return moved.to(getattr(torch, name.rpartition(".")[2]).dtype)


def _resolved(tensor: torch.Tensor, device: torch.device) -> torch.device:
    """A move to the current GPU copies nothing if the tensor is there."""
    if is_gpu(device) and device.index is None and tensor.device == as_device(current().selected()):
        return tensor.device
    return device


def _from_data(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None and args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if device is None or not is_gpu(device):
        return func(*args, **kwargs)
    options = {**kwargs, "device": to_alias(device)}
    requires_grad = options.pop("requires_grad", None)
    result = func(*args, **options)
    if not is_gpu(result.device):
        result = result.to(to_alias(device))
    return result.requires_grad_() if requires_grad else result
