"""With float64 as the default dtype, any function may give it: an integer's sine, say.

The fast path checks no result. A watcher turns that path off, and this one does nothing else.
"""

from typing import Any

import torch

from placewise._sim.core.events import Watcher
from placewise._sim.core.machine import current
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C

_WATCHER = Watcher()


def install(patches: TorchPatches) -> None:
    for name in ("_set_default_dtype", "_set_default_tensor_type"):
        patches.wrap(C, name, _set_default)


def follow() -> None:
    current().watch(_WATCHER, on=torch.get_default_dtype() == torch.float64)


def _set_default(original: Any, default: Any) -> None:
    original(default)
    follow()
