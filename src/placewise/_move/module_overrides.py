"""Modules that have more to do in a move than parameters and buffers can show.

An RNN packs its weights for cuDNN, a torchmetrics metric has its state in plain attributes, and a
Lightning module records its device. They do this in their own `_apply` or `to`.
"""

from collections.abc import Callable, Iterable

import torch
from torch.nn import Module

from placewise._torch_private import call_apply, overrides_apply
from placewise._tree.module_state import slots_of

from .convert import Converter


class ModuleOverrides:
    """Calls those methods, once the parameters and buffers have moved."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules = list({id(module): module for module in modules}.values())
        self._origins: dict[int, tuple[Module, torch.device]] = {}
        self._called_to: list[Module] = []
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, converter: Converter) -> None:
        for module in self._modules:
            if overrides_apply(module):
                _convert_the_rest(module, self._recording(module, converter))
        for module in self._modules:
            if converter.device is not None and _overrides_to(module):
                self._called_to.append(module)
                module.to(converter.device)

    def undo(self) -> None:
        for module, origin in self._origins.values():
            _convert_the_rest(module, self._returning(origin))
        for module in self._called_to:
            devices = {slot.tensor.device for slot in slots_of(module, "")}
            if len(devices) == 1:
                module.to(devices.pop())

    def _recording(self, module: Module, converter: Converter) -> Callable[..., torch.Tensor]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            self._origins.setdefault(id(module), (module, tensor.device))
            moved = converter.convert(tensor)
            if moved.is_meta:  # Its values could not be copied back.
                self._originals[id(moved)] = moved, tensor
            return moved

        return convert

    def _returning(self, origin: torch.device) -> Callable[..., torch.Tensor]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self._originals:
                return self._originals[id(tensor)][1]
            return torch.zeros_like(tensor, device=origin) if tensor.is_meta else tensor.to(origin)

        return convert


def _convert_the_rest(module: Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    placed = [slot.tensor for slot in slots_of(module, "")]
    placed += [grad for parameter in module.parameters() if (grad := parameter.grad) is not None]
    identities = {id(tensor) for tensor in placed}
    call_apply(module, lambda tensor: tensor if id(tensor) in identities else convert(tensor))


def _overrides_to(module: Module) -> bool:
    own = (cls for cls in type(module).__mro__ if cls is not Module)
    return any("to" in vars(cls) for cls in own) and not isinstance(module, torch.jit.ScriptModule)
