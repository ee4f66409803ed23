"""The stay of modules and optimizers on a stage's device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from placewise._move.convert import Transfer, name_leaf
from placewise._move.module_overrides import Followers
from placewise._move.modules import outside_autograd, replace_values
from placewise._tree.module_state import Owner, Slot, slots_of, submodules

from .immovable import refuse_if_pinned
from .parameter_swap import Parked, brought_back

_lock = threading.RLock()
_active: list["_Visit"] = []


@contextmanager
def visiting(owners: Sequence[Owner], device: torch.device) -> Iterator[None]:
    """Keep `owners` on `device` for the length of the block."""
    with _lock, outside_autograd():
        visit = _Visit(owners, device)
        if any(other.device != device for other in visit.in_other_threads()):
            raise RuntimeError(
                f"Cannot move to {device} a model that a stage in another thread is using on "
                "another device. Wait for that stage to end, or give this thread a copy."
            )
        visit.arrive()
        _active.append(visit)
    try:
        yield
    finally:
        with _lock, outside_autograd():
            _active.remove(visit)
            visit.end()


class _Visit:
    def __init__(self, owners: Sequence[Owner], device: torch.device) -> None:
        self.device = device
        self._thread = threading.get_ident()
        self._owners = owners
        self._slots = self._current_slots()  # These keep alive the tensors whose ids are keys.
        self._homes = {id(slot.tensor): slot.tensor.device for slot in self._slots}
        self._parked: dict[int, Parked] = {}
        self._copies: dict[int, torch.Tensor] = {}  # Of buffers and state, by the original's id.
        self._followers = Followers(module for owner in owners for module in submodules(owner))
        self._inherited: list[_Visit] = []

    def in_other_threads(self) -> list["_Visit"]:
        """The visits of other threads that share a tensor with this one."""
        return [
            other
            for other in _active
            if other._thread != self._thread and not other._homes.keys().isdisjoint(self._homes)
        ]

    def arrive(self) -> None:
        for owner in self._owners:
            refuse_if_pinned(owner, self.device)
        try:
            for slot in self._slots:
                try:
                    self._move_in(slot)
                except Exception as error:
                    name_leaf(error, slot.path)
                    raise
            # With nothing to move there is nothing to follow, unless all is in plain attributes.
            if self._parked or self._copies or not self._slots:
                self._followers.follow(Transfer(self.device))
        except BaseException:
            self._undo()
            raise

    def end(self) -> None:
        """Leave, or if another thread is still using the tensors, have it do that for us."""
        if others := self.in_other_threads():
            others[0]._inherited.append(self)
            return
        with ExitStack() as later:
            for visit in self._inherited:
                visit._thread = self._thread
                later.callback(visit.end)
            self._leave()

    def _current_slots(self) -> list[Slot]:
        slots = []
        for position, owner in enumerate(self._owners):
            name = type(owner).__name__
            slots += slots_of(owner, f"{name}#{position}" if position else name)
        return slots

    def _move_in(self, slot: Slot) -> None:
        tensor = slot.tensor
        if self._homes[id(tensor)] == self.device:
            return
        if slot.is_parameter and id(tensor) not in self._parked:
            self._parked[id(tensor)] = Parked(tensor, self.device)
        if id(tensor) in self._parked:
            slot.put(tensor)  # A scripted module holds the contents, not the Python object.
            return
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor.to(self.device)
        slot.put(self._copies[id(tensor)])

    def _undo(self) -> None:
        for parked in self._parked.values():
            parked.restore(keep_changes=False)
        for slot in self._slots:
            slot.put(slot.tensor)
        self._followers.go_back()

    def _leave(self) -> None:
        slots = self._current_slots()
        # One failure must not strand the other tensors. The callbacks run last to first.
        with ExitStack() as steps:
            steps.callback(self._followers.go_back)
            steps.callback(self._return_slots, slots)
            for parked in self._parked.values():
                steps.callback(parked.restore, keep_changes=True)

    def _return_slots(self, slots: list[Slot]) -> None:
        by_place = {(id(slot.table), slot.key): slot.tensor for slot in self._slots}
        by_copy = {
            id(self._copies[id(slot.tensor)]): slot.tensor
            for slot in self._slots
            if id(slot.tensor) in self._copies
        }
        returned: dict[int, torch.Tensor] = {}
        for slot in slots:
            tensor = slot.tensor
            if id(tensor) not in returned:
                original = by_copy.get(id(tensor))
                former = by_place.get((id(slot.table), slot.key))
                returned[id(tensor)] = self._return(slot, original, former)
            slot.put(returned[id(tensor)])
        if self.device.type == "meta":
            self._drop_state_without_values()

    def _drop_state_without_values(self) -> None:
        for owner in self._owners:
            if isinstance(owner, torch.optim.Optimizer):
                for slot in slots_of(owner, ""):
                    parameter = slot.follows
                    if parameter is not None and slot.tensor.is_meta and not parameter.is_meta:
                        owner.state.pop(parameter, None)

    def _return(
        self, slot: Slot, original: torch.Tensor | None, former: torch.Tensor | None
    ) -> torch.Tensor:
        """The tensor of `slot` at home. It is a copy of `original`, or has replaced `former`."""
        tensor = slot.tensor
        home = self._home(slot, original, former)
        if tensor.device == home:
            return tensor
        if tensor.is_meta:
            return next((each for each in (original, former) if each is not None), tensor)
        if not slot.is_parameter:
            return brought_back(tensor, original, home)
        grad = None if tensor.grad is None else tensor.grad.to(home)
        replace_values(tensor, tensor.data.to(home), grad)
        return tensor

    def _home(
        self, slot: Slot, original: torch.Tensor | None, former: torch.Tensor | None
    ) -> torch.device:
        for known in (slot.tensor, original):
            if id(known) in self._homes:
                return self._homes[id(known)]
        if slot.follows is not None:
            return slot.follows.device  # The parameter has gone home already.
        if former is not None:
            return self._homes[id(former)]
        if slot.tensor.device != self.device:
            return slot.tensor.device
        # A tensor added during the visit goes with the nearest one that was there before.
        path = slot.path
        while path := path.rpartition(".")[0]:
            for neighbour in self._slots:
                if neighbour.path.startswith(f"{path}."):
                    return self._homes[id(neighbour.tensor)]
        return self.device
