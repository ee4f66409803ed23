"""The device layer for PyTorch.

Names load on first use: pytest imports this package in every run, and that must not import torch.
PYTEST_DONT_REWRITE, or pytest warns when `placewise run -m pytest` has imported it first.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._check import DeviceMismatchError, check_same_device, same_device
    from ._devices import (
        DeviceUnavailableError,
        device_index,
        memory,
        resolve,
        set_device,
        synchronize,
    )
    from ._distributed import World, init_distributed
    from ._move import to_device
    from ._precision import grad_scaler
    from ._sim.errors import NotSimulatedError
    from ._sim.simulation import simulate
    from ._stage import Stage
    from ._tree import register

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
    "DeviceUnavailableError": "._devices",
    "NotSimulatedError": "._sim.errors",
    "Stage": "._stage",
    "World": "._distributed",
    "check_same_device": "._check",
    "device_index": "._devices",
    "grad_scaler": "._precision",
    "init_distributed": "._distributed",
    "memory": "._devices",
    "register": "._tree",
    "resolve": "._devices",
    "same_device": "._check",
    "set_device": "._devices",
    "simulate": "._sim.simulation",
    "synchronize": "._devices",
    "to_device": "._move",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'placewise' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
