"""One message each way between two ranks, carried as bytes by gloo's point-to-point calls.

Bytes serve every dtype, and these calls need no thread of ours and call no Python from gloo's.
"""

import enum
import json
import zlib
from datetime import timedelta
from typing import Any, NamedTuple

import torch

_HEADER_BYTES = 1024
_LONGEST_SITE = 60  # characters, of which JSON may spell each with twelve
_TAGS = 1 << 30  # for headers, and as many again for payloads


class Role(enum.IntEnum):
    """A rank's part in an exchange. Exchanges pair up in order, each with its counterpart."""

    MEMBER = 0  # of a collective
    SENDER = 1
    RECEIVER = -1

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
