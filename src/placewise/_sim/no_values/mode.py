"""The dispatch mode that leaves kernels out. It is the last before them, in every thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.call import Call
from placewise._sim.core.machine import current, not_simulated, state
from placewise._sim.core.placement import home_of, is_wrapper, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import (
    C,
    dispatch_depth,
    dispatch_mode_at,
    faking,
    has_kernel,
    pop_dispatch_mode,
    push_dispatch_mode,
    resolve_lazy_views,
    unseen,
)
from placewise._sim.dispatch import mode_stack

from . import memory, operators, ranks
from .operators import Traits
from .results import OFTEN_EXACT, UPPER_BOUNDS, Lack


class _NoValues(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        machine = state.machine
        if machine is None or machine.options.values or faking():
            return op(*args, **kwargs)
        if types and any(map(is_wrapper, tensors_in((*args, *kwargs.values())))):
            return NotImplemented
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        resolve_lazy_views()
        traits = operators.traits_of(op)
        with unseen():
            if traits.by_parts and not any(t.is_nested for t in tensors_in(args)):
                with _again():
                    return op._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if traits.reads_nothing:
                return op._op(*args, **kwargs)
            if traits.collective:
                return _collective(traits, args, kwargs)
            result = (operation := operators.Operation(traits, args, kwargs)).run()
            return _at_upper_bound(operation) if result is Lack.SHAPE else result


# Set here, since torch wraps one found in the class body in a guard that imports `torch._dynamo`.
_NoValues.__torch_dispatch__ = _NoValues.dispatch  # type: ignore[method-assign,assignment]
_mode = _NoValues()


@contextmanager
def _again() -> Iterator[None]:
    """Let the mode see what its own handler calls."""
    push_dispatch_mode(_mode)
    try:
        yield
    finally:
        pop_dispatch_mode()


def _collective(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    op = traits.signature.operator
    keys = C.DispatchKeySet(C.DispatchKey.CPU)
    if has_kernel(op, "BackendSelect"):  # The simulated back end chooses there.
        keys = keys.add(C.DispatchKey.BackendSelect)
    with _again():
        result = op.redispatch(keys, *args, **kwargs)
    # The operators of c10d write to their first argument, and the functional ones return.
    in_place = traits.signature.namespace == "c10d"
    outputs = tensors_in([args[0] if in_place else result])
    alone = current().options.ranks is not None
    lacks_terms = alone and "reduce" in traits.signature.name
    if lacks_terms or any(memory.mark_of(home_of(tensor)) for tensor in tensors_in(args)):
        for tensor in outputs:
            memory.overwritten(tensor)
    if alone and in_place and type(result) is tuple:
        return result[0], ranks.finished(outputs)
    return result


def _at_upper_bound(call: Call) -> Any:
    bound = UPPER_BOUNDS.get(call.signature.name)
    if bound is None or call.signature.outputs:
        what = f"{call.signature.operator} on unknown values, which decide its result's shape"
        raise not_simulated(what, "Give the size, where it takes one, or run with values.")
    if call.signature.name not in OFTEN_EXACT:
        unknown = call["self"] is not None and memory.mark_of(home_of(call["self"]))
        is_even = call.signature.name == "nonzero" and unknown and unknown.share
        current().part(UnknownReads).count("shared evenly" if is_even else "largest shape")
    with _again():
        result = bound(call)
    for tensor in tensors_in([result]):
        memory.overwritten(tensor)
    return result


def _stack() -> list[Any]:
    modes = (dispatch_mode_at(level) for level in range(dispatch_depth()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]  # torch's own go apart.


def _restack(with_ours: bool) -> None:
    others = [mode for mode in _stack() if mode is not _mode]
    for _ in _stack():
        pop_dispatch_mode()
    for mode in [_mode, *others] if with_ours else others:
        push_dispatch_mode(mode)


def is_installed() -> bool:
    return _restack in mode_stack.followers


def install(patches: TorchPatches) -> None:
    def undo() -> None:
        mode_stack.followers[:] = [it for it in mode_stack.followers if it is not _restack]
        _restack(with_ours=False)

    patches.on_undo(undo)
    mode_stack.followers.append(_restack)
    _restack(with_ours=True)
