"""Modules that have more to do in a move than parameters and buffers can show.

An RNN packs its weights for cuDNN, a torchmetrics metric has its state in plain attributes, and a
Lightning module records its device. They do this in their own `_apply` or `to`.
"""

from collections.abc import Callable, Iterable

import torch
from torch.nn import Module

from placewise._torch_private import convert_module, converts_itself
from placewise._tree.module_state import slots_of

from .convert import Transfer


class Followers:
    """Lets such modules catch up, once their parameters and buffers have moved."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules = list({id(module): module for module in modules}.values())
        self._homes: dict[int, tuple[Module, torch.device]] = {}
        self._told: list[Module] = []
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def follow(self, transfer: Transfer) -> None:
        for module in self._modules:
            if converts_itself(module):
                _convert_the_rest(module, self._recording(module, transfer))
        for module in self._modules:
            if transfer.device is not None and _overrides_to(module):
                self._told.append(module)
                module.to(transfer.device)

    def go_back(self) -> None:
        for module, home in self._homes.values():
            _convert_the_rest(module, self._returning(home))
        for module in self._told:
            devices = {slot.tensor.device for slot in slots_of(module, "")}
            if len(devices) == 1:
                module.to(devices.pop())

    def _recording(self, module: Module, transfer: Transfer) -> Callable[..., torch.Tensor]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            self._homes.setdefault(id(module), (module, tensor.device))
            moved = transfer.convert(tensor)
            if moved.is_meta:  # Its values could not be copied back.
                self._originals[id(moved)] = moved, tensor
            return moved

        return convert

    def _returning(self, home: torch.device) -> Callable[..., torch.Tensor]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self._originals:
                return self._originals[id(tensor)][1]
            return torch.zeros_like(tensor, device=home) if tensor.is_meta else tensor.to(home)

        return convert


def _convert_the_rest(module: Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    placed = [slot.tensor for slot in slots_of(module, "")]
    placed += [grad for parameter in module.parameters() if (grad := parameter.grad) is not None]
    identities = {id(tensor) for tensor in placed}
    convert_module(module, lambda tensor: tensor if id(tensor) in identities else convert(tensor))


def _overrides_to(module: Module) -> bool:
    own = (cls for cls in type(module).__mro__ if cls is not Module)
    return any("to" in vars(cls) for cls in own) and not isinstance(module, torch.jit.ScriptModule)
