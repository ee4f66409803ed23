"""The driver under `torch.mps` and `torch.backends.mps`."""

import platform
from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.analysis.memory import Footprint
from placewise._sim.core.call import Refusal
from placewise._sim.core.machine import current, unsupported
from placewise._sim.core.placement import HOST
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.calls import check_results
from placewise._sim.dispatch.rng import default_generators
from placewise._sim.torch_api.accelerator import synchronize
from placewise._sim.torch_api.storages import index_of

_MACOS = (15, 6)  # Before 15.1, convolutions had limits that are not simulated.
_CORES = 10


def install(patches: TorchPatches) -> None:
    patches.set(C, "_has_mps", True)
    functions: dict[str, Callable[..., Any]] = {
        "_mps_is_available": lambda: True,
        "_mps_is_in_bad_fork": lambda: False,
        "_mps_is_on_macos_or_newer": lambda *version: version <= _MACOS,
        "_mps_get_name": lambda: "Apple M2",
        "_mps_get_core_count": lambda: _CORES,
        "_mps_get_default_generator": _generator,
        "_mps_deviceSynchronize": synchronize,
        "_mps_currentAllocatedMemory": _allocated,
        "_mps_driverAllocatedMemory": _allocated,
        "_mps_recommendedMaxMemory": _capacity,
        "_mps_maxBufferLength": _capacity,
        "_mps_setMemoryFraction": _set_fraction,
        "_mps_isCaptureEnabled": lambda: False,
        "_mps_isCapturing": lambda: False,
        "_accelerator_isAllocatorInitialized": lambda: current().started,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_getMemoryInfo": lambda _: (_capacity() - _allocated(), _capacity()),
        "_accelerator_resetPeakStats": _reset_peak,
    }
    for name in """
        _mps_emptyCache _mps_profilerStartTrace _mps_profilerStopTrace _accelerator_emptyCache
        _accelerator_emptyHostCache _accelerator_resetAccumulatedStats
    """.split():
        functions[name] = lambda *_: None
    for name in ("compileShader", "loadMetalllib", "loadMetallibFromPath", "startCapture"):
        functions[f"_mps_{name}"] = unsupported("Metal shaders and captures")
    for name, function in functions.items():
        patches.provide(C, name, function)
    patches.provide(torch.mps, "_get_default_mps_generator", _generator)  # It keeps the first.
    for cached in vars(torch.backends.mps).values():
        patches.forget(cached)
    for way in ("filename", "fd"):
        patches.wrap(torch.UntypedStorage, f"_share_{way}_cpu_", _share)
    patches.wrap(torch.UntypedStorage, "is_shared", lambda real, it: _on_host(it) and real(it))
    patches.provide(platform, "processor", lambda: "arm")  # Lightning takes MPS only on Arm.
    patches.wrap(C._nested, "nested_tensor", _nested_tensor)


def _nested_tensor(original: Any, *args: Any, **kwargs: Any) -> Any:
    """It bypasses the function mode, which checks other results."""
    result = original(*args, **kwargs)
    check_results(result, (), {})
    return result


def _generator() -> torch.Generator:
    return current().part(default_generators)[0]


def _on_host(storage: Any) -> bool:
    return index_of(storage) == HOST


def _share(original: Any, storage: Any, *args: Any) -> Any:
    """torch/csrc/StorageSharing.cpp. A Mac shares by file name."""
    if not _on_host(storage):
        fix = "move the tensor to the CPU before it goes to another process"
        refuse(Refusal("_share_filename_: only available on CPU", fix=fix, misplaced=False))
    return original(storage, *args)


def _allocator() -> Any:
    """Without recording it is never asked for anything, and so is that of an empty GPU."""
    return current().part(Footprint).ledger.allocator(0)


def _capacity() -> int:
    return current().options.memory


def _allocated() -> int:
    with _allocator() as allocator:
        return int(allocator.allocated)


def _set_fraction(fraction: float) -> None:
    with _allocator() as allocator:
        allocator.fraction = fraction


def _reset_peak(index: int) -> None:
    with _allocator() as allocator:
        allocator.peak = allocator.allocated


def _statistics(index: int) -> dict[str, Any]:
    with _allocator() as allocator:
        figures = {"all": {"current": allocator.allocated, "peak": allocator.peak}}
    return {"allocated_bytes": figures, "reserved_bytes": figures}
