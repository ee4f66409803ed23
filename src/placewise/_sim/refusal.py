"""Turning a verdict into CUDA's error, with our note on it."""

from collections.abc import Callable

from .explain import explain
from .machine import Machine, current
from .rules.verdict import Refusal
from .torch_private import undispatched, unseen


class Leniency:
    """Who takes a machine's placement errors in place of the program, if anyone does."""

    def __init__(self, machine: Machine) -> None:
        self.collect: Callable[[Exception, Refusal], None] | None = None


def refuse(refusal: Refusal | None) -> None:
    """Raise the refusal, if there is one. Where this returns, go on as if all were in place."""
    if refusal is None:
        return
    collect = current().part(Leniency).collect
    if collect is None or not refusal.misplaced:
        raise _error_for(refusal)
    collect(_error_for(refusal), refusal)


def _error_for(refusal: Refusal) -> Exception:
    error = refusal.error(refusal.message)
    with unseen(), undispatched():
        error.add_note(explain(refusal))
    return error
