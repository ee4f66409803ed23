"""The tensors that a graph holds for backward, which must still be where its gradients are.

C++ sees no device in a built-in formula. Such a tensor can change its device in only two ways, and
these are followed instead: a saved-tensor hook unpacks it elsewhere, or its `.data` is replaced, as
by `Module.to`. A backward that follows neither pays nothing.
"""

import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from placewise._sim.core.call import Operand, Refusal, operand_of
from placewise._sim.core.frame_tricks import running_target
from placewise._sim.core.frames import is_ours
from placewise._sim.core.machine import Machine, current
from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    Placement,
    guessing,
    placement_of,
    settle,
    surroundings,
    tensors_in,
)
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches, wrapping
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import mode_stack

_TAKE_CPU_INDICES = ("IndexBackward0", "IndexPutBackward0", "IndexPutImplBackward0")
# On OpInfo's samples, these hand some of the floats that they save to no operator.
_MAY_NOT_READ = frozenset(
    """
    ComplexBackward0 CummaxBackward0 CumminBackward0 DivBackward2 FftR2CBackward0 GatherBackward0
    IndexAddBackward0 IndexCopyBackward0 IndexReduceBackward0 PutBackward0 ScatterReduceBackward0
    SgnBackward0 LinalgDetBackward0 LinalgSlogdetBackward0 LinalgSolveExBackward0
    LinalgLstsqBackward0
    """.split()
)
_LEFT_ON = "placewise.left_on"  # In an accumulator's notes, the placement that its leaf has left.
_UNPACK = "Have the pack hook keep tensor.device, and the unpack hook move the tensor back there"
_MOVE_LATER = "It has been moved since. Move it, or its module, only after backward"

handles = Handlers()


def accumulator_of(leaf: torch.Tensor) -> Any:
    """A graph or DDP keeps it alive, with its notes and hooks."""
    with unseen(), torch.inference_mode(False):
        return get_gradient_edge(leaf).node


def arrival_at(accumulator: Any) -> Placement:
    """Its gradients come to where its leaf was in forward."""
    return accumulator.metadata.get(_LEFT_ON) or placement_of(accumulator.variable)


def nodes_below(roots: Iterable[Any]) -> set[Any]:
    """These nodes of a graph, and all to which their gradients flow."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (edge for edge, _ in node.next_functions)
    return found


def refuse_mixed(first: Placement, operand: Operand, fix: str) -> None:
    message = (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first.device} and {operand.device}!"
    )
    refuse(Refusal(message, [operand], fix=fix))


def _check_saved(node: Any, tensor: Any, saved: Placement, advice: str) -> None:
    """A built-in formula uses it with gradients that are where it was saved. Scalars may differ."""
    given = operand_of("saved", tensor) if type(tensor) in PLAIN_TYPES else None
    if given is None or given.index == saved.index:
        return
    on_cpu, is_float = HOST in (given.index, saved.index), tensor.is_floating_point()
    if (on_cpu and not tensor.dim()) or (is_float and node.name() in _MAY_NOT_READ):
        return
    if is_float or not on_cpu or node.name() not in _TAKE_CPU_INDICES:
        refuse_mixed(saved, given, f"{node.name()} saved this tensor on {saved.device}. {advice}")


# Saved-tensor hooks.


class _Packed(NamedTuple):
    """What a pack hook made of a GPU tensor, and where that tensor was."""

    value: Any
    placement: Placement


def _with_hooks(original: Any, *args: Any) -> None:
    *owner, pack, unpack = args
    packer, seen_unpack = wrapping(pack, _pack), wrapping(unpack, _unpack)
    if isinstance(pack, FunctionType):  # Checkpointing knows its own hooks by their attributes.
        packer.__dict__ = pack.__dict__

    @functools.wraps(unpack, updated=())
    def unpacker(packed: Any) -> Any:
        if not isinstance(packed, _Packed):
            return seen_unpack(packed)
        tensor, caller = seen_unpack(packed.value), sys._getframe(1).f_code
        # The caller is the engine's stand-in, or else Python code that may move it itself.
        if caller.co_name == "_run_backward" and is_ours(caller.co_filename):
            with unseen():
                if node := C._current_autograd_node():
                    _check_saved(node, tensor, packed.placement, _UNPACK)
        return tensor

    original(*owner, packer, unpacker)


def _pack(hook: Any, tensor: torch.Tensor) -> Any:
    """C++ calls this in mid-call, with the mode popped and the call's results not yet tagged."""
    with guessing(running_target() or surroundings.guess), mode_stack.seen():
        with unseen():
            placement = placement_of(tensor)
            # The integers that C++ makes for itself may be on the CPU with a GPU too.
            is_sure = not placement.guessed or tensor.is_floating_point()
        packed = hook(tensor)
    return _Packed(packed, placement) if is_sure and placement.index != HOST else packed


def _unpack(hook: Any, packed: Any) -> Any:
    with mode_stack.seen():
        return hook(packed)


# `tensor.data = ...` across devices.


class _Move(NamedTuple):
    """The nodes that saw a tensor where it was. Each thread numbers its nodes by itself."""

    thread: int
    nodes: range
    placement: Placement


class _Moves(dict[int, _Move]):
    """A part of the machine: the last move of each tensor that C++ held, by its address."""

    def __init__(self, machine: Machine) -> None:
        self.pending = False  # The next backward may meet a moved tensor.

    def note(self, tensor: torch.Tensor, placement: Placement) -> None:
        last = self.pop(tensor._cdata, None)
        if C.TensorBase._use_count(tensor) > 1:
            thread, now = threading.get_ident(), C._autograd._get_sequence_nr()
            since = 0 if last is None else last.nodes.stop if last.thread == thread else now
            self[tensor._cdata] = _Move(thread, range(since, now), placement)
            self.pending = True

    def seen_by(self, node: Any, tensor: torch.Tensor) -> Placement | None:
        """Where a tensor was when the node was made, if it is known to have been moved since."""
        if (move := self.get(tensor._cdata)) is None:
            return None
        for edge, _ in node.next_functions:
            if getattr(edge, "variable", None) is tensor:
                return edge.metadata.get(_LEFT_ON)  # type: ignore[no-any-return]
        is_older = move.thread == threading.get_ident() and node._sequence_nr() in move.nodes
        return move.placement if is_older else None


@handles("data.__set__")
def _set_data(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensor, data = args
    if isinstance(data, torch.Tensor) and placement_of(tensor).index != placement_of(data).index:
        placement, moves = placement_of(tensor), current().part(_Moves)
        if not (placement.guessed or placement_of(data).guessed):
            moves.note(tensor, placement)
        if tensor.is_leaf and tensor.grad is not None:
            settle(tensor.grad, placement.for_result())  # It stays behind.
            moves.pending = True
        if tensor.requires_grad and _can_be_emptied(tensor, data):
            if tensor.is_leaf and tensor._cdata in moves and not tensor.is_inference():
                accumulator_of(tensor).metadata[_LEFT_ON] = placement
            # A change of device resets the gradient accumulator, and with it DDP's hooks
            # (`set_data` in torch/csrc/autograd/variable.cpp). So does one of dtype.
            other = torch.float32 if tensor.dtype == torch.float64 else torch.float64
            func(tensor, torch.empty(0, dtype=other))
    func(tensor, data)


def _can_be_emptied(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether both can be exchanged with an empty CPU tensor, so that neither step can fail."""
    empty, compatible = torch.empty(0), torch._has_compatible_shallow_copy_type
    return (data.is_floating_point() or data.is_complex()) and all(
        it.layout == torch.strided and compatible(it, empty) for it in (tensor, data)
    )


@contextmanager
def after_moves(roots: Iterable[Any], deliver: Any) -> Iterator[None]:
    """Check each node of this backward as it starts. By then a hook may have moved a tensor back.

    `deliver` gives a gradient from C++ a placement.
    """
    moves = current().part(_Moves)

    def check(gradients: tuple[Any, ...]) -> Any:
        node = C._current_autograd_node()
        with unseen():
            if hasattr(node, "variable"):
                return (deliver(gradients[0], _check_accumulator(node, gradients[0])),)
            for tensor in _saved_in(node):
                if saved := moves.seen_by(node, tensor):
                    _check_saved(node, tensor, saved, _MOVE_LATER)
        return None

    with ExitStack() as hooks:
        if moves.pending:
            moves.pending = False
            with unseen():
                tops = [it.grad_fn if torch.is_tensor(it) else it.node for it in roots]
            for node in nodes_below(tops):
                if not isinstance(node, BackwardCFunction):  # Its Python is seen.
                    hooks.enter_context(node.register_prehook(check))
        yield


def _saved_in(node: Any) -> Iterator[torch.Tensor]:
    for name in filter(lambda name: name.startswith("_raw_saved_"), dir(node)):
        held = getattr(node, name)
        for saved in held if isinstance(held, tuple) else [held]:
            if saved.unpack_hook is None:
                yield from tensors_in([saved.data])


def _check_accumulator(node: Any, gradient: Any) -> Placement | None:
    """It adds a gradient to `.grad`, or makes it `.grad`. Gives its placement, for a moved leaf."""
    leaf, is_moved = node.variable, _LEFT_ON in node.metadata
    if type(gradient) not in PLAIN_TYPES or type(leaf) not in PLAIN_TYPES:
        return None
    arrival, held = arrival_at(node), operand_of("grad", leaf.grad)
    if held and held.index != arrival.index and (leaf.dim() or arrival.index != HOST):
        moved = f"the leaf of this .grad was on {arrival.device} in forward. {_MOVE_LATER}"
        left = "move .grad along with .data, as Module.to() does, or set it to None"
        refuse_mixed(arrival, held, moved if is_moved else left)
    return arrival if is_moved and leaf.dim() else None


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    patches.wrap(C._autograd, "_push_saved_tensors_default_hooks", _with_hooks)
    patches.wrap(C._autograd.SavedTensor, "register_hooks", _with_hooks)
