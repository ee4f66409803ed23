"""`torch.FloatTensor`, `torch.cuda.LongTensor` and their like, `Tensor.type` and `Tensor.new`.

The rules are those of torch/csrc/utils/tensor_new.cpp.
"""

import functools
from typing import Any

import torch

from placewise._sim.core.call import Refusal, by_name, operands_of
from placewise._sim.core.frames import hide_own_frames, user_site
from placewise._sim.core.machine import as_device, current, state
from placewise._sim.core.placement import (
    HOST,
    How,
    Placement,
    device_at,
    home_of,
    is_gpu,
    legacy_type_name,
    place,
    placement_of,
    simulated,
    tag_of,
)
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch.calls import made_on, run
from placewise._sim.dispatch.dispatch_mode import suspended

from .transfers import move, report_copy

_REAL_TYPES: dict[str, Any] = {
    f"{kind.__module__}.{kind.__name__}": kind for kind in torch._tensor_classes
}
_RealType = type(torch.FloatTensor)

handles = Handlers()


def _device_type(real: Any) -> str:
    return str(real.__module__.removesuffix(".sparse").partition(".")[2] or "cpu")


def _on_gpu(real: Any) -> bool:
    return _device_type(real) == simulated.device_type


def _is_present(real: Any) -> bool:
    """The types of a device that is not simulated are left to torch."""
    return _device_type(real) in ("cpu", simulated.device_type)


class _LegacyType(type):
    """The metaclass of the stand-ins. The real types are final and see every tensor on the CPU."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        try:
            if state.machine is None:
                return cls.real(*args, **kwargs)
            index = current().checked(None) if _on_gpu(cls.real) else HOST
            with unseen():
                return _construct(_on_cpu(cls.real), index, args, kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def __instancecheck__(cls, value: Any) -> bool:
        if state.machine is None or not isinstance(value, torch.Tensor):
            return isinstance(value, cls.real)
        with unseen():
            same_device = value.device.type == _device_type(cls.real)
            return same_device and isinstance(value, _on_cpu(cls.real))

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or kind is cls.real

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


@functools.cache
def _stand_in(real: Any) -> type:
    return _LegacyType(real.__name__, (), {"real": real, "__module__": real.__module__})


def _real_type(kind: Any) -> Any:
    """The real legacy type that a name, a stand-in or a real type means, or `None`."""
    real = _REAL_TYPES.get(kind) if isinstance(kind, str) else getattr(kind, "real", kind)
    return real if isinstance(real, _RealType) and _is_present(real) else None


def _type_name(on_gpu: bool) -> str:
    return simulated.device_type if on_gpu else "cpu"


def _on_cpu(real: Any) -> Any:
    return _REAL_TYPES[f"{real.__module__.replace(f'.{_device_type(real)}', '')}.{real.__name__}"]


def _construct(make: Any, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a CPU constructor as if it were that of GPU `index`."""
    kind = _type_name(index != HOST)
    kwargs = dict(kwargs)
    if (named := kwargs.pop("device", None)) is not None:
        device = as_device(named)
        if device.type != kind:
            message = (
                f"legacy constructor expects device type: {kind} but device type: {device.type} "
                "was passed"
            )
            refuse(Refusal(message, fix="use torch.tensor(data, dtype=..., device=...)"))
        index = current().index_of(device)
    given = args[0] if args else None
    if isinstance(given, torch.Tensor) and len(args) == 1 and given.device.type != kind:
        try:  # C++ objects to the meta device in the same words.
            make(torch.empty(0, dtype=given.dtype, device="meta"))
        except TypeError as error:
            text = str(error).replace("device=cpu", f"device={device_at(index)}")
        message = text.replace("device=meta", f"device={given.device}")
        refuse(Refusal(message, operands_of("data", given), TypeError))
    with suspended():
        result = make(*args, **kwargs)
        if index != HOST and result.layout == torch.strided and not home_of(result).resizable():
            result = result.clone()  # It was borrowed from an array.
    made_on(Placement(index, How.WRAPPED if index == HOST else How.MADE, user_site()), result)
    if index != HOST and isinstance(given, list | tuple) and not isinstance(given, torch.Size):
        report_copy(result, HOST, index)
    return result


def _initialise(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(...)` bypasses the function mode."""
    if type(tensor) is torch.Tensor:
        machine = current()
        with unseen():
            if tag_of(tensor) is None:
                index = machine.checked(None) if machine.default_on_gpu else HOST
                place(tensor, Placement(index, How.WRAPPED, user_site()))


@handles("new")
def _new(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args[0].is_meta:
        return func(*args, **kwargs)
    return _construct(args[0].new, placement_of(args[0]).index, args[1:], kwargs)


@handles("type")
def _type(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A dtype keeps the device. A legacy type sets the device's type, and keeps the index if that
    is unchanged."""
    tensor = args[0]
    options = by_name(("dtype", "non_blocking"), args[1:], kwargs)
    kind = options.get("dtype")
    if kind is None:
        return legacy_type_name(tensor, placement_of(tensor).index != HOST)
    if kind is torch.Tensor or kind == "torch.Tensor":
        on_gpu, dtype = current().default_on_gpu, torch.get_default_dtype()
    elif real := _real_type(kind):
        on_gpu, dtype = _on_gpu(real), real.dtype
    else:
        return run(func, args, kwargs)
    device = tensor.device if is_gpu(tensor.device) and on_gpu else as_device(_type_name(on_gpu))
    return move(tensor, device, dtype=dtype, non_blocking=options.get("non_blocking", False))


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    real = _real_type(kind)
    original(_on_cpu(real) if real else kind)
    current().default_on_gpu = bool(real and _on_gpu(real))


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    for real in filter(_is_present, _REAL_TYPES.values()):
        module = functools.reduce(getattr, real.__module__.split(".")[1:], torch)
        patches.set(module, real.__name__, _stand_in(real))
    patches.wrap(torch.Tensor, "__init__", _initialise)
    patches.wrap(C, "_set_default_tensor_type", _set_default_tensor_type)
    patches.provide(C, "_get_default_device", lambda: _type_name(current().default_on_gpu))
