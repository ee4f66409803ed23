"""The memory queries of `torch.cuda` and `torch.accelerator`."""

from ..machine import current
from ..patches import Patches
from ..torch_private import C


def install(patches: Patches) -> None:
    for name in ("_cuda_emptyCache", "_cuda_resetPeakMemoryStats", "_accelerator_emptyCache"):
        patches.provide(C, name, lambda *_: None)
    patches.provide(C, "_cuda_memoryStats", lambda _: {})
    patches.provide(C, "_accelerator_isAllocatorInitialized", lambda: False)
    patches.provide(C, "_accelerator_getMemoryInfo", lambda _: (current().options.memory,) * 2)
