"""Extensions that torch builds at run time. Those with CUDA sources need a real GPU."""

import sys
from typing import Any

from placewise._sim.core.machine import not_simulated
from placewise._sim.core.stand_ins import TorchPatches

_MODULE = "torch.utils.cpp_extension"


def install(patches: TorchPatches) -> None:
    patches.on_import(_MODULE, lambda: patches.wrap(sys.modules[_MODULE], "_jit_compile", _build))


def _build(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if any(map(sys.modules[_MODULE]._is_cuda_file, files)):
        raise not_simulated(f"compiled CUDA extensions ({name})")
    return original(name, sources, *args, **kwargs)
