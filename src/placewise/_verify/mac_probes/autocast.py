"""Autocast's policies on MPS."""

from collections.abc import Callable

import torch
from torch.nn import functional as F

from placewise._verify.probes import Probes
from placewise._verify.probes._operands import cpu, each, gpu

_CALLS: dict[str, Callable[[], object]] = {
    "mm": lambda: gpu(2, 2) @ gpu(2, 2),
    "mm_on_cpu": lambda: cpu(2, 2) @ cpu(2, 2),
    "linear": lambda: F.linear(gpu(2, 2), gpu(2, 2)),
    "conv2d": lambda: F.conv2d(gpu(1, 1, 2, 2), gpu(1, 1, 1, 1)),
    "attention": lambda: F.scaled_dot_product_attention(gpu(2, 8), gpu(2, 8), gpu(2, 8)),
    "relu": lambda: gpu(2).half().relu(),
    "sum": lambda: gpu(2).half().sum(),
    "softmax": lambda: gpu(2).half().softmax(0),
    "layer_norm": lambda: F.layer_norm(gpu(2).half(), [2]),
    "batch_norm": lambda: F.batch_norm(gpu(2, 2).half(), None, None, training=True),
    "dot": lambda: gpu(2).half().dot(gpu(2)),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(gpu(2), gpu(2)),
}

PROBES: Probes = {
    **each(_CALLS, "in_float16", lambda call: torch.autocast("mps")(call)()),
    "mm_in_bfloat16": lambda: torch.autocast("mps", torch.bfloat16)(_CALLS["mm"])(),
    "mm_under_cuda": lambda: torch.autocast("cuda")(_CALLS["mm"])(),
}
