"""The exact path: a dispatch mode that judges and places each aten operator of a call."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placewise._sim.core.call import Call
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import current
from placewise._sim.core.placement import (
    HOST,
    How,
    Placement,
    is_gpu,
    is_wrapper,
    settle,
    surroundings,
    tag_of,
    tensors_in,
)
from placewise._sim.core.refusal import refuse
from placewise._sim.core.schema import signature_of
from placewise._sim.core.torch_private import (
    C,
    dispatch_depth,
    dispatch_mode_at,
    faking,
    function_depth,
    pop_dispatch_mode,
    push_dispatch_mode,
    unseen,
)

from . import cpu_kernels, mode_stack, rng


class _Exact(TorchDispatchMode, mode_stack.Ours):
    """`guess` is where the tensors that C++ makes for itself are taken to be."""

    supports_higher_order_operators = True

    def __init__(self, guess: Placement, judging: bool) -> None:
        self.guess = guess
        self.judging = judging

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if faking():  # DTensor works out shapes this way. That mode always sits below ours.
            return op(*args, **kwargs)
        if not types and type(op) is torch._ops.OpOverload and signature_of(op).view:
            with unseen():
                if _is_tagged_memory(args[0]):  # There is nothing to judge, place or watch.
                    return op._op(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if types and any(map(is_wrapper, tensors)):
            # The subclass goes first. We see what it calls, in Python and in the dispatcher.
            mode_stack.turn_on()
            return NotImplemented
        if isinstance(op, torch._ops.HigherOrderOperator):  # Its branches are Python, and seen.
            return op(*args, **kwargs)
        signature, machine = signature_of(op), current()
        backend = machine.backend
        with unseen():
            tags = list(map(tag_of, tensors))
            target = self._target(tensors, tags, kwargs)
            call = Call(signature, args, kwargs, target.index)
            mixed = False
            for tag in tags:
                if tag is not None and tag.index != target.index and not tag.guessed:
                    mixed = len({t.index for t in tags if t and not t.guessed}) > 1
                    break
            if mixed and self.judging and not any(tensor.is_meta for tensor in tensors):
                refuse(backend.check_devices(call))
                if backend.is_checked_by_parts(call) and _all_dense(tensors):
                    return self._by_parts(call)
            if backend.is_run_by_parts(signature) and not any(
                tensor.is_nested for tensor in tensors
            ):
                return self._by_parts(call)
            if target.index == HOST:
                machine.watchers.operating_on_host(call)
                return _finish(call, cpu_kernels.invoke(call), target, mixed)
            refuse(backend.check_kernel(call, tensors))
            machine.watchers.operating(call, tensors)
            if signature.random and call["generator"] is None:
                with rng.drawing(target.index):
                    return _finish(call, cpu_kernels.run(call, tensors), target, True)
            if not (signature.extension and tensors and _all_dense(tensors)):
                return _finish(call, cpu_kernels.run(call, tensors), target, True)
        with mode_stack.seen():
            result = cpu_kernels.run_extension(call)
        with unseen():
            return _finish(call, result, target, True)

    def _target(
        self, tensors: list[torch.Tensor], tags: list[Placement | None], kwargs: dict[str, Any]
    ) -> Placement:
        device = kwargs.get("device")
        if device is not None:
            if not is_gpu(device):  # C++ copies a simulated tensor's options, which say `cpu`.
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


def _finish(call: Call, result: Any, target: Placement, on_gpu: bool) -> Any:
    settle(result, target)
    if on_gpu:
        current().watchers.operated(call, result)
    return result


def _is_tagged_memory(tensor: Any) -> bool:
    try:
        return tensor.untyped_storage()._placewise is not None
    except (AttributeError, RuntimeError):  # a wrapped number, or a layout with no storage
        return False


def _all_dense(tensors: list[torch.Tensor]) -> bool:
    return all(t.layout == torch.strided and not (t.is_nested or t.is_quantized) for t in tensors)


def _top() -> Any:
    depth = dispatch_depth()
    return dispatch_mode_at(depth - 1) if depth else None


class suspended:
    """Steps out of the dispatch mode, if it is on, for a call that is accounted for elsewhere."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = _top()
        if isinstance(self._outer, _Exact):
            pop_dispatch_mode()

    def __exit__(self, *_: object) -> None:
        if isinstance(self._outer, _Exact):
            push_dispatch_mode(self._outer)


class exactly(suspended):
    """Runs its body under the dispatch mode. An inner one takes an outer one's place meanwhile.

    Tensors that C++ makes for itself are guessed to be where `placement` is.
    """

    __slots__ = ("_before", "_depth", "_mode")

    def __init__(self, placement: Placement | None, judging: bool = True) -> None:
        self._mode = _Exact((placement or Placement(HOST, How.UNKNOWN)).as_guess(), judging)

    def __enter__(self) -> None:
        self._depth = function_depth()
        self._before, surroundings.guess = surroundings.guess, self._mode.guess
        super().__enter__()
        push_dispatch_mode(self._mode)

    def __exit__(self, *_: object) -> None:
        surroundings.guess = self._before
        if _top() is self._mode:
            pop_dispatch_mode()
        super().__exit__()
        if function_depth() > self._depth:
            mode_stack.turn_off()  # It was turned on for a subclass.


def clear_dispatch_stack() -> None:
    """Remove whatever an interrupt has left behind."""
    surroundings.guess = None
    while isinstance(_top(), _Exact):
        pop_dispatch_mode()
