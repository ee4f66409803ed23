"""The device layer for PyTorch.

Names load on first use: pytest imports this package in every run, and that must not import torch.
PYTEST_DONT_REWRITE, or pytest warns when `placewise run -m pytest` has imported it first.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._check import DeviceMismatchError, check_same_device, same_device
    from ._devices.precision import grad_scaler
    from ._devices.resolve import (
        DeviceUnavailableError,
        device_index,
        memory,
        resolve,
        set_device,
        synchronize,
    )
    from ._distributed.world import World, init_distributed
    from ._move.to_device import to_device
    from ._sim.errors import NotSimulatedError
    from ._sim.simulation import simulate
    from ._stage.stage import Stage
    from ._tree.walk import register

__all__ = [
    "DeviceMismatchError",
    "DeviceUnavailableError",
    "NotSimulatedError",
    "Stage",
    "World",
    "check_same_device",
    "device_index",
    "grad_scaler",
    "init_distributed",
    "memory",
    "register",
    "resolve",
    "same_device",
    "set_device",
    "simulate",
    "synchronize",
    "to_device",
]

_HOMES = {
    "DeviceMismatchError": "._check",
    "DeviceUnavailableError": "._devices.resolve",
    "NotSimulatedError": "._sim.errors",
    "Stage": "._stage.stage",
    "World": "._distributed.world",
    "check_same_device": "._check",
    "device_index": "._devices.resolve",
    "grad_scaler": "._devices.precision",
    "init_distributed": "._distributed.world",
    "memory": "._devices.resolve",
    "register": "._tree.walk",
    "resolve": "._devices.resolve",
    "same_device": "._check",
    "set_device": "._devices.resolve",
    "simulate": "._sim.simulation",
    "synchronize": "._devices.resolve",
    "to_device": "._move.to_device",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'placewise' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
