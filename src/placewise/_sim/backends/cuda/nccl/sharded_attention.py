"""Attention on DTensors. DTensor knows how to shard CUDA's fused kernels, but not the CPU's."""

import sys
from typing import Any

import torch

from placewise._sim.core.call import by_name
from placewise._sim.core.machine import not_simulated
from placewise._sim.dispatch import mode_stack

_TENSORS = ("query", "key", "value", "attn_mask")


def attend(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """`None`, unless the inputs are DTensors on a GPU."""
    tensor = sys.modules.get("torch.distributed.tensor")
    given = by_name((*_TENSORS, "dropout_p", "is_causal"), args, kwargs)
    operands = {name: given[name] for name in _TENSORS if given.get(name) is not None}
    sharded = [isinstance(value, getattr(tensor, "DTensor", ())) for value in operands.values()]
    if len(sharded) < 3 or not all(sharded) or not operands["query"].is_cuda:
        return None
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
