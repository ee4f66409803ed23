"""`tolist`, `numpy` and printing, which read memory with no operator that a mode would see."""

from typing import Any

import torch

from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.events import Watcher
from placewise._sim.core.machine import current
from placewise._sim.core.placement import home_of
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import undispatched, unseen

from . import memory


def install(patches: TorchPatches) -> None:
    current().watch(_Reads())
    patches.wrap(torch._tensor_str, "_str", _print)


class _Reads(Watcher):
    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        if name in ("tolist", "numpy") and _made_readable(tensors[0]):
            current().part(UnknownReads).number_read()


def _print(original: Any, tensor: torch.Tensor, /, **kwargs: Any) -> Any:
    with unseen():
        if _made_readable(tensor):
            current().part(UnknownReads).printed()
    return original(tensor, **kwargs)


def _made_readable(tensor: torch.Tensor) -> bool:
    """Whether its values are unknown. If so, and it is small, it now holds stand-ins."""
    unknown = memory.mark_of(home_of(tensor))
    if unknown and not unknown.held and tensor.numel() < memory.LARGE:
        with undispatched(), torch.inference_mode():
            tensor.data.fill_(memory.stand_in(tensor.dtype, unknown.truth))
    return unknown is not None
