"""Triton's kernels, compiled by its compiler and run by its interpreter.

The other modules import Triton, and are loaded only once the program has.
"""

import logging
from importlib import import_module

from torch.utils import _triton

from placewise._sim.core.stand_ins import TorchPatches


def install(patches: TorchPatches) -> None:
    patches.on_import("triton", lambda: import_module(f"{__name__}.driver").install(patches))
    # torch remembers whether Triton has a GPU to run on, and of what kind.
    for probe in vars(_triton).values():
        patches.forget(probe)
    # A CUDA build is expected to have Triton, and this logger says so when it is first imported.
    logger = logging.getLogger("torch.utils.flop_counter")
    patches.set(logger, "filters", [*logger.filters, lambda it: "triton not" not in str(it.msg)])
