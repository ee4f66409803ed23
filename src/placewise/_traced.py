"""The devices of a call's tensors, found in a way that `torch.compile` can trace.

Dynamo cannot follow the shared traversal, which goes by `id` and by descriptors. The choice of what
to open is still made by `_kinds`. All this runs while compiling, and leaves nothing in the graph.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ._kinds import Role, kind_of_type
from ._slots import loose_tensors
from ._torch_private import constant_when_compiled, pytree_node

# With no `id` to mark what has been seen, only a limit ends a cycle.
_DEPTH = 12


def traced_devices(values: list[Any], depth: int = _DEPTH) -> list[torch.device]:
    devices = []
    for value in values:
        if isinstance(value, torch.Tensor):
            devices.append(value.device)
        elif depth:
            devices += traced_devices(_children(value), depth - 1)
    return devices


def _children(value: Any) -> list[Any]:
    if isinstance(value, torch.nn.Module):
        loose = [tensor for module in value.modules() for _, tensor in loose_tensors(module)]
        return [*value.parameters(), *value.buffers(), *loose]
    if isinstance(value, torch.optim.Optimizer):
        return [group["params"] for group in value.param_groups]
    if isinstance(value, PackedSequence):
        return [value.data, value.sorted_indices, value.unsorted_indices]
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    is_opened, has_dict, slots = _attributes_to_open(type(value))
    if is_opened:
        attributes = list(value.__dict__.values()) if has_dict else []
        return attributes + [getattr(value, name, None) for name in slots]
    node = pytree_node(type(value))
    return [] if node is None else list(node.flatten_fn(value)[0])


@constant_when_compiled
def _attributes_to_open(cls: type) -> tuple[bool, bool, tuple[str, ...]]:
    kind = kind_of_type(cls)
    if kind.layout is None or kind.role is Role.UNKNOWN or pytree_node(cls) is not None:
        return False, False, ()
    return True, kind.layout.has_dict, tuple(kind.layout.slots)
