"""Copying, indexing and filling."""

import torch
from torch import Tensor

from . import Probes
from ._operands import cpu, each, gpu, gpu1


def _assign(target: Tensor, index: Tensor | slice | list[int] | int, value: Tensor | int) -> Tensor:
    target[index] = value
    return target


def _index_put_deterministically() -> Tensor:
    torch.use_deterministic_algorithms(True)
    return _assign(gpu(2), gpu(2).long(), cpu(2))


# Each takes the index or the mask, whose two elements are 1.
_SAME_DEVICE_INDEX = {
    "index_select": lambda i: gpu(2).index_select(0, i),
    "gather": lambda i: gpu(2).gather(0, i),
    "scatter": lambda i: gpu(2).scatter(0, i, gpu(2)),
    "scatter_add": lambda i: gpu(2).scatter_add(0, i, gpu(2)),
    "scatter_reduce": lambda i: gpu(2).scatter_reduce(0, i, gpu(2), "sum"),
    "index_add": lambda i: gpu(2).index_add(0, i, gpu(2)),
    "index_copy": lambda i: gpu(2).index_copy(0, i, gpu(2)),
    "index_reduce": lambda i: gpu(2).index_reduce(0, i, gpu(2), "prod"),
    "take": lambda i: gpu(2).take(i),
    "put": lambda i: gpu(2).put_(i, gpu(2)),
    "masked_select": lambda i: gpu(2).masked_select(i.bool()),
    "masked_scatter": lambda i: gpu(2).masked_scatter_(i.bool(), gpu(2)),
    "take_along_dim": lambda i: gpu(2).take_along_dim(i, 0),
    "masked_fill": lambda i: gpu(2).masked_fill(i.bool(), 0),
    "index_fill": lambda i: gpu(2).index_fill_(0, i, 0),
    "repeat_interleave": lambda i: gpu(2).repeat_interleave(i),
}

PROBES: Probes = {
    "copy_to_gpu": lambda: gpu(2).copy_(cpu(2)),
    "copy_to_cpu": lambda: cpu(2).copy_(gpu(2)),
    "copy_between_gpus": lambda: gpu1(2).copy_(gpu(2)),
    "read_with_gpu_index": lambda: gpu(2)[gpu(2).long()],
    "read_with_cpu_index": lambda: gpu(2)[cpu(2).long()],
    "read_with_cpu_mask": lambda: gpu(2)[cpu(2).bool()],
    "read_with_list": lambda: gpu(2)[[0, 1]],
    "read_cpu_with_gpu_index": lambda: cpu(2)[gpu(2).long()],
    "read_with_other_gpus_index": lambda: gpu(2)[gpu1(2).long()],
    "write_with_cpu_index": lambda: _assign(gpu(2), cpu(2).long(), gpu(2)),
    "write_cpu_with_gpu_index": lambda: _assign(cpu(2), gpu(2).long(), cpu(2)),
    "write_cpu_values": lambda: _assign(gpu(2), gpu(2).long(), cpu(2)),
    "write_cpu_scalar": lambda: _assign(gpu(2), gpu(2).long(), cpu()),
    "write_gpu_scalar_to_cpu": lambda: _assign(cpu(2), cpu(2).long(), gpu()),
    "write_one_cpu_element_by_mask": lambda: gpu(2).index_put_((gpu(2).bool(),), cpu(1)),
    "write_one_cpu_element_by_index": lambda: gpu(2).index_put_((gpu(2).long(),), cpu(1)),
    "accumulate_cpu_values": lambda: gpu(2).index_put_((gpu(2).long(),), cpu(2), True),
    "write_cpu_values_deterministically": _index_put_deterministically,
    "write_cpu_to_slice": lambda: _assign(gpu(2), slice(None), cpu(2)),
    "write_gpu_to_cpu_slice": lambda: _assign(cpu(2), slice(None), gpu(2)),
    "write_cpu_scalar_to_element": lambda: _assign(gpu(2), 0, cpu()),
    "write_number_by_list": lambda: _assign(gpu(2), [0, 1], 3),
    **each(_SAME_DEVICE_INDEX, "gpu_index", lambda op: op(gpu(2).long())),
    **each(_SAME_DEVICE_INDEX, "cpu_index", lambda op: op(cpu(2).long())),
    "index_select_cpu_scalar_index": lambda: gpu(2).index_select(0, cpu().long()),
    "repeat_interleave_cpu_scalar": lambda: gpu(2).repeat_interleave(cpu().long()),
    "masked_fill_cpu_scalar_mask": lambda: gpu(2).masked_fill_(cpu().bool(), 0),
    "masked_fill_cpu_value": lambda: gpu(2).masked_fill_(gpu(2).bool(), cpu()),
    "masked_fill_other_gpus_value": lambda: gpu(2).masked_fill_(gpu(2).bool(), gpu1()),
    "masked_fill_cpu_with_gpu_value": lambda: cpu(2).masked_fill_(cpu(2).bool(), gpu()),
    "fill_with_cpu_scalar": lambda: gpu(2).fill_(cpu()),
    "fill_cpu_with_gpu_scalar": lambda: cpu(2).fill_(gpu()),
    "index_fill_cpu_value": lambda: gpu(2).index_fill_(0, gpu(2).long(), cpu()),
    "bernoulli_cpu_probabilities": lambda: gpu(2).bernoulli_(cpu(2)),
    "where_cpu_scalars": lambda: torch.where(gpu(2).bool(), cpu(), cpu()),
    "where_cpu_scalar_condition": lambda: torch.where(cpu().bool(), cpu(), gpu(2)),
    "where_other_gpus_scalar": lambda: torch.where(gpu(2).bool(), gpu1(), gpu(2)),
    "where_cpu_condition": lambda: torch.where(cpu(2).bool(), gpu(2), gpu(2)),
    "tensor_split_cpu_points": lambda: gpu(2).tensor_split(cpu(1).long()),
    "tensor_split_gpu_points": lambda: gpu(2).tensor_split(gpu(1).long()),
}
