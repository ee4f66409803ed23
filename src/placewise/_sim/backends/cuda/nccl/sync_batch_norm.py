"""The operators under `SyncBatchNorm`, which torch has for CUDA alone.

They follow ATen/native/cuda/Normalization.cuh: statistics are per channel, and in float32 for
inputs of half precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from placewise._sim.core.call import operands_of
from placewise._sim.core.placement import tensors_in
from placewise._sim.core.registry import Registry
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import unseen

_KERNELS = _kernel = Registry[Callable[..., Any]]()


def install(patches: TorchPatches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    for name in _KERNELS:
        library.impl(name, functools.partial(_on_gpu_only, name), "CPU")


def _on_gpu_only(name: str, *args: Any, **kwargs: Any) -> Any:
    with unseen():
        known = operands_of("", args)
        if len(known) == len(tensors_in(args)) and not any(operand.on_gpu for operand in known):
            raise NotImplementedError(
                f"Could not run 'aten::{name}' with arguments from the 'CPU' backend."
            )
        return _KERNELS[name](*args, **kwargs)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _spread(channels: Tensor, like: Tensor) -> Tensor:
    """Values per channel, shaped to broadcast over `like`."""
    return _wide(channels).reshape(-1, *[1] * (like.dim() - 2))


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return torch.where(variance + eps == 0, 0, (variance + eps).rsqrt())


@_kernel("batch_norm_stats")
def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, _inverse_deviation(variance, eps)


@_kernel("batch_norm_gather_stats_with_counts")
def _gather_stats(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row of `means` and `invstds` is one rank's."""
    means, counts = _wide(means), _wide(counts).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((_wide(invstds).pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.data.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + eps).rsqrt()


@_kernel("batch_norm_gather_stats")
def _gather_equal_stats(input: Tensor, means: Tensor, *rest: Any) -> Any:
    *others, count = rest
    return _gather_stats(input, means, *others, means.new_full((len(means),), count))


@_kernel("batch_norm_elemt", "batch_norm_elemt.out")
def _normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
    out: Tensor | None = None,
) -> Tensor:
    values = (input - _spread(mean, input)) * _spread(invstd, input)
    if weight is not None:
        values = values * _spread(weight, input)
    if bias is not None:
        values = values + _spread(bias, input)
    return (torch.empty_like(input) if out is None else out.resize_as_(input)).copy_(values)


@_kernel("batch_norm_backward_reduce")
def _backward_sums(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> tuple[Tensor, ...]:
    """All four results, wanted or not, since a Python kernel cannot return an undefined tensor."""
    sum_dy = _wide(grad_out).sum(_other_dims(input))
    sum_dy_xmu = (grad_out * (input - _spread(mean, input))).sum(_other_dims(input))
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


@_kernel("batch_norm_backward_elemt")
def _backward(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    slope = _spread(invstd.square() * sum_dy_xmu / total, input)
    values = grad_out - _spread(sum_dy / total, input) - (input - _spread(mean, input)) * slope
    scale = invstd if weight is None else invstd * weight
    return torch.empty_like(input).copy_(values * _spread(scale, input))
