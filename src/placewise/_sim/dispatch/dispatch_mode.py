"""The exact path: a dispatch mode that judges and places each aten operator of a call."""

from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placewise._sim.core.call import Call
from placewise._sim.core.events import Copy
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import current, state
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
from placewise._sim.core.schema import VIEWS, signatures_named
from placewise._sim.core.torch_private import (
    C,
    dispatch_depth,
    dispatch_mode_at,
    faking,
    function_depth,
    keys_kept,
    pop_dispatch_mode,
    push_dispatch_mode,
    resolve_lazy_views,
    unseen,
)

from . import autocast, cpu_kernels, mode_stack, rng

# By their ids, which are quicker to hash.
_VIEWS = {id(it.operator) for name in VIEWS for it in signatures_named(name)}


class exactly(TorchDispatchMode):
    """Runs its body under the dispatch mode. An inner one takes an outer one's place meanwhile.

    Tensors that C++ makes for itself are guessed to be where `placement` is. It notes what the
    operators under it needed, which tells whether their call could be fast, and adds the names of
    those that run on a GPU to `operators`.
    """

    supports_higher_order_operators = True

    needed = False  # The mode did more than the fast path would have.
    needed_in_backward = False
    waited = False

    def __init__(
        self, placement: Placement | None, judging: bool = True, operators: set[str] | None = None
    ) -> None:
        self.guess = (placement or Placement(HOST, How.UNKNOWN)).as_guess()
        self.judging = judging
        self.operators = set() if operators is None else operators

    def __enter__(self) -> Self:
        self._depth = function_depth()
        self._before, surroundings.guess = surroundings.guess, self.guess
        self._outer = running_mode() and pop_dispatch_mode()
        push_dispatch_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        surroundings.guess = self._before
        if running_mode() is self:
            pop_dispatch_mode()
        if self._outer:
            push_dispatch_mode(self._outer)
            # A wrapper has the graph of its parts' calls.
            self._outer.needed_in_backward |= self.needed_in_backward
        if function_depth() > self._depth:
            mode_stack.turn_off()  # It was turned on for a subclass.

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if id(op) in _VIEWS and not types:
            with unseen():
                if _is_tagged_memory(args[0]):  # There is nothing to judge, place or watch.
                    return op._op(*args, **kwargs)
        if types and any(map(is_wrapper, tensors_in((*args, *kwargs.values())))) and not faking():
            # The subclass goes first. We see what it calls, in Python and in the dispatcher.
            self.needed = True
            mode_stack.turn_on()
            return NotImplemented
        # DTensor works out shapes with a fake mode, which always sits below ours. The branches of a
        # higher-order operator are Python, and so are seen.
        if faking() or not issubclass(type(op), torch._ops.OpOverload):
            self.needed = True
            return op(*args, **kwargs)
        resolve_lazy_views()
        machine = current()
        backend, watchers = machine.backend, machine.watchers
        signature, rows, by_parts, may_wait = cpu_kernels.traits_of(op, backend)
        with unseen():
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            tags = list(map(tag_of, tensors))
            target = self._target(tensors, tags, kwargs)
            call = Call(signature, args, kwargs, target.index)
            mixed = False
            for tag in tags:
                if tag is not None and tag.index != target.index and not tag.guessed:
                    mixed = len({t.index for t in tags if t and not t.guessed}) > 1
                    break
            if mixed and self._judge(call, tensors):
                return self._by_parts(call)
            if by_parts and not any(t.is_nested for t in tensors):
                return self._by_parts(call)
            if target.index == HOST:
                watchers.operating_on_host(call)
                return _finish(call, cpu_kernels.invoke(call), target, mixed)
            if signature.random:
                rng.recover_generator(call)
            self.operators.add(signature.name)
            met = cpu_kernels.rows_met(call, tensors, rows) if rows else ()
            for row in met:
                self.needed = True
                self.needed_in_backward |= row.backward
                if row.check:
                    refuse(row.check(call))
            waits = may_wait and backend.may_wait(call)
            if watchers:
                watchers.operating(call, tensors)
            own = signature.random or not (signature.extension and tensors and _all_dense(tensors))
            if own:
                result = _finish(call, cpu_kernels.run(call, tensors, met), target, True)
        if not own:
            with mode_stack.seen():
                result = cpu_kernels.run_extension(call)
            with unseen():
                _finish(call, result, target, True)
        if waits:
            self.waited = True
            state.syncs += 1
        return result

    def _judge(self, call: Call, tensors: list[torch.Tensor]) -> bool:
        """Check an operator that spans devices. Tell whether its parts are to be checked next."""
        backend = current().backend
        judging = self.judging and not any(tensor.is_meta for tensor in tensors)
        refusal = backend.check_devices(call) if judging else None
        refuse(refusal)
        self.needed |= refusal is not None or not judging
        if judging and backend.is_checked_by_parts(call) and _all_dense(tensors):
            return True
        for event in backend.waits(call):
            self.needed = True
            if isinstance(event, Copy) and event.non_blocking and event.read is not None:
                backend.copy_queued(event)
        return False

    def _target(
        self, tensors: list[torch.Tensor], tags: list[Placement | None], kwargs: dict[str, Any]
    ) -> Placement:
        device = kwargs.get("device")
        if device is not None:
            if not is_gpu(device):  # C++ copies a simulated tensor's options, which say `cpu`.
                return self.guess
            kwargs["device"] = torch.device("cpu")  # Only TorchScript gets here with a GPU.
            return Placement(current().checked(device.index), How.MADE, user_site())
        for tag in tags:
            if tag is not None and tag.index != HOST and not tag.guessed:
                return tag.derived
        guess = host = None
        for position, tag in enumerate(tags):
            if tag is None or tag.guessed:
                guess = guess or tag or self.guess
            elif tensors[position].dim() and (
                position == 0 or tensors[position].is_floating_point()
            ):
                host = host or tag  # not a scalar or an index, which may accompany a GPU tensor
        if guess is None and tags:
            return (host or tags[0] or self.guess).for_result()
        return host.as_guess() if host else guess or self.guess

    def _by_parts(self, call: Call) -> Any:
        key = getattr(C.DispatchKey, call.signature.composite)
        push_dispatch_mode(self)
        try:
            with keys_kept():
                if call.signature.implicit:
                    autocast.resume()
                return call.signature.operator._op_dk(key, *call.args, **call.kwargs)
        finally:
            pop_dispatch_mode()


# Set here, since torch wraps one found in the class body in a guard that imports `torch._dynamo`.
exactly.__torch_dispatch__ = exactly.dispatch  # type: ignore[method-assign,assignment]


def _finish(call: Call, result: Any, target: Placement, on_gpu: bool) -> Any:
    settle(result, target)
    if on_gpu and (watchers := current().watchers):
        watchers.operated(call, result)
    return result


def _is_tagged_memory(tensor: Any) -> bool:
    try:
        return tensor.untyped_storage()._placewise is not None
    except (AttributeError, RuntimeError):  # a wrapped number, or a layout with no storage
        return False


def _all_dense(tensors: list[torch.Tensor]) -> bool:
    return all(t.layout == torch.strided and not (t.is_nested or t.is_quantized) for t in tensors)


def running_mode() -> Any:
    """The dispatch mode, if it is the innermost of this thread."""
    if (depth := dispatch_depth()) and type(top := dispatch_mode_at(depth - 1)) is exactly:
        return top
    return None


class suspended:
    """Steps out of the dispatch mode, if it is on, for a call that is accounted for elsewhere."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = running_mode() and pop_dispatch_mode()

    def __exit__(self, *_: object) -> None:
        if self._outer:
            push_dispatch_mode(self._outer)


def clear_dispatch_stack() -> None:
    """Remove whatever an interrupt has left behind."""
    surroundings.guess = None
    while running_mode():
        pop_dispatch_mode()
