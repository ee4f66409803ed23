"""What tensors and storages say about their device, and the assignments that may change it."""

import functools
from typing import Any

import torch

from placewise._sim.core.call import Operand, Refusal, operands_of
from placewise._sim.core.events import Copy
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import as_device, current, state
from placewise._sim.core.placement import (
    HOST,
    How,
    Placement,
    home_of,
    is_gpu,
    legacy_type_name,
    place_storage,
    placement_of,
    real_device,
    settle,
    simulated,
    surroundings,
    tag_of,
)
from placewise._sim.core.refusal import refuse, remember_source
from placewise._sim.core.stand_ins import Handlers, ThreadValue, TorchPatches, wrapping
from placewise._sim.core.torch_private import C, faking, unseen
from placewise._sim.dispatch.calls import run
from placewise._sim.dispatch.fake_calls import from_alias, to_alias

_real_device = C.TensorBase.device.__get__
# `_make_wrapper_subclass` takes this many arguments before `device`, and these from there on.
_WRAPPER_POSITIONALS = 7
_WRAPPER_PARAMETERS = (
    *("device", "pin_memory", "requires_grad", "dispatch_sizes_strides_policy"),
    *("dispatch_device", "dispatch_layout", "_extra_dispatch_keys", "storage_size"),
)

handles = Handlers()
# While it is true, this thread sees storages as the CPU memory that they are.
as_host_memory = ThreadValue(False)


def _is_on(kind: str) -> property:
    return property(lambda tensor: _device(tensor).type == kind)


def _device(tensor: torch.Tensor) -> torch.device:
    with unseen():
        tag = tag_of(tensor) or (surroundings.guess and placement_of(tensor))
        if tag is None or tag.index == HOST:
            return remember_source(from_alias(_real_device(tensor)), tag)
    return tag.device


@handles("get_device")
def _get_device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if args and is_gpu(device := args[0].device):
        return int(device.index)
    return int(func(*args, **kwargs))


@handles("device", "_parse_to")
def _parse_device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch reads a bare index as the accelerator's, and a tensor's device from C++."""
    if args and isinstance(args[0], torch.Tensor) and func is not torch.device:
        return (args[0].device, *func(*args, **kwargs)[1:])
    if "tensor" in kwargs:
        return (kwargs["tensor"].device, *func(*args, **kwargs)[1:])
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": as_device(kwargs["device"])}
    return func(*args, **kwargs)


@handles("record_stream")
def _record_stream(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_gpu(args[0].device):
        func(*args, **kwargs)
    else:
        current().watchers.stream_recorded(*args, *kwargs.values())


@handles("apply_", "map_", "map2_")
def _python_elementwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch/csrc/utils/tensor_apply.cpp."""
    if placement_of(args[0]).index != HOST:
        message = f"{func.__name__} is only implemented on CPU tensors"
        refuse(Refusal(message, operands_of("self", args[0]), TypeError))
    for other in operands_of("other", (*args[1:], *kwargs.values())):
        if other.on_gpu:
            wanted, got = legacy_type_name(args[0], False), legacy_type_name(other.tensor, True)
            message = f"{func.__name__}: expected {wanted} for 'other' (got {got})"
            refuse(Refusal(message, [other], TypeError))
    return run(func, args, kwargs)


def _set(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`checkSetStorage` in ATen/native/Resize.h. With a storage, `set_` bypasses the mode."""
    source = args[0] if args else kwargs.get("source")
    with unseen():
        placement = placement_of(tensor)
        storage = getattr(source, "_untyped_storage", source)
        if isinstance(source, torch.Tensor):
            placement_of(source)
            storage = home_of(source)
        if isinstance(storage, torch.UntypedStorage) and not tensor.is_meta:
            other = getattr(storage, "_placewise", None) or Placement(HOST, How.UNKNOWN)
            if other.index != placement.index and not (other.guessed or placement.guessed):
                message = (
                    f'Attempted to set the storage of a tensor on device "{placement.device}" to '
                    f'a storage on different device "{other.device}".  This is no longer allowed; '
                    "the devices must match."
                )
                operands = [Operand("self", tensor, placement), *operands_of("source", source)]
                refuse(Refusal(message, operands))
    original(tensor, *args, **kwargs)
    if source is None:
        with unseen():
            settle(tensor, placement)
    return tensor


def _make_wrapper(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper subclass made for a GPU gets its dispatch key, which a CPU cannot serve."""
    kwargs.update(zip(_WRAPPER_PARAMETERS, args[_WRAPPER_POSITIONALS:], strict=False))
    args = args[:_WRAPPER_POSITIONALS]
    device = kwargs.get("device")
    if device is not None and faking():
        return original(*args, **{**kwargs, "device": to_alias(as_device(device))})
    index = HOST if device is None else current().index_of(device)
    if index == HOST:
        return original(*args, **kwargs)
    # Autograd aborts the process if `dispatch_device` lets the subclass name the GPU.
    wrapper = original(*args, **{**kwargs, "device": "cpu", "dispatch_device": False})
    with unseen():
        home_of(wrapper)._placewise = Placement(index, How.MADE, user_site())
    return wrapper


# Storages on a GPU. With these, torch's own code saves, loads, pickles and deep-copies.


def index_of(storage: Any) -> int:
    tag = getattr(storage, "_untyped_storage", storage)._placewise
    return HOST if tag is None or as_host_memory.value else int(tag.index)


def _storage_device(storage: Any) -> Any:
    return real_device(storage) if index_of(storage) == HOST else storage._placewise.device


def _new(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    index = HOST if device is None else current().index_of(device)
    if index == HOST:
        return original(cls, *args, **kwargs)
    if args and isinstance(args[0], int):
        current().memory.require(args[0], index)
    storage = original(cls, *args, **{**kwargs, "device": "cpu"})
    state.operations += 1
    place_storage(storage, Placement(index, How.MADE, user_site()))
    current().mark_idle(storage)
    return storage


def _share(way: str, original: Any, storage: Any, *args: Any) -> Any:
    if index_of(storage) != HOST:
        raise RuntimeError(f"_share_{way}_: only available on CPU")
    return original(storage, *args)


def _resize(original: Any, storage: Any, size: int) -> Any:
    if index_of(storage) != HOST:
        current().memory.require(size, index_of(storage))
    result = original(storage, size)
    if storage._placewise is not None:
        place_storage(storage, storage._placewise)
    return result


def _report_copy(storage: Any, source: int, target: int, non_blocking: bool = False) -> None:
    if source != target:
        state.syncs += not non_blocking and HOST in (source, target)
        current().watchers.copied(Copy(storage.nbytes(), source, target, non_blocking))


def _copy(original: Any, storage: Any, source: Any, non_blocking: bool | None = False) -> Any:
    result = original(storage, source, bool(non_blocking))
    _report_copy(storage, index_of(source), index_of(storage), bool(non_blocking))
    return result


def _write_file(original: Any, storage: Any, *args: Any) -> None:
    """`pickle` and the old format of `torch.save` download a storage in C++."""
    _report_copy(storage, index_of(storage), HOST)
    original(storage, *args)


def _read_file(original: Any, storage: Any, *args: Any) -> Any:
    _report_copy(storage, HOST, index_of(storage))
    return original(storage, *args)


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    # Properties of the class, since C++ calls back into Python with the function mode popped.
    patches.set(torch.Tensor, "device", property(_device))
    for kind in ("cpu", simulated.device_type):
        patches.set(torch.Tensor, f"is_{kind}", _is_on(kind))
    patches.wrap(torch.Tensor, "set_", _set)
    make_wrapper = wrapping(C.TensorBase._make_wrapper_subclass, _make_wrapper)
    patches.set(torch.Tensor, "_make_wrapper_subclass", staticmethod(make_wrapper))
    storage = torch.UntypedStorage
    patches.set(storage, "_placewise", None)
    patches.set(storage, "device", property(_storage_device))
    patches.set(storage, "__new__", staticmethod(wrapping(storage.__new__, _new)))
    patches.wrap(storage, "new", lambda _, old: storage(device=old.device))
    patches.wrap(storage, "resize_", _resize)
    patches.wrap(storage, "copy_", _copy)
    patches.wrap(storage, "_write_file", _write_file)
    patches.wrap(storage, "_set_from_file", _read_file)
    patches.wrap(storage, "is_shared", lambda real, it: index_of(it) != HOST or real(it))
    for way in ("filename", "fd"):
        patches.wrap(storage, f"_share_{way}_cpu_", functools.partial(_share, way))
