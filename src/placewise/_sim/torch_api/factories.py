"""Calls that make a tensor on a device of their choosing, whatever their arguments are on."""

from types import BuiltinFunctionType
from typing import Any

import torch
from torch.utils import _device

from placewise._sim.core.call import Refusal, operand_of
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import (
    HOST,
    How,
    Placement,
    home_of,
    place,
    placement_of,
    record_of,
    surroundings,
    tensors_in,
)
from placewise._sim.core.refusal import refuse, source_of
from placewise._sim.core.stand_ins import WITH_DEVICE, Handlers, TorchPatches
from placewise._sim.core.torch_private import OPERATOR_TYPES, C, unseen
from placewise._sim.dispatch import mode_stack
from placewise._sim.dispatch.calls import made_on, run, run_on
from placewise._sim.dispatch.dispatch_mode import suspended
from placewise._sim.dispatch.plans import plans

from .transfers import move, report_copy

# Their tensor arguments, if any, are read as numbers and lend no device.
_FROM_NUMBERS = """
    zeros ones full eye arange range linspace logspace rand randn randint randperm scalar_tensor
    tril_indices triu_indices fft_fftfreq fft_rfftfreq
    bartlett_window blackman_window hamming_window hann_window kaiser_window
""".split()
_LIKE_SELF = "new_zeros new_ones new_full".split()
_SPARSE = [
    f"sparse_{layout}_tensor" for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
]

handles = Handlers()


def _target(kwargs: dict[str, Any], like: Any = None) -> tuple[Placement, dict[str, Any]]:
    """Where the tensor goes, and the keywords that make it on the CPU."""
    machine = current()
    device = kwargs.get("device")
    like = kwargs.get("out", like)
    if device is not None:
        index = machine.index_of(device)
        target = Placement(index, How.MADE, user_site(), source_of(device))
        if index != HOST:
            target.how = How.MADE if as_device(device).index is not None else How.MADE_ON_CURRENT
            kwargs = {**kwargs, "device": "cpu"}
    elif isinstance(like, torch.Tensor):
        target = placement_of(like).for_result()
    else:
        index = machine.checked(None) if machine.default_on_gpu else HOST
        target = Placement(index, How.DEFAULTED, user_site())
    if kwargs.get("pin_memory"):
        if target.index != HOST:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        machine.checked(None)
        kwargs = {**kwargs, "pin_memory": False}
    return target, kwargs


def _meant_by_cpu(func: Any) -> Placement | None:
    """A guess, where an operator's `device=cpu` may be what C++ saw of a simulated GPU.

    A `__torch_dispatch__` passes such options on.
    """
    return surroundings.guess if isinstance(func, OPERATOR_TYPES) else None


def _against_out(device: Any, out: Any) -> Refusal | None:
    """`check_out_type_matches` in torch/csrc/utils/out_types.cpp."""
    operand = None if device is None or getattr(out, "is_meta", True) else operand_of("out", out)
    if operand is None or (kind := as_device(device).type) == operand.device.type:
        return None
    found = operand.device.type
    message = f"device type {kind} does not match device type of out parameter ({found})"
    return Refusal(message, [operand], fix="leave out device=, or make `out` on that device")


def _create(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: Any = None) -> Any:
    if "out" in kwargs and isinstance(func, BuiltinFunctionType):
        refuse(_against_out(kwargs.get("device"), kwargs["out"]))
    target, on_cpu = _target(kwargs, like)
    if target.index == HOST and kwargs.get("device") is not None:
        target = _meant_by_cpu(func) or target
    result = run_on(target, func, args, on_cpu)
    if kwargs.get("pin_memory") and isinstance(result, torch.Tensor):
        record_of(home_of(result)).pinned = True
    return result


handles(*_FROM_NUMBERS)(_create)


@handles(WITH_DEVICE, *_LIKE_SELF)
def _create_like(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    like: Any = args[0] if args else kwargs.get("input")
    if kwargs.get("device") is None and not kwargs.get("pin_memory"):
        with unseen():
            alone = len(tensors_in((*args, *kwargs.values()))) == 1
        if alone:
            return run(func, args, kwargs)
    if plans[func].name == "aten::_to_copy" and not _meant_by_cpu(func):
        options = {k: v for k, v in kwargs.items() if k not in ("device", "layout", "pin_memory")}
        return move(like, as_device(kwargs.get("device") or like.device), copy=True, **options)
    return _create(func, args, kwargs, like)


@handles("empty", "empty_permuted", "empty_strided", "empty_like", "new_empty", "new_empty_strided")
def _create_empty(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """No kernel writes the result, so no stream has to wait for one."""
    follows = func.__name__.startswith(("new_", "empty_like"))
    result = (_create_like if follows else _create)(func, args, kwargs)
    with unseen():
        current().mark_idle(home_of(result))
    return result


@handles("tensor", "as_tensor", "asarray", "new_tensor")
def _from_data(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch/csrc/utils/tensor_new.cpp. A tensor keeps its device, and a list of them does not."""
    name = func.__name__
    position = int(name == "new_tensor")
    key = "obj" if name == "asarray" else "data"
    if len(args) == position and key in kwargs:
        kwargs = dict(kwargs)
        args = (*args, kwargs.pop(key))
    if len(args) <= position:
        return func(*args, **kwargs)
    if name == "asarray" and type(args[0]).__name__ == "PyCapsule":  # It may name a GPU.
        args = (C._from_dlpack(args[0]), *args[1:])
    data = args[position]
    target, on_cpu = _target(kwargs, args[0])

    if isinstance(data, torch.Tensor):
        if placement_of(data).index != target.index:
            if kwargs.get("copy") is False:
                raise ValueError(
                    f"can't alias tensor from device '{data.device}' to '{target.device}'."
                )
            device = kwargs.get("device")
            data = move(data, target.device if device is None else as_device(device))
        return run_on(target, func, (*args[:position], data, *args[position + 1 :]), on_cpu)

    for element in tensors_in([data]) if current().watchers else ():
        if (index := placement_of(element).index) != HOST:
            current().watchers.waited(name, index, flagged=True)
    with suspended():
        result = func(*args, **on_cpu)
        if target.index != HOST and not home_of(result).resizable():  # It is borrowed memory.
            result = result.detach().clone().requires_grad_(result.requires_grad)
    made_on(target, result)
    if target.index != HOST:
        report_copy(result, HOST, target.index)
    elif kwargs.get("pin_memory"):
        record_of(home_of(result)).pinned = True
    return result


@handles(*_SPARSE)
def _sparse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The device is that of the values, and the indices are moved to it."""
    position = 1 if func.__name__ == "sparse_coo_tensor" else 2
    target, on_cpu = _target(kwargs, args[position] if args[position:] else kwargs.get("values"))
    is_meta = as_device(on_cpu.get("device") or "cpu").type == "meta"

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not (is_meta or value.is_meta):
            return move(value, target.device)
        return value.copy() if hasattr(value, "__array_interface__") else value

    with suspended():
        result = func(*map(moved, args), **{key: moved(value) for key, value in on_cpu.items()})
    return made_on(target, result)


def _nested_tensor(original: Any, items: Any, **kwargs: Any) -> Any:
    """It bypasses the function mode."""
    with unseen():
        target, on_cpu = _target(kwargs, next(iter(tensors_in([items])), None))
        return made_on(target, original(items, **on_cpu))


@handles("_pack_padded_sequence", "_pad_packed_sequence")
def _pack_or_pad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PackedSequence.cpp keeps the sizes on the CPU, wherever the data is."""
    data, sizes = run(func, args, kwargs)
    place(sizes, Placement(HOST, How.MADE, user_site()))
    return data, sizes


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    patches.wrap(C._nested, "nested_tensor", _nested_tensor)
    # `set_default_device` insists on the bottom of the stack. Ours goes back under it.
    for name in ("__enter__", "__exit__"):
        patches.wrap(_device.DeviceContext, name, mode_stack.call_lifted)
