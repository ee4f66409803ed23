"""CUDA's autocast policies, and the gradient scaler."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import Inapplicable, Probes
from ._operands import cpu, each, functions, gpu

_LOWER = {
    "mm": lambda x: torch.mm(x, x),
    "matmul": lambda x: x @ x,
    "linear": lambda x: F.linear(x, x, x[0]),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "conv2d": lambda x: F.conv2d(x[None, None], x[None, None]),
    "prelu": lambda x: F.prelu(x, x[0]),
    "gru_cell": lambda x: torch.nn.GRUCell(2, 2).cuda()(x),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
}
_FLOAT32 = {
    **functions("exp log rsqrt reciprocal sum prod norm"),
    "pow": lambda x: x**2,
    "softplus": F.softplus,
    "layer_norm": lambda x: F.layer_norm(x, [2]),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "cross_entropy": lambda x: F.cross_entropy(x, gpu(2).long()),
    "logits_loss": lambda x: F.binary_cross_entropy_with_logits(x, x),
    "upsample": lambda x: F.interpolate(x[None], 4),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "vector_norm": torch.linalg.vector_norm,
}
_WIDEST = {**functions("dot atan2"), "addcmul": lambda a, b: torch.addcmul(a, a, b)}


def _under(
    call: Callable[[], object], device: str = "cuda", dtype: torch.dtype | None = None
) -> object:
    with torch.autocast(device, dtype=dtype):
        return call()


def _bfloat16_product() -> object:
    if torch.cuda.get_device_capability() < (8, 0):
        raise Inapplicable("needs native bfloat16")
    return _under(lambda: gpu(2, 2) @ gpu(2, 2), dtype=torch.bfloat16)


def _switched_off_inside() -> Tensor:
    with torch.autocast("cuda"), torch.autocast("cuda", enabled=False):
        return gpu(2, 2) @ gpu(2, 2)


def _weight_grad() -> Tensor | None:
    weight = gpu(2, 2).requires_grad_()
    with torch.autocast("cuda"):
        loss = (weight @ gpu(2, 2)).sum()
    loss.backward()
    return weight.grad


def _scaled_step(factor: float, dtype: torch.dtype = torch.float32) -> object:
    weight = gpu(dtype=dtype).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    scaler.scale(weight * factor).backward()
    scaler.step(optimizer)
    scaler.update()
    return weight.item(), scaler.get_scale()


PROBES: Probes = {
    **each(_LOWER, "lowered", lambda op: _under(lambda: op(gpu(2, 2)))),
    **each(_FLOAT32, "raised", lambda op: _under(lambda: op(gpu(2, 2).half()))),
    **each(_WIDEST, "mixed", lambda op: _under(lambda: op(gpu(2).half(), gpu(2)))),
    **each(_WIDEST, "all_half", lambda op: _under(lambda: op(gpu(2).half(), gpu(2).half()))),
    "given_dtype_wins": lambda: _under(lambda: gpu(2).sum(dtype=torch.float16)),
    "no_policy": lambda: _under(lambda: (gpu(2).relu(), gpu(2).half().relu())),
    "float64_untouched": lambda: _under(lambda: gpu(2, 2).double() @ gpu(2, 2).double()),
    "cpu_untouched": lambda: _under(lambda: cpu(2, 2) @ cpu(2, 2)),
    "cpu_autocast": lambda: _under(lambda: (cpu(2, 2) @ cpu(2, 2), gpu(2, 2) @ gpu(2, 2)), "cpu"),
    "bfloat16": _bfloat16_product,
    "switched_off_inside": _switched_off_inside,
    "weight_grad": _weight_grad,
    "banned": lambda: _under(lambda: F.binary_cross_entropy(gpu(2), gpu(2))),
    "scaler_enabled": lambda: torch.amp.GradScaler("cuda").is_enabled(),
    "scaler_steps": lambda: _scaled_step(1.0),
    "scaler_skips_overflow": lambda: _scaled_step(float("inf")),
    "scaler_half_gradients": lambda: _scaled_step(1.0, torch.float16),
}
