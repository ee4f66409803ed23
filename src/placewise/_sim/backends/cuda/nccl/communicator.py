"""A rank's end of a group: it starts steps, and finishes them.

Starting a step copies its inputs and hands them to gloo. Its outputs are written when something
waits for it, on the thread that waits. `races.order` has the group as a stream of its GPU.

Which calls share a communicator and a stream follows `pointToPoint` in c10d/ProcessGroupNCCL.cpp.
"""

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing.util
import os
import re
import socket
import threading
import time
import weakref
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from placewise._sim.backends.cuda.streams.order import Mark, nccl_queue
from placewise._sim.backends.cuda.streams.races import Races
from placewise._sim.core.call import Operand
from placewise._sim.core.frames import user_site, where
from placewise._sim.core.machine import current, state
from placewise._sim.core.refusal import refuse

from . import hangs, rules
from .transport import Exchange, Header, OwnExchange, Role, Step, as_plain_memory, check_connection

# Launchers report the first rank to end, and stop the others. That should be the one at fault.
_SECONDS_FOR_THE_CULPRIT = 3.0
_SECONDS_FOR_THE_OTHERS = 1.0  # to read the same posts, before this rank ends and takes the store
_LAST_WAIT = timedelta(seconds=30)  # of a process that is ending, for its receivers
# A send of up to this many bytes may fit NCCL's buffers (4 MiB for each channel), and so may end
# before its receiver starts.
_BUFFERED = 32 << 20
_LAUNCHES_KEPT = 16  # of each stream. Forgetting older ones can only hide a hang.
_JOINING = Step("the group's first call, which each of its ranks must make")
_numbers = itertools.count()
_communicators: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
# Large sends that a stream waits for. The next call of any group comes after them.
_holding_back: "weakref.WeakSet[Operation]" = weakref.WeakSet()


class Communicator:
    """`names` are the ranks' numbers in the whole job, which notes use."""

    def __init__(
        self, gloo: Any, store: Any, rank: int, names: Sequence[int], timeout: timedelta, name: str
    ) -> None:
        self.number = next(_numbers)
        self.name = name  # the same on each rank, or empty if torch.distributed did not make it
        self.gloo = gloo
        self.rank = rank
        self.names = names
        self.timeout = timeout
        self.is_eager = False  # It has a device_id, so all its calls share one stream.
        self.has_joined = False  # whether this rank has begun the communicator of all ranks
        self.batch: list[Operation] | None = None  # while coalescing
        self.used: list[int] = []  # the GPUs on which a collective has succeeded
        self.turns: Counter[tuple[int, Role]] = Counter()
        self.abandoned: list[object] = []  # gloo stalls on a buffer that is freed in mid-message
        self._pending: list[Operation] = []
        self._store = store
        # By the peer whose plain sends and receives run on it, or `None` for the group's own.
        self._streams: dict[int | None, deque[hangs.Launch]] = defaultdict(
            lambda: deque(maxlen=_LAUNCHES_KEPT)
        )
        self._launches_to_post = 0
        self._connected: set[tuple[int, Role]] = set()  # where a message has got through
        self.to_self: dict[Any, Any] = {}
        self._starting = threading.Lock()
        self.last_calls: dict[int, str] = {}  # by peer
        _communicators.add(self)

    def channel(self, sender: int, receiver: int, role: Role) -> str:
        return f"{self.name} {self.names[sender]} {self.names[receiver]} {role}"

    def start(
        self, step: Step, index: int | None, operands: Sequence[Operand] = (), later: bool = False
    ) -> "Operation":
        """`index` is the step's GPU, if known. With `later`, the program waits for it later."""
        hangs.calling()
        for send in list(_holding_back):
            send.communicator.finish(send)
        if self.batch is not None and step.role and not self.is_eager:
            step = dataclasses.replace(step, call=f"batched {step.call}", role=step.role.in_batch)
        queue = nccl_queue(current().selected() if index is None else index, self.number)
        with as_plain_memory():
            races = current().part(Races)
            mark = races.collective_started(step.call, queue, step.uses(), later)
            for earlier in list(self._pending):
                if earlier.is_ready() or (earlier.is_collective and step.needs(earlier.step)):
                    self.finish(earlier)
            if not self.has_joined and step.role not in (Role.SENDER, Role.RECEIVER):
                self._join(Operation(self, _JOINING, index, operands), waits=bool(step.role))
            operation = Operation(self, step, index, operands)
            operation.index, operation.mark = queue[0], mark
            with self._starting:
                operation.start()
                self._pending.append(operation)
        state.operations += 1
        if operation.is_collective and index is not None and index not in self.used:
            self.finish(operation)  # NCCL makes a communicator for a new GPU, and waits for it.
            self.used.append(index)
        if self.batch is not None:
            self.batch.append(operation)
        else:
            is_plain = not (operation.is_collective or self.is_eager)
            self._launch([operation], operation.peers[0] if is_plain else None)
        return operation

    def start_batch(self) -> None:
        self.batch = []

    def end_batch(self) -> list["Operation"]:
        operations, self.batch = self.batch or [], None
        self._launch(operations, None)
        return operations

    def _join(self, joining: "Operation", waits: bool) -> None:
        """A first batch waits for all ranks. A first collective does so by itself."""
        self.has_joined = True
        joining.start()
        self.abandoned += joining.exchanges.values()
        if waits:
            self.finish(joining)

    def _launch(self, operations: Sequence["Operation"], stream: int | None) -> None:
        """Put calls on one of NCCL's streams. Collectives alone cannot wait behind each other."""
        makes = [call for operation in operations for call in operation.calls(own=True)]
        needs = [call for it in operations if not it.is_buffered for call in it.calls(own=False)]
        if not makes:
            return
        self._streams[stream].append(hangs.Launch(operations[0].text(), makes, needs))
        if not all(operation.is_collective for operation in operations):
            self._launches_to_post = _LAUNCHES_KEPT
        if self._launches_to_post:
            self._launches_to_post -= 1
            streams = list(self._streams.values())
            if table := hangs.queued_for_ever(self._store, self.rank, self.names, streams):
                self._streams.clear()
                hangs.queued_for_ever(self._store, self.rank, self.names, [])
                refuse(rules.queued_for_ever(table))

    def wait(self, operation: "Operation") -> None:
        """Hold back the current stream. Only a send, which has no output, lets the host go on.

        The first to a peer does not, since NCCL connects the two on the host.
        """
        way = operation.peers[0], operation.step.role
        if not operation.is_send or way not in self._connected or operation.is_ready():
            self.finish(operation)
            return
        _finish_sends_at_exit(os.getpid())
        if not operation.is_buffered:
            _holding_back.add(operation)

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

    def drain(self, picks: Callable[["Operation"], bool], timeout: timedelta | None = None) -> None:
        """Finish what is picked, and whatever else needs no waiting."""
        for operation in list(self._pending):
            if picks(operation) or operation.is_ready():
                self.finish(operation, timeout)

    def _complete(self, operation: "Operation", timeout: timedelta | None) -> None:
        try:
            with as_plain_memory():
                operation.complete(timeout or self.timeout)
            if operation.peers != [self.rank]:
                self._connected.add((operation.peers[0], operation.step.role))
        finally:
            _holding_back.discard(operation)
            with self._starting:
                if operation in self._pending:
                    self._pending.remove(operation)


@functools.cache
def _finish_sends_at_exit(process: int) -> None:
    """gloo would drop them. Unlike `atexit`, this also runs in a child of multiprocessing."""

    def finish() -> None:
        for communicator in list(_communicators):
            with contextlib.suppress(RuntimeError, ReferenceError):  # The receiver is told.
                communicator.drain(lambda operation: operation.is_send, _LAST_WAIT)

    multiprocessing.util.Finalize(None, finish, exitpriority=0)


class Operation:
    """A step that has been started."""

    index: int  # its GPU
    mark: Mark  # its end, in the order of that GPU's streams

    def __init__(
        self, communicator: Communicator, step: Step, index: int | None, operands: Sequence[Operand]
    ) -> None:
        self.communicator = communicator
        self.step = step
        self.is_collective = step.role is Role.MEMBER
        self.is_send = step.role > 0
        self.is_buffered = self.is_send and all(t.nbytes <= _BUFFERED for t in step.sends.values())
        everyone = range(len(communicator.names))
        self.peers = list(everyone if self.is_collective else (*step.sends, *step.receives))
        self.error: BaseException | None = None
        self._operands = operands
        self._payloads = step.payloads()
        self.exchanges: dict[int, Exchange | OwnExchange] = {}
        self._turns: dict[int, int] = {}
        self._done = False
        self._completing = threading.Lock()
        site = user_site()
        gpu = None if index is None else current().visible()[index]
        self._header = Header(step.call, where(site) if site else "", _node(), gpu)

    def _end_for(self, peer: int) -> tuple[Header, torch.Tensor]:
        payload = self._payloads.get(peer, torch.empty(0, dtype=torch.uint8))
        expecting = self.step.receives[peer].nbytes if peer in self.step.receives else 0
        return self._header._replace(sending=len(payload), expecting=expecting), payload

    def start(self) -> None:
        own, role = self.communicator, self.step.role
        for peer in self.peers:
            own.turns[peer, role] = self._turns[peer] = own.turns[peer, role] + 1
            given = role, self._turns[peer], *self._end_for(peer)
            if peer == own.rank:
                self.exchanges[peer] = OwnExchange(own.to_self, *given)
            else:
                self.exchanges[peer] = self._reach(peer, Exchange, own.gloo, peer, *given)

    def calls(self, own: bool) -> list[str]:
        """The names of its calls to other ranks, or else of their counterparts."""
        channel, rank, role = self.communicator.channel, self.communicator.rank, self.step.role
        return [
            f"{channel(rank, peer, role) if own else channel(peer, rank, role.counterpart)} {turn}"
            for peer, turn in self._turns.items()
            if peer != rank
        ]

    def text(self) -> str:
        peer = self.communicator.names[self.peers[0]]
        call = f"a send to rank {peer}" if self.is_send else f"a recv from rank {peer}"
        return hangs.called(self.step.call if self.is_collective else call, self._header.site)

    def is_ready(self) -> bool:
        """Whether every peer has made its call, so that completing would not wait for one."""
        return not self._absent()

    def complete(self, timeout: timedelta) -> None:
        with self._completing:
            if self.error is not None:
                raise self.error
            if self._done:
                return
            try:
                self._judge(self._headers(timeout))
                arriving = self.exchanges.items()
                self.step.deliver({p: self._reach(p, it.payload, timeout) for p, it in arriving})
            except BaseException as error:
                self.error = error
                self.communicator.abandoned += self.exchanges.values()
                raise
            finally:
                self._done = True
                self.exchanges, self._payloads = {}, {}

    def _headers(self, timeout: timedelta) -> dict[int, Header]:
        if self.communicator.rank in self._absent():
            refuse(rules.unmatched_with_self(self.step.role))
        if not hangs.wait_until(self.is_ready, timeout.total_seconds(), self._look):
            for peer in self._absent()[:1]:
                milliseconds = timeout // timedelta(milliseconds=1)
                refuse(rules.timed_out(self.step.call, self.communicator.names[peer], milliseconds))
        headers = {p: self._reach(p, it.header, timeout) for p, it in self.exchanges.items()}
        for peer, header in headers.items():
            self.communicator.last_calls[peer] = hangs.called(header.call, header.site)
        return headers

    def _absent(self) -> list[int]:
        return [peer for peer, it in list(self.exchanges.items()) if not it.is_answered()]

    def _post(self) -> dict[int, hangs.Waiting | None]:
        own, role = self.communicator, self.step.role.counterpart
        lacks = [
            (own.names[peer], own.channel(peer, own.rank, role), self._turns[peer])
            for peer in self._absent()
        ]
        made = {
            each.channel(each.rank, peer, role): count
            for each in sorted(_communicators, key=lambda each: each.number)
            for (peer, role), count in list(each.turns.items())
        }
        waiting = hangs.Waiting(self.step.call, self._header.site, lacks, made)
        return hangs.post_and_read(waiting) if own.name and lacks else {}

    def _look(self) -> None:
        own, posts = self.communicator, self._post()
        if own.names[own.rank] in (stuck := hangs.stuck(posts)):
            time.sleep(_SECONDS_FOR_THE_OTHERS)
            # One that was stuck may have raised by now, and be waiting in a later call.
            since = {n: post for n, post in self._post().items() if post and n not in stuck}
            hangs.mark_reported(posts[rank] for rank in stuck)
            refuse(rules.deadlock(hangs.table({**posts, **since}, {})))
        for peer in self._absent():
            self._reach(peer, self._check_absent, peer)

    def _check_absent(self, peer: int) -> None:
        try:
            check_connection(self.communicator.gloo, peer)
        except RuntimeError:
            if peer in self._absent():  # It may have made its call, and then ended.
                raise

    def _judge(self, headers: dict[int, Header]) -> None:
        rank, names = self.communicator.rank, self.communicator.names
        refuse(rules.shared_gpu({**headers, rank: self._header}, rank, names, self._operands))
        table = ""
        if len(headers) > 2 and any(header.call != self.step.call for header in headers.values()):
            calls = {names[p]: hangs.called(it.call, it.site) for p, it in sorted(headers.items())}
            table = "".join(f"\n  rank {name}  calls {call}" for name, call in calls.items())
        for peer, header in headers.items():
            own = self._end_for(peer)[0]
            refuse(rules.disagreement(own, names[rank], header, names[peer], table))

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
        own = self.communicator
        waiting = hangs.Waiting(self.step.call, self._header.site, [(name, "", 0)], {})
        posts = {**self._post(), own.names[own.rank]: waiting}
        table = hangs.table(posts, {name: own.last_calls.get(peer, "")})
        refuse(rules.peer_lost(self.step.call, name, table))


def _node() -> int:
    """Which machine this rank plays on. One computer may run a launcher for each of several."""
    names = ("NCCL_HOSTID", "GROUP_RANK", "NODE_RANK")
    return zlib.crc32(repr([socket.gethostname(), *map(os.environ.get, names)]).encode())
