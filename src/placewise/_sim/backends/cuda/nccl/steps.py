"""One rank's share of an NCCL call: what it sends, and what becomes of what it receives."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from placewise._sim.backends.cuda.races.regions import share_memory
from placewise._sim.backends.cuda.races.uses import Use
from placewise._sim.core.torch_private import undispatched, unseen

from .transport import Role

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


@dataclass(frozen=True)
class Reduction:
    """A `ReduceOp`. Its terms are combined in the order of the ranks, so all get the same bits."""

    name: str
    ranks: int
    factor: Any = None  # PREMUL_SUM's: a number, or a tensor of one

    def term(self, tensor: Tensor) -> Tensor:
        """NCCL averages floats by scaling each term, so half precision does not overflow."""
        if self.name == "PREMUL_SUM":
            return (_computable(tensor) * float(self.factor)).to(tensor.dtype)
        if self.name == "AVG" and tensor.is_floating_point():
            return (_computable(tensor) * (1 / self.ranks)).to(tensor.dtype)
        return tensor

    def total(self, terms: list[Tensor]) -> Tensor:
        total = functools.reduce(_COMBINE[self.name], map(_computable, terms))
        if self.name == "AVG" and not total.is_floating_point():
            return total.div(self.ranks, rounding_mode="trunc")
        return total


def _computable(tensor: Tensor) -> Tensor:
    """The CPU does no arithmetic on float8, nor on the wider unsigned integers."""
    if tensor.is_floating_point():
        return tensor.float() if tensor.itemsize == 1 else tensor
    return tensor.long() if tensor.itemsize > 1 and not tensor.is_signed() else tensor


@dataclass(frozen=True)
class Step:
    """`sends` and `receives` are by rank, this one's included.

    With a `reduction`, every rank's entry in `receives` is the one tensor that takes the total.
    """

    call: str  # in words, which must be the same on each rank
    sends: Mapping[int, Tensor] = field(default_factory=dict)
    receives: Mapping[int, Tensor] = field(default_factory=dict)
    reduction: Reduction | None = None
    role: Role = Role.MEMBER

    def payloads(self) -> dict[int, Tensor]:
        """Copies of what is to be sent, as bytes. Ranks that get the same tensor share a copy."""
        distinct = {id(tensor): tensor for tensor in self.sends.values()}
        copies = {key: self._bytes_of(tensor) for key, tensor in distinct.items()}
        return {rank: copies[id(tensor)] for rank, tensor in self.sends.items()}

    def _bytes_of(self, tensor: Tensor) -> Tensor:
        values = _values_of(tensor)
        if self.reduction:
            values = self.reduction.term(values)
        copy = torch.empty(values.nbytes, dtype=torch.uint8)
        _viewed_as(copy, values).copy_(values)
        return copy

    def deliver(self, payloads: Mapping[int, Tensor]) -> None:
        targets = {rank: _values_of(tensor) for rank, tensor in self.receives.items()}
        arrived = [_viewed_as(payloads[rank], target) for rank, target in targets.items()]
        if self.reduction and targets:
            targets[0].copy_(self.reduction.total(arrived))
            return
        for target, values in zip(targets.values(), arrived, strict=True):
            target.copy_(values)

    def needs(self, earlier: "Step") -> bool:
        """Whether this reads or writes memory that `earlier` writes."""
        written = [use.tensor for use in earlier.uses() if use.writes]
        return any(share_memory(use.tensor, other) for use in self.uses() for other in written)

    def uses(self) -> list[Use]:
        ends = ((self.sends, False), (self.receives, True))
        uses = (Use(tensor, writes) for tensors, writes in ends for tensor in tensors.values())
        return list({(id(use.tensor), use.writes): use for use in uses}.values())


def _values_of(tensor: Tensor) -> Tensor:
    """An alias with a version counter of its own, since autograd does not see NCCL's writes."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _viewed_as(payload: Tensor, like: Tensor) -> Tensor:
    return payload.view(like.dtype).view(like.shape) if like.numel() else torch.empty_like(like)


@contextmanager
def as_plain_memory() -> Iterator[None]:
    """Compute unnoticed by the simulator, autograd and any mode of the program's."""
    with unseen(), undispatched(), torch.inference_mode():
        yield
