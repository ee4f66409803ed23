"""Objects with a `to` method.

The method knows what should move and what must stay, but it may work in place, and given a dtype
it may cast integers. So it runs on a copy whose floats are already cast, and gets only the device.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from placewise._tree.classify import Role
from placewise._tree.rebuild import Copy
from placewise._tree.walk import Node, walk

from .convert import Transfer
from .modules import InPlaceMove

_ANYTHING = (Role.CONTAINER, Role.SELF_MOVING, Role.UNKNOWN)


def move_by_method(
    node: Node, transfer: Transfer, in_place: InPlaceMove, made: dict[int, Any]
) -> Any:
    """The moved copy of an object, given the copies `made` so far of what encloses it."""
    enclosing = [id(outer.value) for outer in node.lineage()[:-1]]
    parts = {identity: made[identity] for identity in enclosing if identity in made}
    nodes = walk([(node.path(), node.value)], _ANYTHING, skip=enclosing)
    cast = Transfer(None, transfer.dtype)
    originals = {}
    for identity, part in nodes.items():
        if part.kind.role is Role.TENSOR:
            parts[identity] = cast(part.value)
            originals[id(parts[identity])] = part.value
        elif part.kind.role is Role.IN_PLACE and _is_in_plain_sight(part):
            in_place.prepare(part.value, part.path())
    private = Copy(nodes, parts).finish()
    if transfer.device is None:
        return private
    if private is node.value:
        private = _shallow_copy(private)
    moves = _SharedMoves(transfer, originals)
    try:
        with moves:
            moved = call_to(private, transfer.device)
    finally:
        for tensor, values in moves.overwritten.values():
            tensor.data = values
    if not moves.overwritten:
        return moved
    # The method assigned to `.data` of the input's own tensors, which now have their values back.
    replaced = {identity: transfer(originals[identity]) for identity in moves.overwritten}
    return Copy(walk([("", moved)], _ANYTHING, skip=enclosing), replaced).finish()


def call_to(value: Any, device: torch.device) -> Any:
    moved = value.to(device)
    return value if moved is None else moved


def _is_in_plain_sight(node: Node) -> bool:
    """Whether no unknown object, such as a trainer that the batch refers to, stands in the way."""
    return all(outer.kind.role is not Role.UNKNOWN for outer in node.lineage())


def _shallow_copy(value: Any) -> Any:
    try:
        return copy.copy(value)
    except TypeError:  # An extension type with no pickle support: there is no way to copy it.
        return value


class _SharedMoves(TorchFunctionMode):
    """Sends the method's `tensor.to(device)` calls through the transfer, so each happens once."""

    def __init__(self, transfer: Transfer, originals: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._transfer = transfer
        self._originals = originals
        self.overwritten: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", None) if args and id(args[0]) in self._originals else None
        if name == "__set__" and getattr(getattr(func, "__self__", None), "__name__", "") == "data":
            self.overwritten.setdefault(id(args[0]), (args[0], args[0].data))
        elif name == "to":
            device = args[1] if len(args) > 1 else kwargs.get("device")
            if isinstance(device, torch.device) and device == self._transfer.device:
                original, done = self._originals[id(args[0])], self._transfer.done
                if id(original) not in done:
                    done[id(original)] = self._transfer.convert(args[0])
                return done[id(original)]
        return func(*args, **kwargs)
