"""A rank's end of a group: it starts steps, and finishes them in the order that NCCL would.

Starting a step copies its inputs and hands them to gloo. Its outputs are written when something
waits for it, on the thread that waits.
"""

import os
import re
import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from placewise._sim.core.call import Operand
from placewise._sim.core.frames import user_site, where
from placewise._sim.core.machine import current, state
from placewise._sim.core.refusal import refuse

from . import rules
from .steps import Step, as_plain_memory
from .transport import Exchange, Header, Role

# Launchers report the first rank to end, and stop the others. That should be the one at fault.
_SECONDS_FOR_THE_CULPRIT = 3.0


class Communicator:
    """`names` are the ranks' numbers in the whole job, which notes use."""

    def __init__(self, gloo: Any, rank: int, names: Sequence[int], timeout: timedelta) -> None:
        self.gloo = gloo
        self.rank = rank
        self.names = names
        self.timeout = timeout
        self.used: list[int] = []  # the GPUs on which a collective has succeeded
        self.turns: Counter[tuple[int, Role]] = Counter()
        self.abandoned: list[Exchange] = []  # gloo stalls on a buffer that is freed in mid-message
        self._pending: list[Operation] = []
        self._to_self: dict[int, Operation] = {}  # by turn, until its counterpart is started
        self._starting = threading.Lock()

    def start(self, step: Step, index: int | None, operands: Sequence[Operand] = ()) -> "Operation":
        """`index` is the GPU that the step runs on, if that is known."""
        with as_plain_memory():
            for earlier in list(self._pending):
                if earlier.is_ready() or (earlier.is_collective and step.needs(earlier.step)):
                    self.finish(earlier)
            operation = Operation(self, step, index, operands)
            with self._starting:
                operation.start()
                self._pending.append(operation)
                if not operation.is_collective and operation.peers == [self.rank]:
                    self._pair_with_self(operation)
        state.operations += 1
        if operation.is_collective and index is not None and index not in self.used:
            self.finish(operation)  # NCCL makes a communicator for a new GPU, and waits for it.
            self.used.append(index)
        return operation

    def _pair_with_self(self, operation: "Operation") -> None:
        turn = self.turns[self.rank, operation.step.role]
        if (other := self._to_self.pop(turn, None)) is None:
            self._to_self[turn] = operation
        else:
            operation.twin, other.twin = other.own_end, operation.own_end

    def finish(self, operation: "Operation", timeout: timedelta | None = None) -> None:
        """Collectives share a stream, so one that has finished implies all before it."""
        pending = list(self._pending)
        earlier = pending[: pending.index(operation)] if operation in pending else []
        if operation.is_collective:
            for other in earlier:
                if other.is_collective:
                    self._complete(other, timeout)
        self._complete(operation, timeout)
        for other in earlier:
            if not other.is_collective and other.is_ready():
                self._complete(other, timeout)

    def drain(self, *roles: Role) -> None:
        """Finish what has one of these roles, and whatever else needs no waiting."""
        for operation in list(self._pending):
            if operation.step.role in roles or operation.is_ready():
                self.finish(operation)

    def _complete(self, operation: "Operation", timeout: timedelta | None) -> None:
        try:
            with as_plain_memory():
                operation.complete(timeout or self.timeout)
        finally:
            with self._starting:
                if operation in self._pending:
                    self._pending.remove(operation)


class Operation:
    """A step that has been started."""

    def __init__(
        self, communicator: Communicator, step: Step, index: int | None, operands: Sequence[Operand]
    ) -> None:
        self.communicator = communicator
        self.step = step
        self.is_collective = step.role is Role.MEMBER
        everyone = range(len(communicator.names))
        self.peers = list(everyone if self.is_collective else (*step.sends, *step.receives))
        self.error: BaseException | None = None
        self._operands = operands
        self._payloads = step.payloads()
        self._exchanges: dict[int, Exchange] = {}
        self._done = False
        self._completing = threading.Lock()
        site = user_site()
        gpu = None if index is None else current().visible()[index]
        self._header = Header(step.call, where(site) if site else "", _node(), gpu)
        self.own_end = self._end_for(communicator.rank)
        # What this rank gets from itself: in a collective its own part, else a send of its own.
        self.twin = self.own_end if self.is_collective else None

    def _end_for(self, peer: int) -> tuple[Header, torch.Tensor]:
        payload = self._payloads.get(peer, torch.empty(0, dtype=torch.uint8))
        expecting = self.step.receives[peer].nbytes if peer in self.step.receives else 0
        return self._header._replace(sending=len(payload), expecting=expecting), payload

    def start(self) -> None:
        communicator, role = self.communicator, self.step.role
        for peer in self.peers:
            communicator.turns[peer, role] += 1
            if peer != communicator.rank:
                given = communicator.gloo, peer, role, communicator.turns[peer, role]
                self._exchanges[peer] = self._reach(peer, Exchange, *given, *self._end_for(peer))

    def is_ready(self) -> bool:
        """Whether every peer has made its call, so that completing would not wait for one."""
        if self.communicator.rank in self.peers and self.twin is None:
            return self._done
        return all(exchange.is_answered() for exchange in list(self._exchanges.values()))

    def complete(self, timeout: timedelta) -> None:
        with self._completing:
            if self.error is not None:
                raise self.error
            if self._done:
                return
            try:
                self._judge(self._headers(timeout))
                self.step.deliver(self._arrivals(timeout))
            except BaseException as error:
                self.error = error
                self.communicator.abandoned += self._exchanges.values()
                raise
            finally:
                self._done = True
                self._exchanges, self._payloads = {}, {}

    def _headers(self, timeout: timedelta) -> dict[int, Header]:
        headers = {p: self._reach(p, it.header, timeout) for p, it in self._exchanges.items()}
        if self.twin is not None:
            headers[self.communicator.rank] = self.twin[0]
        elif self.communicator.rank in self.peers:
            refuse(rules.unmatched_with_self(self.step.role))
        return headers

    def _judge(self, headers: dict[int, Header]) -> None:
        rank, names = self.communicator.rank, self.communicator.names
        refuse(rules.shared_gpu({**headers, rank: self._header}, rank, names, self._operands))
        for peer, header in headers.items():
            refuse(rules.disagreement(self._end_for(peer)[0], names[rank], header, names[peer]))

    def _arrivals(self, timeout: timedelta) -> dict[int, torch.Tensor]:
        arrivals = {p: self._reach(p, it.payload, timeout) for p, it in self._exchanges.items()}
        return arrivals | ({self.communicator.rank: self.twin[1]} if self.twin else {})

    def _reach(self, peer: int, action: Callable[..., Any], *args: Any) -> Any:
        """gloo raises a plain `RuntimeError` both for a timeout and for a closed connection."""
        try:
            return action(*args)
        except RuntimeError as error:
            waited = re.search(r"Timed out waiting (\d+)ms", str(error))
        name = self.communicator.names[peer]
        if waited:
            refuse(rules.timed_out(self.step.call, name, int(waited[1])))
        time.sleep(_SECONDS_FOR_THE_CULPRIT)
        refuse(rules.peer_lost(self.step.call, name))


def _node() -> int:
    """Which machine this rank plays on. One computer may run a launcher for each of several."""
    names = ("NCCL_HOSTID", "GROUP_RANK", "NODE_RANK")
    return zlib.crc32(repr([socket.gethostname(), *map(os.environ.get, names)]).encode())
