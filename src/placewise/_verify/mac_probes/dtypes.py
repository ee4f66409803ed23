"""The ways to float64, and the other dtypes that MPS lacks or the CPU does."""

import torch
from torch.nn import functional as F

from placewise._verify.probes import Probes
from placewise._verify.probes._operands import cpu, gpu

PROBES: Probes = {
    "float64_made": lambda: gpu(2, dtype=torch.float64),
    "float64_from_data": lambda: torch.tensor([1], dtype=torch.float64, device="mps"),
    "float64_moved": lambda: cpu(2).double().to("mps"),
    "float64_cast": lambda: gpu(2).double(),
    "float64_sum": lambda: gpu(2).sum(dtype=torch.float64),
    "float64_by_promotion": lambda: torch.mul(gpu(2).long(), cpu().double()),
    "float64_power": lambda: gpu(2).float_power(2),
    "float64_cast_on_the_way_there": lambda: cpu(2).double().to("mps", torch.float32),
    "float64_cast_on_the_way_back": lambda: gpu(2).to("cpu", torch.float64),
    "float64_copied_from": lambda: gpu(2).copy_(cpu(2).double()),
    "float64_scalar": lambda: gpu(2) * cpu().double(),
    "complex128_made": lambda: gpu(2, dtype=torch.complex128),
    "complex64_made": lambda: gpu(2, dtype=torch.complex64),
    "float8_moved": lambda: cpu(2).to(torch.float8_e4m3fn).to("mps"),
    "float8_cast": lambda: gpu(2).to(torch.float8_e4m3fn),
    "integer_product": lambda: gpu(2, 2).long() @ gpu(2, 2).long(),
    "integer_convolution": lambda: F.conv1d(gpu(1, 1, 2).long(), gpu(1, 1, 1).long()),
    "integer_linear": lambda: F.linear(gpu(2).long(), gpu(2, 2).long()),
    "integer_weights_of_bincount": lambda: gpu(2).long().bincount(gpu(2).long()),
    "complex_inverse": lambda: torch.linalg.inv(gpu(1, 1, dtype=torch.complex64)),
    "half_cdist": lambda: torch.cdist(gpu(2, 2).half(), gpu(2, 2).half(), p=1),
    "half_avg_pool3d": lambda: F.avg_pool3d(gpu(1, 2, 2, 2).half(), 2),
}
