"""The driver under `torch.accelerator`: which device is current, and waiting for it."""

from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.core.machine import current
from placewise._sim.core.placement import simulated
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C


def install(patches: TorchPatches) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "_accelerator_getAccelerator": _accelerator,
        "_accelerator_getDeviceIndex": selected,
        "_accelerator_setDeviceIndex": select,
        "_accelerator_exchangeDevice": select,
        "_accelerator_maybeExchangeDevice": select,
        "_accelerator_synchronizeDevice": synchronize,
        "_get_accelerator": _accelerator,
    }
    for name, function in functions.items():
        patches.provide(C, name, function)
    patches.forget(torch.get_device_module)


def _accelerator(check: bool = False) -> torch.device:
    return torch.device(simulated.device_type)


def selected() -> int:
    return current().checked(None)


def select(index: int) -> int:
    return current().select(index)


def synchronize(index: int | None = None) -> None:
    current().watchers.waited("synchronize", current().checked(index), flagged=False)
