"""Running and loading TorchScript."""

from typing import Any

import torch

from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import first_gpu, is_gpu, placement_of, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch.calls import made_on
from placewise._sim.dispatch.dispatch_mode import exactly


def install(patches: TorchPatches) -> None:
    patches.wrap(C.ScriptFunction, "__call__", _call_function)
    patches.wrap(C.ScriptMethod, "__call__", _call_compiled)
    patches.wrap(torch.jit, "load", _load)


def _call_function(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A scripted function runs as the Python that it was made from, where all of it is seen."""
    source = getattr(function, "_torchdynamo_inline", None)
    scripted = source is not None and torch.jit._state._try_get_jit_cached_function(source)
    if scripted and not torch.jit.is_tracing() and _gpu_among(args, kwargs):
        return source(*args, **kwargs)  # type: ignore[misc]
    return _call_compiled(original, function, *args, **kwargs)


def _gpu_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [list(v.values()) if isinstance(v, dict) else v for v in (*args, *kwargs.values())]
    with unseen():
        source = first_gpu(map(placement_of, tensors_in(values)))
    return source


def _call_compiled(original: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript takes every tensor for a CPU one, so its moves are unseen and none is judged."""
    if not current().started:
        return original(compiled, *args, **kwargs)
    source = _gpu_among(args, kwargs)
    with exactly(source, judging=False):
        result = original(compiled, *args, **kwargs)
    if source is not None:
        with unseen():
            made_on(source.derived, result)
    return result


def _load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if map_location is None or not is_gpu(as_device(map_location)):
        return original(f, map_location, *args, **kwargs)
    device = torch.jit._serialization.validate_map_location(map_location)
    return original(f, "cpu", *args, **kwargs).to(device)
