"""Grouping tensors by device, on which foreach and fused optimizers and clipping rely."""

from typing import Any

import torch

from placewise._sim.core.call import Refusal, operands_of
from placewise._sim.core.placement import HOST, device_at, placement_of
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen


def install(patches: TorchPatches) -> None:
    patches.wrap(C, "_group_tensors_by_device_and_dtype", _group)


def _group(original: Any, lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """ATen/native/ForeachUtils.h. torch's own does all but tell the simulated devices apart."""
    groups = {}
    with unseen():
        for (device, dtype), (rows, positions) in original(lists, True).items():
            by_gpu: dict[int, list[int]] = {}
            for column, tensors in enumerate(zip(*filter(None, rows), strict=True)):
                by_gpu.setdefault(_index_of(tensors), []).append(column)
            for index, columns in by_gpu.items():
                groups[device if index == HOST else device_at(index), dtype] = (
                    [[row[column] for column in columns] if row else [] for row in rows],
                    [positions[column] for column in columns] if with_indices else [],
                )
    return groups


def _index_of(tensors: tuple[Any, ...]) -> int:
    """The device of the first. The others share it, but for floats on the CPU such as `step`."""
    index = placement_of(tensors[0]).index
    for tensor in tensors[1:]:
        if tensor is None or (placement := placement_of(tensor)).index == index:
            continue
        is_step = placement.index == HOST and tensor.dtype in (torch.float32, torch.float64)
        if not (is_step or placement.guessed):
            message = (
                "Tensors of the same index must be on the same device and the same dtype except "
                "`step` tensors that can be CPU and float32/64, and optimizer states that can be "
                "bfloat16 for mixed-precision training"
            )
            refuse(Refusal(message, operands_of("tensors", tensors)))
    return index
