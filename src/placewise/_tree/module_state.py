"""Where modules and optimizers keep their tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from placewise._torch_private import REGISTERED, module_tensors

ModuleOrOptimizer: TypeAlias = torch.nn.Module | torch.optim.Optimizer

# What torch's optimizers keep on the CPU unless fused or capturable, to read it without a sync.
# See "special device hosting for step" in torch/optim/adam.py; NAdam adds `mu_product`.
_HOST_STATE = ("step", "mu_product")


class Slot(NamedTuple):
    """The place `table[key]`, which holds `tensor`."""

    table: Any
    key: Any
    tensor: torch.Tensor
    path: str
    is_parameter: bool = False
    state_of: torch.Tensor | None = None  # The parameter, if this is an optimizer's state for it.
    keeps_dtype: bool = False

    def put(self, tensor: torch.Tensor) -> None:
        self.table[self.key] = tensor


def slots_of(owner: ModuleOrOptimizer, path: str) -> list[Slot]:
    """The places of the tensors that move with `owner`. A tied tensor has several."""
    if isinstance(owner, torch.nn.Module):
        return [Slot(*found) for found in module_tensors(owner, REGISTERED, path)]
    return list(_optimizer_slots(owner, path))


def submodules(owner: ModuleOrOptimizer) -> list[torch.nn.Module]:
    return list(owner.modules()) if isinstance(owner, torch.nn.Module) else []


def _optimizer_slots(optimizer: torch.optim.Optimizer, path: str) -> Iterator[Slot]:
    for number, group in enumerate(optimizer.param_groups):
        on_device = group.get("fused") or group.get("capturable")
        parameters, prefix = group["params"], f"{path}.param_groups[{number}]"
        for index, parameter in enumerate(parameters):
            name = f"{prefix}['params'][{index}]"
            yield Slot(parameters, index, parameter, name, is_parameter=True)
            for slot in _state_slots(optimizer.state.get(parameter, {}), f"{path}.state[{name}]"):
                is_counter = slot.key in _HOST_STATE
                if on_device or not (is_counter and slot.tensor.is_cpu):
                    is_scalar = is_counter or slot.tensor.dim() == 0 < parameter.dim()
                    yield slot._replace(state_of=parameter, keeps_dtype=is_scalar)
        for key, setting in group.items():
            if isinstance(setting, torch.Tensor) and (on_device or not setting.is_cpu):
                yield Slot(group, key, setting, f"{prefix}[{key!r}]", keeps_dtype=True)


def _state_slots(table: dict[Any, Any] | list[Any], path: str) -> Iterator[Slot]:
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if isinstance(value, torch.Tensor):
            yield Slot(table, key, value, f"{path}[{key!r}]")
        elif isinstance(value, dict | list):  # L-BFGS keeps its history in lists.
            yield from _state_slots(value, f"{path}[{key!r}]")
