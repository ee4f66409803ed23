"""Attention on DTensors. DTensor knows how to shard CUDA's fused kernels, but not the CPU's."""

import sys
from typing import Any

import torch

from placewise._sim.core.machine import not_simulated
from placewise._sim.dispatch import mode_stack
from placewise._sim.dispatch.plans import handler_for, handles

_NAME = "scaled_dot_product_attention"
_TENSORS = ("query", "key", "value", "attn_mask")
_on_plain_tensors = handler_for(_NAME)  # `runtime.attention`, which is imported by now


@handles(_NAME)
def _attend(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = sys.modules.get("torch.distributed.tensor")
    given = {**dict(zip((*_TENSORS, "dropout_p", "is_causal"), args, strict=False)), **kwargs}
    operands = {name: given[name] for name in _TENSORS if given.get(name) is not None}
    sharded = [isinstance(value, getattr(tensor, "DTensor", ())) for value in operands.values()]
    if len(sharded) < 3 or not all(sharded) or not operands["query"].is_cuda:
        return _on_plain_tensors(func, args, kwargs)
    with mode_stack.seen():
        return _by_shards(func, operands, given)


def _by_shards(func: Any, operands: dict[str, Any], given: dict[str, Any]) -> torch.Tensor:
    """Batches and heads are independent, so they stay sharded. Any other dimension is gathered."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    if flash in DTensor._op_dispatcher._custom_op_handlers:
        raise not_simulated("context parallelism", "It is built on CUDA's attention kernels.")

    query = operands["query"]
    kept: list[Any] = [
        p if p.is_shard() and p.dim < query.dim() - 2 else Replicate() for p in query.placements
    ]

    def local(operand: Any) -> Any:
        """An operand that is broadcast along a sharded dimension is needed whole."""
        operand = operand.view(*[1] * (query.dim() - operand.dim()), *operand.shape)
        whole = [p.is_shard() and operand.size(p.dim) == 1 < query.size(p.dim) for p in kept]
        values = [Replicate() if needed else p for p, needed in zip(kept, whole, strict=True)]
        gradients = [Partial() if needed else p for p, needed in zip(kept, whole, strict=True)]
        return operand.redistribute(placements=values).to_local(grad_placements=gradients)

    output = func(**{**given, **{name: local(operand) for name, operand in operands.items()}})
    like = torch.empty(*query.shape[:-1], output.size(-1), device="meta")
    return DTensor.from_local(
        output.contiguous(), query.device_mesh, kept, shape=like.shape, stride=like.stride()
    )
