"""`torch.Generator(gpu)`, and the default generators that torch's seeding functions use."""

from typing import Any

import torch

from placewise._sim.core.machine import as_device, current
from placewise._sim.core.placement import is_gpu
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.rng import GpuGenerator, default_generators, require_on_cpu

from .class_proxy import class_stand_in

_HostGenerator = C.Generator

handles = Handlers()


def _generator(device: Any = "cpu") -> Any:
    if device is None or not is_gpu(as_device(device)):
        return _HostGenerator(device)
    current().index_of(device)
    return GpuGenerator(as_device(device))


_GENERATOR = class_stand_in(_HostGenerator, _generator)
_GENERATOR.__module__ = "torch"  # where pickle finds it


def _default_generator(index: int) -> GpuGenerator:
    index = current().checked(index)
    return current().part(default_generators)[index]


def _set_host_state(original: Any, new_state: torch.Tensor) -> None:
    require_on_cpu(new_state)
    original(new_state)


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    for module in (torch, torch.random):
        patches.wrap(module, "set_rng_state", _set_host_state)
    patches.set(torch, "Generator", _GENERATOR)
    patches.provide(
        C,
        "_accelerator_getDefaultGenerator",
        _default_generator,
    )
