"""The operators of `torch.ops` that name a device, as exported and traced graphs call them."""

from typing import Any

import torch

from placewise._sim.core.call import Refusal, operands_of
from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import HOST, placement_of
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.calls import run
from placewise._sim.torch_api.transfers import move

_MOVE_OPTIONS = ("dtype", "non_blocking", "copy", "memory_format")

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


def _by_name(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs))
    names = (argument.name for argument in func._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


@handles("aten::to", "aten::type_as", "prims::device_put")
def _to(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = _by_name(func, args, kwargs)
    if (other := given.get("other")) is not None:
        given.update(device=other.device, dtype=other.dtype)
    if given.get("device") is None:
        return run(func, args, kwargs)
    options = {name: given[name] for name in _MOVE_OPTIONS if given.get(name) is not None}
    return move(next(iter(given.values())), as_device(given["device"]), **options)


@handles("aten::_assert_tensor_metadata")
def _assert_metadata(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`_assert_tensor_metadata` in ATen/native/ComparisonUtils.cpp."""
    tensor, device = args[0], kwargs.get("device")
    if device is None:
        return func(*args, **kwargs)
    index, placement = current().index_of(device), placement_of(tensor)
    if index == placement.index == HOST:
        return func(*args, **kwargs)
    any_index = as_device(device).index is None and HOST not in (index, placement.index)
    if index != placement.index and not (any_index or placement.guessed):
        message = f"Tensor device mismatch! Expected: {device}, Got: {placement.device}"
        fix = "move the exported program with torch.export.passes.move_to_device_pass"
        refuse(Refusal(message, operands_of("a", tensor), fix=fix))
    return func(*args, **{**kwargs, "device": None})
