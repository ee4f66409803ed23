"""TorchScript and `torch.compile` run, uncompiled where need be. What needs a real GPU says so."""

import logging
import sys
from typing import Any

import torch

from placewise._sim.core.machine import as_device, current, not_simulated, unsupported
from placewise._sim.core.placement import first_gpu, is_gpu, placement_of, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch.calls import made_on
from placewise._sim.dispatch.dispatch_mode import exactly


def install(patches: TorchPatches) -> None:
    patches.wrap(C.ScriptFunction, "__call__", _call_function)
    patches.wrap(C.ScriptMethod, "__call__", _call_compiled)
    patches.wrap(torch.jit, "load", _load)
    # A CUDA build is expected to have Triton, and this logger says so when it is first imported.
    logger = logging.getLogger("torch.utils.flop_counter")
    patches.set(logger, "filters", [*logger.filters, lambda it: "triton not" not in str(it.msg)])
    for module, patch in {
        "torch._dynamo": _run_eagerly,
        "torch.export": _refuse_export,
        "torch.utils._triton": _hide_triton,
        "torch.utils.cpp_extension": _refuse_cuda_sources,
        "torch._subclasses.fake_tensor": _spare_fake_tensors,
        "triton.runtime.jit": _refuse_triton,
    }.items():
        patches.on_import(module, lambda m=module, p=patch: p(patches, sys.modules[m]))  # type: ignore[misc]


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


def _run_eagerly(patches: TorchPatches, dynamo: Any) -> None:
    frames = dynamo.eval_frame
    patches.set(frames, "_stance", frames.DynamoStance("force_eager"))
    patches.provide(frames, "_callback_from_stance", lambda callback: None)
    patches.wrap(dynamo, "export", unsupported("torch._dynamo.export"))
    # Its tables of torch's functions, by identity, must not outlive the stand-ins in them.
    dynamo.trace_rules.clear_lru_cache()
    patches.on_undo(dynamo.trace_rules.clear_lru_cache)


def _refuse_export(patches: TorchPatches, export: Any) -> None:
    for name in ("export", "export_for_training", "draft_export"):
        if hasattr(export, name):
            patches.wrap(export, name, unsupported("torch.export"))


def _hide_triton(patches: TorchPatches, probes: Any) -> None:
    for name in ("has_triton", "has_triton_package"):
        cached = getattr(probes, name)
        patches.provide(probes, name, lambda: False)
        cached.cache_clear()
        patches.on_undo(cached.cache_clear)


def _refuse_triton(patches: TorchPatches, jit: Any) -> None:
    patches.wrap(jit.JITFunction, "run", unsupported("Triton kernels"))


def _refuse_cuda_sources(patches: TorchPatches, extensions: Any) -> None:
    def build(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(extensions._is_cuda_file, [sources] if isinstance(sources, str) else sources)):
            raise not_simulated(f"compiled CUDA extensions ({name})")
        return original(name, sources, *args, **kwargs)

    patches.wrap(extensions, "_jit_compile", build)


def _spare_fake_tensors(patches: TorchPatches, fake: Any) -> None:
    """A fake CUDA tensor would otherwise make a real one, to start the driver."""
    patches.provide(fake, "init_gpu_context", lambda device: None)
    patches.set(fake.FakeTensorMode, "avoid_device_init", True)
