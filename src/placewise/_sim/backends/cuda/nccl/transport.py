"""One rank's share of an NCCL call, and the messages that carry it.

gloo's point-to-point calls carry one message each way between two ranks, as bytes. Bytes serve
every dtype, and these calls need no thread of ours and call no Python from gloo's.
"""

import enum
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from placewise._sim.backends.cuda.streams.uses import TensorUse, share_memory
from placewise._sim.core.torch_private import undispatched, unseen

_HEADER_BYTES = 1024
_LONGEST_SITE = 60  # characters, of which JSON may spell each with twelve
_TAGS = 1 << 30  # for headers, and as many again for payloads
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class Role(enum.IntEnum):
    """A rank's part in an exchange. Exchanges pair up in order, each with its counterpart."""

    MEMBER = 0  # of a collective
    SENDER = 1
    RECEIVER = -1
    # In a group without a device_id, batched calls use another communicator than plain ones do.
    BATCH_SENDER = 2
    BATCH_RECEIVER = -2

    @property
    def in_batch(self) -> "Role":
        return Role(2 * self)

    @property
    def counterpart(self) -> "Role":
        return Role(-self)


class Header(NamedTuple):
    """What a rank tells a peer about its call, so that each can see whether the two agree."""

    call: str
    site: str
    node: int
    gpu: int | None  # the physical one, if it is known
    sending: int = 0  # bytes, to that peer
    expecting: int = 0


class Exchange:
    """Starts when it is made, and goes on while the program does.

    gloo aborts the process on a message that is longer than its buffer. So a payload's tag depends
    on its size: one of the wrong size never arrives, and the headers, of one size, tell why.
    """

    def __init__(
        self, gloo: Any, peer: int, role: Role, turn: int, header: Header, payload: torch.Tensor
    ) -> None:
        def header_tag(author: Role) -> int:
            return (turn * len(Role) + author) % (_TAGS - 1)

        def payload_tag(size: int) -> int:
            return _TAGS + zlib.crc32(f"{abs(role)} {turn} {size}".encode()) % _TAGS

        self._answer = bytearray(_HEADER_BYTES)
        self._received = torch.empty(header.expecting, dtype=torch.uint8)
        self._payloads = []
        # Receives go first, so a header that has arrived shows that its author is listening.
        if header.expecting:
            self._payloads.append(gloo.recv([self._received], peer, payload_tag(header.expecting)))
        self._headers = [gloo.recv([_tensor_on(self._answer)], peer, header_tag(role.counterpart))]
        self._headers.append(gloo.send([_tensor_on(_encoded(header))], peer, header_tag(role)))
        if header.sending:
            self._payloads.append(gloo.send([payload], peer, payload_tag(header.sending)))

    def is_answered(self) -> bool:
        """Whether the peer has made its call. gloo's own `is_completed` is false until a wait."""
        return self._answer[-1] != 0

    def header(self, timeout: timedelta) -> Header:
        _wait(self._headers, timeout)
        return Header(*json.loads(self._answer))

    def payload(self, timeout: timedelta) -> torch.Tensor:
        _wait(self._payloads, timeout)
        return self._received


class OwnExchange:
    """A rank's exchange with itself. `posted` has its messages that are yet to be received."""

    def __init__(
        self, posted: dict[Any, Any], role: Role, turn: int, header: Header, payload: Tensor
    ) -> None:
        posted[role, turn] = header, payload
        key = role.counterpart, turn
        self.is_answered = lambda: key in posted
        self.header = lambda timeout: posted[key][0]
        self.payload = lambda timeout: posted.pop(key)[1]


def check_connection(gloo: Any, peer: int) -> None:
    """gloo refuses to receive from a rank that has gone. Nothing is ever sent with this tag."""
    gloo.recv([torch.empty(1, dtype=torch.uint8)], peer, _TAGS - 1)


def _encoded(header: Header) -> bytearray:
    text = json.dumps(header._replace(site=header.site[-_LONGEST_SITE:]))
    return bytearray(text.ljust(_HEADER_BYTES), "ascii")


def _tensor_on(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _wait(works: list[Any], timeout: timedelta) -> None:
    while works:  # A second wait on one work would be for a second message.
        works.pop(0).wait(timeout)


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

    def uses(self) -> list[TensorUse]:
        ends = ((self.sends, False), (self.receives, True))
        uses = (
            TensorUse(tensor, writes) for tensors, writes in ends for tensor in tensors.values()
        )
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
