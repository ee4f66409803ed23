"""Functions whose C++ body takes another way for a CPU tensor than it would for a CUDA one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.analysis.memory import SCORES, Footprint
from placewise._sim.analysis.transfers import Traffic
from placewise._sim.core.machine import current
from placewise._sim.core.placement import HOST, PLAIN_TYPES, home_of, placement_of
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.dispatch.calls import run

from . import attention
from .nccl import sharded_attention
from .rules.attention import Attention

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


@handles("one_hot")
def _one_hot(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Onehot.cpp checks the classes on the CPU, and leaves that to CUDA's kernel."""
    classes = args[1] if args[1:] else kwargs.get("num_classes", -1)
    if not current().watchers or not isinstance(classes, int) or classes == -1:
        return run(func, args, kwargs)
    with current().part(Traffic).muted():
        return run(func, args, kwargs)


@handles("dropout")
def _dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Dropout.cpp."""
    if current().options.record and args and _is_dense_on_gpu(args[0]):
        return _drop_out(current().part(Footprint), lambda: run(func, args, kwargs))
    return run(func, args, kwargs)


@handles("scaled_dot_product_attention")
def _attention(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (sharded := sharded_attention.attend(func, args, kwargs)) is not None:
        return sharded
    call = attention.described(args, kwargs) if current().options.record else None
    attend = functools.partial(attention.attend, func, args, kwargs)
    if call and all(map(_is_dense_on_gpu, call.inputs)) and attention.fused_backend(call):
        return _as_fused(current().part(Footprint), call, attend)
    return attend()


def _is_dense_on_gpu(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_dense and not tensor.is_nested and placement_of(tensor).index != HOST


def _drop_out(footprint: Footprint, run: Callable[[], Any]) -> Any:
    try:
        footprint.thread.dropping = True
        return run()
    finally:
        footprint.thread.dropping, footprint.thread.weight = False, None


def _as_fused(footprint: Footprint, call: Attention, run: Callable[[], Any]) -> Any:
    """Charge as for a fused kernel, which saves its inputs, its output and a float a row.

    The CPU may build the whole matrix of scores. What it saves takes no memory here, and only
    tells for how long the fused kernel's tensors would be kept.
    """
    footprint.calling("", list(call.inputs))
    first_node = torch.autograd._get_sequence_nr()
    hidden: list[weakref.ref[Any]] = []
    try:
        footprint.thread.hidden = hidden
        result = run()
    finally:
        footprint.thread.hidden = None
    output = home_of(result)
    footprint.ledger.reweigh(output, result.nbytes)
    if saved := [it for ref in hidden if (it := ref()) is not None and it is not output]:
        given = [t for t in (*call.inputs, call.attn_mask) if t is not None]
        converted = sum(t.numel() for t in given if t.dtype != call.dtype) * call.dtype.itemsize
        rows = call.query.shape[:-1].numel() * torch.float32.itemsize
        anchor = max(saved, key=lambda storage: storage.nbytes())
        footprint.ledger.reweigh(anchor, converted + rows)
        kept = [home_of(tensor) for tensor in given if tensor.dtype == call.dtype]
        footprint.ledger.prolong([*kept, output], anchor)
    scores = call.query.shape[-2], call.key.shape[-2]
    if not set(scores) & set(call.head_sizes):  # Or gradients would be taken for scores.
        _mark(footprint, result.grad_fn, first_node, scores)
    return result


def _mark(footprint: Footprint, last: Any, first_node: int, scores: tuple[int, int]) -> None:
    """Let backward know the nodes of this call, and the shape of what it is not to count."""
    pending = [last]
    while pending:
        node = pending.pop()
        is_ours = node and node._sequence_nr() >= first_node and not hasattr(node, "variable")
        if is_ours and SCORES not in node.metadata:
            node.metadata[SCORES] = scores
            footprint.has_fused = True
            pending += (earlier for earlier, _ in node.next_functions)
