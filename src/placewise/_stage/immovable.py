"""Models that a stage must not move, because something else is in charge of where they are."""

import sys

import torch

from placewise._tree.module_state import ModuleOrOptimizer, slots_of, submodules

_DTENSOR = ("torch.distributed.tensor", "DTensor")


def refuse_if_immovable(owner: ModuleOrOptimizer, device: torch.device) -> None:
    """Raise if `owner` is sharded or offloaded, unless it is on `device` already."""
    slots = slots_of(owner, type(owner).__name__)
    if all(slot.tensor.device == device for slot in slots):
        return
    reasons = [
        *(f"{slot.path} is sharded" for slot in slots if _is_a(slot.tensor, *_DTENSOR)),
        *(f"{slot.path} is offloaded, or has no values" for slot in slots if slot.tensor.is_meta),
        *filter(None, map(_why_immovable, submodules(owner))),
    ]
    if reasons:
        raise ValueError(
            f"A stage cannot move this {type(owner).__name__} to {device}: {reasons[0]}. Leave it "
            "out of using(), or load its full state dict into a plain model and move that."
        )


def _why_immovable(module: torch.nn.Module) -> str | None:
    name = type(module).__name__
    if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel", "FSDPModule"):
        return f"{name} is sharded by FSDP"
    if any(hasattr(parameter, "ds_id") for parameter in module.parameters(recurse=False)):
        return f"{name} is sharded by DeepSpeed"
    places = set(map(str, vars(module).get("hf_device_map", {}).values()))
    if "_hf_hook" in vars(module) or len(places) > 1 or "disk" in places:
        return f"{name} is offloaded or spread over devices by accelerate"
    return None


def _is_a(value: object, module: str, *classes: str) -> bool:
    """`isinstance` with no import: if the module is not loaded, it has no instances."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))
