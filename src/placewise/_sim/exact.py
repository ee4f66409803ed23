"""The exact path: a dispatch mode that judges and places each aten operator of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import kernels, modes, random_streams
from .frames import user_site
from .machine import HOST, current
from .placement import PLAIN_TYPES, How, Placement, settle, tag_of, tensors_in
from .refusal import refuse
from .rules.operators import is_judged_by_its_parts, judge
from .rules.table import is_extension, signature_of
from .rules.verdict import Call
from .torch_private import (
    C,
    dispatch_depth,
    dispatch_mode_at,
    no_dispatch_override,
    pop_dispatch_mode,
    push_dispatch_mode,
    unseen,
)


class _Exact(TorchDispatchMode, modes.Ours):
    """`guess` is where the tensors that C++ makes for itself are taken to be."""

    def __init__(self, guess: Placement, judging: bool) -> None:
        self.guess = guess
        self.judging = judging

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        for tensor in tensors:
            kind = type(tensor)
            if kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not no_dispatch_override:
                # The subclass goes first. We see what it calls, in Python and in the dispatcher.
                modes.turn_on()
                return NotImplemented
        with unseen():
            tags = [tag_of(tensor) for tensor in tensors]
            known = {tag.index for tag in tags if tag and not tag.guessed}
            target = self._target(tensors, tags, kwargs)
            call = Call(signature_of(op), args, kwargs, target.index)
            dense = all(map(_is_dense, tensors))
            if len(known) > 1 and self.judging and not any(t.is_meta for t in tensors):
                refuse(judge(call))
                if is_judged_by_its_parts(call) and dense:
                    return self._by_parts(call)
            signature = call.signature
            implicit = signature.kind == "composite" and signature.composite == _IMPLICIT
            if implicit and dense:  # Autograd, which would have taken it apart, is off.
                return self._by_parts(call)
            if target.index == HOST:
                return self._finish(call, op(*args, **kwargs), target, len(known) > 1)
            kernels.check(call, tensors)
            if signature.random and call["generator"] is None:
                with random_streams.drawing(target.index):
                    return self._finish(call, kernels.run(call, tensors), target, True)
            if not (is_extension(signature.namespace) and dense and tensors):
                return self._finish(call, kernels.run(call, tensors), target, True)
        with modes.seen():
            result = kernels.run_foreign(call, tensors)
        with unseen():
            return self._finish(call, result, target, True)

    def _finish(self, call: Call, result: Any, target: Placement, on_gpu: bool) -> Any:
        settle(result, target)
        for watcher in current().watchers if on_gpu else ():
            watcher.operated(call, result)
        return result

    def _target(
        self, tensors: list[torch.Tensor], tags: list[Placement | None], kwargs: dict[str, Any]
    ) -> Placement:
        device = kwargs.get("device")
        if device is not None:
            if device.type != "cuda":  # C++ copies a simulated tensor's options, which say `cpu`.
                return self.guess
            kwargs["device"] = torch.device("cpu")  # Only TorchScript gets here with a GPU.
            return Placement(current().checked(device.index), How.MADE, user_site())
        guess = host = None
        for position, (tensor, tag) in enumerate(zip(tensors, tags, strict=True)):
            if tag is None or tag.guessed:
                guess = guess or tag or self.guess
            elif tag.index != HOST:
                return tag.derived
            elif tensor.dim() and (position == 0 or tensor.is_floating_point()):
                host = host or tag  # not a scalar or an index, which may accompany a GPU tensor
        if guess is None and tags:
            return (host or tags[0] or self.guess).for_result()
        return host.as_guess() if host else guess or self.guess

    def _by_parts(self, call: Call) -> Any:
        key = getattr(C.DispatchKey, call.signature.composite)
        push_dispatch_mode(self)
        try:
            return call.signature.operator._op_dk(key, *call.args, **call.kwargs)
        finally:
            pop_dispatch_mode()


# Set here, since torch wraps one found in the class body in a guard that imports `torch._dynamo`.
_Exact.__torch_dispatch__ = _Exact.dispatch  # type: ignore[method-assign,assignment]
_IMPLICIT = "CompositeImplicitAutograd"


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _top() -> Any:
    depth = dispatch_depth()
    return dispatch_mode_at(depth - 1) if depth else None


@contextmanager
def suspended() -> Iterator[None]:
    """Step out of the dispatch mode, if it is on, for a call that is accounted for elsewhere."""
    outer = _top()
    if not isinstance(outer, _Exact):
        yield
        return
    try:
        pop_dispatch_mode()
        yield
    finally:
        if _top() is not outer:
            push_dispatch_mode(outer)


@contextmanager
def exactly(guess: Placement | None, judging: bool = True) -> Iterator[None]:
    """Run under the dispatch mode. An inner one takes an outer one's place meanwhile."""
    mode = _Exact(guess or Placement(HOST, How.UNKNOWN, guessed=True), judging)
    with modes.kept_as_found(), suspended():
        try:
            push_dispatch_mode(mode)
            yield
        finally:
            if _top() is mode:
                pop_dispatch_mode()


def clear_dispatch_stack() -> None:
    """Remove any mode of ours that an interrupt has left behind."""
    while isinstance(_top(), _Exact):
        pop_dispatch_mode()
