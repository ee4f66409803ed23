"""Turning a verdict into CUDA's error, with our note on it."""

from collections.abc import Callable
from typing import Any

import torch

from .call import Refusal
from .explain import explain
from .machine import Machine, current, state
from .placement import Placement
from .torch_private import undispatched, unseen

_MOST_LOANS = 256


class Leniency:
    """Who hears of a machine's placement errors, and whether the program is spared them."""

    def __init__(self, machine: Machine) -> None:
        self.collect: Callable[[Refusal], None] | None = None
        self.keep_going = False
        # By the id of a device object, which the entry keeps from being used again.
        self.loans: dict[int, tuple[torch.device, Placement]] = {}


def refuse(refusal: Refusal | None) -> None:
    """Raise the refusal, if there is one. Where this returns, go on as if all were in place."""
    if refusal is None:
        return
    leniency = current().part(Leniency)
    if leniency.collect is not None and refusal.misplaced:
        with unseen(), undispatched():
            leniency.collect(refusal)
        if leniency.keep_going:
            return
    raise _error_for(refusal)


def _error_for(refusal: Refusal) -> Exception:
    error = refusal.error(refusal.message)
    with unseen(), undispatched():
        error.add_note(explain(refusal))
    return error


def lent(device: torch.device, tag: Placement | None) -> torch.device:
    """`device`, a new object that a CPU tensor with this tag gives as its own."""
    machine = state.machine
    if tag is not None and machine is not None and machine.options.keep_going:
        loans = machine.part(Leniency).loans
        loans[id(device)] = device, tag.origin
        if len(loans) > 2 * _MOST_LOANS:
            for key in list(loans)[:_MOST_LOANS]:
                loans.pop(key, None)
    return device


def lender_of(device: Any) -> Placement | None:
    """The root cause of a tensor that is on the CPU because of `device=other.device`."""
    loan = current().part(Leniency).loans.get(id(device))
    return loan[1] if loan else None
