"""The driver under `torch.cuda`: devices and their properties.

The public functions stay torch's own, so names imported before the simulation work too.
"""

import itertools
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from placewise._sim.core.frame_tricks import caller_names
from placewise._sim.core.machine import current, not_simulated, unsupported
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.rng import GpuGenerator, default_generators
from placewise._sim.options import Options
from placewise._sim.torch_api.accelerator import select, selected, synchronize
from placewise._sim.torch_api.transfers import registered_memory

from . import errors

_SHARED_MEMORY = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (9, 0): 228}  # KiB per multiprocessor
_RESIDENT_THREADS = {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536}


class _Uuid(str):
    @property
    def bytes(self) -> list[int]:
        return list(uuid.UUID(self).bytes)


@dataclass(frozen=True, repr=False)
class DeviceProperties:
    """The name, capability, memory and multiprocessors are the model's. The rest are typical."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    uuid: str
    pci_bus_id: int
    max_threads_per_multi_processor: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block_optin: int
    gcnArchName: str
    shared_memory_per_block: int = 48 << 10
    L2_cache_size: int = 40 << 20
    regs_per_multiprocessor: int = 65536
    max_threads_per_block: int = 1024
    warp_size: int = 32
    clock_rate: int = 1410000
    memory_clock_rate: int = 1215000
    memory_bus_width: int = 5120
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name='{self.name}', major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB, "
            f"multi_processor_count={self.multi_processor_count}, uuid={self.uuid})"
        )


def install(patches: TorchPatches) -> None:
    cuda: Any = torch.cuda
    patches.set(cuda, "_initialized", False)
    patches.set(cuda, "_cached_device_count", None)
    patches.set(cuda, "_queued_calls", [])
    # An interrupt inside torch's initialisation may leave these two in use.
    patches.set(cuda, "_tls", threading.local())
    patches.set(cuda, "_initialization_lock", threading.Lock())
    patches.set(cuda, "_lazy_seed_tracker", type(cuda._lazy_seed_tracker)())
    patches.set(cuda, "_cudart", _Runtime())
    patches.set(cuda.nvtx, "_nvtx", _Markers())
    patches.set(cuda, "_CudaDeviceProperties", DeviceProperties)
    patches.set(torch.AcceleratorError, "error_code", property(errors.code_of))
    patches.wrap(cuda, "_lazy_init", _lazy_init)
    in_python: dict[str, Callable[..., Any]] = {
        "_is_in_bad_fork": lambda: current().forked,
        "_device_count_nvml": lambda: -1,  # which means that NVML cannot tell
        "_get_device_properties": _properties,
        "_exchange_device": select,
        "_maybe_exchange_device": select,
    }
    in_cpp: dict[str, Callable[..., Any]] = {
        "_cuda_init": lambda: current().boot(),
        "_cuda_isInBadFork": lambda: current().forked,
        "_cuda_getDeviceCount": lambda: current().count(),
        "_cuda_getDevice": selected,
        "_cuda_setDevice": select,
        "_cuda_exchangeDevice": select,
        "_cuda_maybeExchangeDevice": select,
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_hasPrimaryContext": lambda _: current().started,
        "_cuda_synchronize": synchronize,
        "_cuda_sleep": _nothing,
        "_cuda_ipc_collect": _nothing,
        "_cuda_clearCublasWorkspaces": _nothing,
        "_cuda_isCurrentStreamCapturing": lambda: False,
    }
    for owner, functions in ((cuda, in_python), (C, in_cpp)):
        for name, function in functions.items():
            patches.provide(owner, name, function)
    patches.set(cuda, "default_generators", _DefaultGenerators())
    patches.provide(cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)
    patches.forget(cuda._check_bf16_tensor_supported)


def _uuid_of(physical: int) -> str:
    return f"00000000-0000-4000-8000-{physical:012x}"


def visible(options: Options) -> list[int]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` lists, up to the first that does not exist."""
    listed: list[Any] = torch.cuda._parse_visible_devices()
    physical = {_uuid_of(gpu): gpu for gpu in range(options.gpus)}
    visible = []
    for entry in listed:
        gpu = physical.get(entry.removeprefix("GPU-")) if isinstance(entry, str) else entry
        if gpu is None or gpu >= options.gpus:
            break
        visible.append(gpu)
    return visible


def _nothing(*_: Any) -> None:
    pass


def _lazy_init(original: Any) -> None:
    """C++ calls this just before it uses real CUDA, which means that a call escaped the mode."""
    if not caller_names("_lazy_init"):
        raise not_simulated(
            "this call, which went straight to CUDA",
            "It came from compiled code, or from a thread that is older than the simulation.",
        )
    original()


def _properties(index: int) -> DeviceProperties:
    machine = current()
    model, physical = machine.model, machine.visible()[index]
    shared = _SHARED_MEMORY.get(model.capability, 100) << 10
    return DeviceProperties(
        model.name,
        *model.capability,
        total_memory=machine.options.memory,
        multi_processor_count=model.multiprocessors,
        uuid=_Uuid(_uuid_of(physical)),
        pci_bus_id=physical + 1,
        max_threads_per_multi_processor=_RESIDENT_THREADS.get(model.capability, 2048),
        shared_memory_per_multiprocessor=shared,
        shared_memory_per_block_optin=shared - (1024 if model.capability >= (8, 0) else 0),
        gcnArchName=model.name,
    )


class _Runtime:
    """`torch.cuda.cudart()`."""

    cudaError = type("cudaError", (int,), {"success": 0})

    def cudaMemGetInfo(self, index: int) -> Any:
        return C._accelerator_getMemoryInfo(index)

    def cudaGetErrorString(self, code: int) -> str:
        return errors.TEXTS.get(code, errors.TEXTS[errors.UNKNOWN])

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        current().part(registered_memory)[address] = size
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        current().part(registered_memory).pop(address, None)
        return 0

    def _succeed(self, *_: Any) -> int:
        return 0

    cudaProfilerStart = cudaProfilerStop = _succeed

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return unsupported(f"the CUDA runtime's {name}")


class _Markers(SimpleNamespace):
    """NVTX, with no profiler listening."""

    def __init__(self) -> None:
        ranges = itertools.count(1)
        self.rangePushA = self.rangePop = lambda *_: 0
        self.rangeStartA = self.deviceRangeStart = lambda *_: next(ranges)
        self.markA = self.rangeEnd = self.deviceRangeEnd = _nothing


class _DefaultGenerators(Sequence[GpuGenerator]):
    """Empty until CUDA starts, as on hardware."""

    def _all(self) -> tuple[GpuGenerator, ...]:
        return current().part(default_generators) if current().started else ()

    def __getitem__(self, index: Any) -> Any:
        return self._all()[index]

    def __len__(self) -> int:
        return len(self._all())
