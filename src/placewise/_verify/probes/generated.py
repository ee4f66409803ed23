"""The check that torchgen writes in front of most CUDA kernels."""

import torch
from torch.nn import functional as F

from . import Probes
from ._operands import cpu, gpu, gpu1

PROBES: Probes = {
    "mm": lambda: torch.mm(gpu(2, 2), gpu(2, 2)),
    "mm_on_second_gpu": lambda: torch.mm(gpu1(2, 2), gpu1(2, 2)),
    "mm_gpu_with_cpu": lambda: torch.mm(gpu(2, 2), cpu(2, 2)),
    "mm_cpu_with_gpu": lambda: torch.mm(cpu(2, 2), gpu(2, 2)),
    "mm_two_gpus": lambda: torch.mm(gpu(2, 2), gpu1(2, 2)),
    "mm_out_comes_first": lambda: torch.mm(gpu(2, 2), gpu(2, 2), out=cpu(2, 2)),
    "mm_devices_before_shapes": lambda: torch.mm(gpu(2, 3), cpu(2, 3)),
    "mm_devices_before_dtypes": lambda: torch.mm(gpu(2, 2), cpu(2, 2).double()),
    "mm_empty": lambda: torch.mm(gpu(2, 0), cpu(0, 2)),
    "bmm": lambda: torch.bmm(gpu(1, 2, 2), cpu(1, 2, 2)),
    "addmm_first_that_differs": lambda: torch.addmm(gpu(2), cpu(2, 2), cpu(2, 2)),
    "addmm_scalar": lambda: torch.addmm(cpu(), gpu(2, 2), gpu(2, 2)),
    "matmul_names_mm": lambda: gpu(2, 2) @ cpu(2, 2),
    "linear_names_addmm": lambda: F.linear(cpu(2, 2), gpu(2, 2), gpu(2)),
    "polar_out": lambda: torch.polar(gpu(2), gpu(2), out=cpu(2, dtype=torch.complex64)),
    "none_is_skipped": lambda: torch.clamp(gpu(2), None, gpu(2)),
    "cat": lambda: torch.cat([gpu(2), gpu(2)]),
    "cat_with_cpu": lambda: torch.cat([gpu(2), cpu(2)]),
    "cat_with_empty_cpu": lambda: torch.cat([cpu(0), gpu(2)]),
    "stack_with_cpu": lambda: torch.stack([gpu(), cpu()]),
    "equal": lambda: torch.equal(gpu(2), gpu(2)),
    "equal_with_cpu_scalar": lambda: torch.equal(gpu(), cpu()),
    "searchsorted": lambda: torch.searchsorted(gpu(2), gpu(2), sorter=gpu(2).long()),
    "searchsorted_cpu_boundaries": lambda: torch.searchsorted(cpu(2), gpu(2)),
    "searchsorted_cpu_sorter": lambda: torch.searchsorted(gpu(2), gpu(2), sorter=cpu(2).long()),
    "bucketize_cpu_boundaries": lambda: torch.bucketize(gpu(2), cpu(2)),
    "sum_out_on_gpu": lambda: torch.sum(gpu(2, 2), 0, out=gpu(2)),
    "sum_out_on_cpu": lambda: torch.sum(gpu(2, 2), 0, out=cpu(2)),
    "sparse_mm_with_cpu": lambda: torch.mm(gpu(2, 2).to_sparse(), cpu(2, 2)),
}
