"""`torch.jit.trace` and `make_fx` on real tensors, which write down the device that C++ sees.

That is the CPU, so each is put right from where the call's result has been placed.
"""

import functools
import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

from placewise._sim.core.placement import HOST, home_of, placement_of, surroundings, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.options import DEVICE_TYPES

_CPU = torch.device("cpu")
_MOVES = ("to", "cpu", *DEVICE_TYPES)
_PROXIES = "torch.fx.experimental.proxy_tensor"
_RESULT = "placewise_result"


def install(patches: TorchPatches) -> None:
    for ending in ("", "_with_dict"):
        patches.wrap(C, f"_create_function_from_trace{ending}", _trace)
        patches.wrap(C.ScriptModule, f"_create_method_from_trace{ending}", _trace)
    patches.on_import(_PROXIES, functools.partial(_adapt_make_fx, patches))


def _trace(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Recorder():
        return original(*args, **kwargs)


class _Recorder(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (tracing := C._get_tracing_state()) is None:
            return func(*args, **kwargs)
        if func is C.TensorBase.type_as:
            return _record_type_as(tracing, *args, *kwargs.values())
        end = tracing.graph().return_node()
        last = end.prev()
        result = func(*args, **kwargs)
        with unseen():
            if end.prev() == last and getattr(func, "__name__", "") in _MOVES:
                result.to(_CPU)  # A move that had nothing to do this time is written down too.
            if results := tensors_in([result]):
                node = end.prev()
                while node != last:
                    _name_device(node, results[0])
                    node = node.prev()
        return result


def _name_device(node: Any, result: torch.Tensor) -> None:
    is_device = node.kind() == "prim::Constant" and node.output().type() == C.DeviceObjType.get()
    if is_device and (placement := placement_of(result)).index != HOST:
        node.s_("value", placement.name)


def _record_type_as(tracing: Any, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """It follows `other` to any device, but the move that simulates it would name one."""
    graph = tracing.graph()
    inputs = list(map(C._get_value_trace, (tensor, other)))
    C._set_tracing_state(None)
    try:
        result = tensor.type_as(other)
    finally:
        C._set_tracing_state(tracing)
    C._set_value_trace(result, graph.insertNode(graph.create("aten::type_as", inputs)).output())
    return result


def _adapt_make_fx(patches: TorchPatches) -> None:
    patches.wrap(sys.modules[_PROXIES], "track_tensor_tree", _remember_result)
    patches.wrap(sys.modules[_PROXIES], "dispatch_trace", _name_devices)


def _remember_result(original: Any, result: Any, proxy: Any, **kwargs: Any) -> Any:
    """The result has no tag yet, and one that C++ makes for itself never gets one."""
    named = isinstance(proxy, torch.fx.Proxy) and proxy.node.kwargs.get("device") == _CPU
    if named and isinstance(result, torch.Tensor) and not is_fake(result):
        with unseen():
            proxy.node.meta[_RESULT] = home_of(result), surroundings.guess
    return original(result, proxy, **kwargs)


def _name_devices(original: Any, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
    module: torch.fx.GraphModule = original(*args, **kwargs)
    nodes = [node for node in module.graph.nodes if _RESULT in node.meta]
    for node in nodes:
        home, guess = node.meta.pop(_RESULT)
        if placement := home._placewise or guess:
            node.update_kwarg("device", placement.device)
    if nodes:
        module.recompile()
    return module
