"""The memory that tensors hold on MPS. The heaps of ATen/mps/MPSAllocator.mm are not modelled."""

import os
from typing import NamedTuple

from placewise._sim.report.wording import size

_ALIGNMENT = 256


class Block(NamedTuple):
    size: int


def too_large(request: int) -> str:
    """The error for one tensor that is larger than Metal's largest buffer."""
    return f"Invalid buffer size: {size(request)}"


class Allocator:
    """`fraction` is the high watermark: how much of `capacity` may be used, or 0 for no limit."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.fraction = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or 1)
        self.allocated = self.peak = 0

    @property
    def reserved(self) -> int:
        return self.allocated

    def can_allocate(self, request: int, stream: int) -> bool:
        fits = not self.fraction or self.allocated + request <= self.capacity * self.fraction
        return fits and request <= self.capacity

    def allocate(self, request: int, stream: int) -> Block | None:
        block = Block(-(-request // _ALIGNMENT) * _ALIGNMENT)
        if not self.can_allocate(block.size, stream):
            return None
        self.allocated += block.size
        self.peak = max(self.peak, self.allocated)
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size

    def out_of_memory(self, request: int, index: int) -> Exception:
        if request > self.capacity:
            return RuntimeError(too_large(request))
        return RuntimeError(
            f"MPS backend out of memory (MPS allocated: {size(self.allocated)}, other allocations: "
            f"0 bytes, max allowed: {size(int(self.capacity * self.fraction))}). Tried to allocate "
            f"{size(request)} on private pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable "
            "upper limit for memory allocations (may cause system failure)."
        )
