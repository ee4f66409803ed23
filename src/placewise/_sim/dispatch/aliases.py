"""Names for simulated GPUs that torch's C++ can hold: CPU devices with an index.

A tracer gives C++ tensors that have no storage to tag, and C++ derives new devices from theirs.
It must never see a real GPU's name, since autograd would ask for the driver and abort the process.
So `cuda:1` goes in as `cpu:65`, and is turned back wherever a device reaches Python or a graph.
"""

import functools
from typing import Any

import torch

from placewise._sim.core.placement import is_gpu, simulated
from placewise._sim.core.torch_private import unseen

_FIRST = 64  # An index has seven bits, and there are at most 64 GPUs.
_CURRENT = _FIRST - 1  # for a GPU named without an index


@functools.cache
def _device(kind: str, index: int | None) -> torch.device:
    with unseen():
        return torch.device(kind) if index is None else torch.device(kind, index)


def to_alias(value: Any) -> Any:
    """A simulated GPU's alias. Any other value is returned as it is."""
    if type(value) is not torch.device or not is_gpu(value):
        return value
    return _device("cpu", _CURRENT if value.index is None else _FIRST + value.index)


def from_alias(value: Any) -> Any:
    """The GPU that an alias stands for. Any other value is returned as it is."""
    if type(value) is not torch.device or (value.index or 0) < _CURRENT or value.type != "cpu":
        return value
    return _device(simulated.device_type, None if value.index == _CURRENT else value.index - _FIRST)
