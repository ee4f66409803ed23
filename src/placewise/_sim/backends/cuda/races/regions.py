"""The bytes of its storage that a tensor covers, and whether two tensors share any."""

import functools
import math
from typing import NamedTuple

import torch

from placewise._sim.core.torch_private import undispatched, unseen

_LARGEST_MAP = 1 << 26  # Beyond this many cells, only a plain overlap is found.


class Region(NamedTuple):
    """Runs of `run` bytes, repeated by each `(count, stride)` of `steps`. One run has none."""

    start: int
    end: int
    run: int
    steps: tuple[tuple[int, int], ...] = ()


def region_of(tensor: torch.Tensor) -> Region:
    """Of a dense tensor."""
    run = tensor.element_size()
    start = int(tensor.storage_offset()) * run
    if tensor.is_contiguous():
        size = tensor.numel() * run
        return Region(start, start + size, size)
    strides = (stride * run for stride in tensor.stride())
    steps = []
    for stride, count in sorted(zip(strides, tensor.shape, strict=True)):
        if stride == run:
            run *= count
        elif stride and count > 1:
            steps.append((count, stride))
    end = start + run + sum((count - 1) * stride for count, stride in steps)
    return Region(start, end, run, tuple(steps))


def overlap(first: Region, second: Region) -> bool:
    if max(first.start, second.start) >= min(first.end, second.end):
        return False
    return first == second or not (first.steps or second.steps) or _interleaved(first, second)


def covers(outer: Region, inner: Region) -> bool:
    within = outer.start <= inner.start and inner.end <= outer.end
    return outer == inner or (within and not outer.steps)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    same = first.untyped_storage() is second.untyped_storage()
    return same and overlap(region_of(first), region_of(second))


@functools.lru_cache(maxsize=1024)
def _interleaved(first: Region, second: Region) -> bool:
    """Marks one region on a map of the memory, and looks for a mark in the other."""
    origin = min(first.start, second.start)
    strides = (stride for _, stride in (*first.steps, *second.steps))
    unit = math.gcd(first.start - second.start, first.run, second.run, *strides)

    def on(memory: torch.Tensor, region: Region) -> torch.Tensor:
        shape = [*(count for count, _ in region.steps), region.run // unit]
        strides = [*(stride // unit for _, stride in region.steps), 1]
        return memory.as_strided(shape, strides, (region.start - origin) // unit)

    size = (max(first.end, second.end) - origin) // unit
    if size > _LARGEST_MAP:
        return covers(first, second) or covers(second, first) or first.start == second.start
    with unseen(), undispatched():
        memory = torch.zeros(size, dtype=torch.bool, device="cpu")
        on(memory, first).fill_(True)
        return bool(on(memory, second).any())
