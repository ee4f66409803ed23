"""Moving modules and optimizers in place, as `Module.to` does, but all or nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from placewise._torch_private import accepts_data, swap_contents
from placewise._tree.module_state import ModuleOrOptimizer, Slot, slots_of, submodules

from .convert import Converter, path_in_errors
from .module_overrides import ModuleOverrides


@contextmanager
def outside_autograd() -> Iterator[None]:
    """Tensors made here have no history, and can be trained even if the caller is inferring."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def replace_values(
    parameter: torch.Tensor, values: torch.Tensor, grad: torch.Tensor | None
) -> None:
    """Give a parameter new values and keep its identity, which tied weights and optimizers need."""
    if accepts_data(parameter, values):
        parameter.grad = None
        parameter.data = values
    else:
        values.requires_grad = parameter.requires_grad
        swap_contents(parameter, values)
    parameter.grad = grad


class InPlaceMove:
    """Makes every copy first, so that a failure leaves each owner as it was."""

    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._modules: list[torch.nn.Module] = []
        self._slots: list[Slot] = []
        self._parameters: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}

    def prepare(self, owner: ModuleOrOptimizer, path: str) -> None:
        self._modules += submodules(owner)
        with outside_autograd():
            for slot in slots_of(owner, path):
                with path_in_errors(slot.path):
                    self._copy(slot)
                self._slots.append(slot)

    def commit(self) -> None:
        if not self._slots and not self._modules:
            return
        converter = self._converter
        with outside_autograd():
            for parameter, values, grad in self._parameters.values():
                replace_values(parameter, values, grad)
            for slot in self._slots:
                slot.put(converter.done[id(slot.tensor)])
            ModuleOverrides(self._modules).run(converter)

    def _copy(self, slot: Slot) -> None:
        tensor, converter = slot.tensor, self._converter
        if not slot.is_parameter:
            if id(tensor) not in converter.done:
                converter.done[id(tensor)] = converter.convert(tensor, cast=not slot.keeps_dtype)
        elif id(tensor) not in self._parameters:
            converter.done[id(tensor)] = tensor
            if (values := converter.convert(tensor)) is not tensor:
                grad = None if tensor.grad is None else converter.convert(tensor.grad)
                self._parameters[id(tensor)] = tensor, values, grad
