"""Functions whose C++ body takes another way for a CPU tensor than it would for a CUDA one."""

from typing import Any

import torch

from placewise._sim.analysis.memory import Footprint
from placewise._sim.analysis.transfers import Traffic
from placewise._sim.core.machine import HOST, current
from placewise._sim.core.placement import PLAIN_TYPES, placement_of
from placewise._sim.dispatch.calls import run
from placewise._sim.dispatch.plans import handler_for, handles

from . import attention

_attend = handler_for("scaled_dot_product_attention")


@handles("one_hot")
def _one_hot(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Onehot.cpp checks the classes on the CPU, and leaves that to CUDA's kernel."""
    classes = args[1] if args[1:] else kwargs.get("num_classes", -1)
    if not current().watchers or not isinstance(classes, int) or classes == -1:
        return run(func, args, kwargs)
    with current().part(Traffic).muted():
        return run(func, args, kwargs)


@handles("dropout")
def _dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Dropout.cpp."""
    if current().options.record and args and _is_dense_on_gpu(args[0]):
        return current().part(Footprint).drop_out(lambda: run(func, args, kwargs))
    return run(func, args, kwargs)


@handles("scaled_dot_product_attention")
def _attention(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = attention.described(args, kwargs) if current().options.record else None
    if call and all(map(_is_dense_on_gpu, call.inputs)) and attention.fused_backend(call):
        return current().part(Footprint).attend(call, lambda: _attend(func, args, kwargs))
    return _attend(func, args, kwargs)


def _is_dense_on_gpu(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_dense and not tensor.is_nested and placement_of(tensor).index != HOST
