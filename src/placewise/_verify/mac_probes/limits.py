"""Sizes and options that MPS's own kernels refuse."""

import torch
from torch.nn import functional as F

from placewise._verify.probes import Probes
from placewise._verify.probes._operands import gpu


def _attention_with_dropout(*, trained: bool) -> torch.Tensor:
    x = gpu(1, 1, 2, 8).requires_grad_(trained)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def _half_volume() -> torch.Tensor:
    return gpu(1, 1, 1, 1, 1, dtype=torch.float16)


def _sample(mode: str, padding: str) -> torch.Tensor:
    return F.grid_sample(gpu(1, 1, 2, 2), gpu(1, 1, 1, 2), mode, padding)


PROBES: Probes = {
    "16_dimensions": lambda: gpu(*[1] * 16),
    "17_dimensions": lambda: gpu(*[1] * 17),
    "17_dimensions_in_a_view": lambda: gpu(1).view([1] * 17),
    "17_dimensions_copied": lambda: gpu(4).view(2, 2, *[1] * 15).transpose(0, 1).reshape(-1),
    "buffer_too_large": lambda: torch.empty(1 << 50, device="mps"),
    "many_channels": lambda: F.conv1d(gpu(1, 1, 1), gpu(65537, 1, 1)),
    "pool_even": lambda: F.adaptive_avg_pool2d(gpu(1, 6, 6), 2),
    "pool_uneven": lambda: F.adaptive_avg_pool2d(gpu(1, 5, 5), 2),
    "pool_uneven_upward": lambda: F.adaptive_avg_pool2d(gpu(1, 2, 2), 5),
    "pool_crossed": lambda: F.adaptive_avg_pool2d(gpu(1, 4, 2), (2, 4)),
    "max_pool_uneven": lambda: F.adaptive_max_pool2d(gpu(1, 5, 5), 2),
    "grid_sample_border": lambda: _sample("bilinear", "border"),
    "grid_sample_bicubic": lambda: _sample("bicubic", "zeros"),
    "half_conv_transpose3d": lambda: F.conv_transpose3d(_half_volume(), _half_volume()),
    "attention_dropout_frozen": lambda: _attention_with_dropout(trained=False),
    "attention_dropout_trained": lambda: _attention_with_dropout(trained=True),
}
