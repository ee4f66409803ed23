"""The foreach and fused operators that optimizers call."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import Probes
from ._operands import cpu, each, gpu, gpu1

_ADAMS = {"adam": torch._fused_adam_, "adamw": torch._fused_adamw_}
_SCALING = {"foreach_mul": torch._foreach_mul, "foreach_div": torch._foreach_div}


def _adam(
    grad: Tensor | None = None,
    step: Tensor | None = None,
    kernel: Callable[..., object] = torch._fused_adam_,
    **changes: Tensor,
) -> Tensor:
    parameter = gpu(2)
    grads, steps = [gpu(2) if grad is None else grad], [gpu() if step is None else step]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8, **changes}
    moments = [gpu(2)], [gpu(2)], ()
    kernel([parameter], grads, *moments, steps, amsgrad=False, maximize=False, **settings)
    return parameter


def _sgd(grad: Tensor) -> Tensor:
    parameter = gpu(2)
    torch._fused_sgd_(
        [parameter],
        [grad],
        [],
        weight_decay=0.0,
        momentum=0.0,
        lr=0.1,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=True,
    )
    return parameter


def _step_on_gpu(foreach: bool = False, fused: bool = False) -> object:
    parameter = gpu(2).requires_grad_()
    parameter.grad = gpu(2)
    optimizer = torch.optim.Adam([parameter], foreach=foreach, fused=fused)
    optimizer.step()
    return optimizer.state[parameter]["exp_avg"], optimizer.state[parameter]["step"]


PROBES: Probes = {
    "foreach_spans_devices": lambda: torch._foreach_add([gpu(2), cpu(2)], [gpu(2), cpu(2)]),
    "foreach_spans_gpus": lambda: torch._foreach_neg([gpu(2), gpu1(2)]),
    "foreach_mixed_pair": lambda: torch._foreach_add([gpu(2)], [cpu(2)]),
    "foreach_pair_with_cpu_scalar": lambda: torch._foreach_add([gpu(2)], [cpu()]),
    **each(_SCALING, "cpu_scalar", lambda op: op([gpu(2)], cpu())),
    "foreach_add_cpu_scalar": lambda: torch._foreach_add([gpu(2)], cpu(), alpha=1.0),
    "foreach_add_in_place_cpu_scalar": lambda: torch._foreach_add_([gpu(2)], cpu(), alpha=1.0),
    "foreach_cpu_scalars": lambda: torch._foreach_addcmul([gpu(2)], [gpu(2)], [gpu(2)], cpu(1)),
    "foreach_gpu_scalars": lambda: torch._foreach_addcmul([gpu(2)], [gpu(2)], [gpu(2)], gpu(1)),
    **each(_ADAMS, "fused", lambda kernel: _adam(kernel=kernel)),
    **each(_ADAMS, "fused_cpu_step", lambda kernel: _adam(step=cpu(), kernel=kernel)),
    "adam_fused_cpu_lr": lambda: _adam(lr=cpu()),
    "adam_fused_other_gpus_lr": lambda: _adam(lr=gpu1()),
    "adam_fused_cpu_grad_scale": lambda: _adam(lr=gpu(), grad_scale=cpu()),
    "adam_fused_cpu_found_inf": lambda: _adam(lr=gpu(), found_inf=cpu()),
    "adam_fused_gpu_lr_cpu_grad": lambda: _adam(grad=cpu(2), lr=gpu()),
    "sgd_fused": lambda: _sgd(gpu(2)),
    "sgd_fused_cpu_grad": lambda: _sgd(cpu(2)),
    "state_of_foreach_adam": lambda: _step_on_gpu(foreach=True),
    "state_of_fused_adam": lambda: _step_on_gpu(fused=True),
}
