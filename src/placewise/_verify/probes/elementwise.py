"""TensorIterator's rule, and the operators that take a 0-dim CPU tensor."""

import torch
from torch.nn import functional as F

from . import Probes
from ._operands import cpu, each, functions, gpu, gpu1

_TAKE_SCALARS = {
    **functions("add sub mul div pow fmod remainder eq ne lt le gt ge maximum minimum fmax fmin"),
    **functions("atan2 hypot copysign xlogy heaviside"),
    **functions("floor_divide logical_and logical_or logical_xor rsub"),
    **functions("xlog1py zeta hermite_polynomial_h hermite_polynomial_he", torch.special),
    **functions("laguerre_polynomial_l legendre_polynomial_p", torch.special),
    **functions(
        " ".join(f"{s}chebyshev_polynomial_{k}" for s in ("", "shifted_") for k in "tuvw"),
        torch.special,
    ),
}
_TAKE_INTEGER_SCALARS = {
    **functions("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    "lshift": lambda a, b: a << b,
    "rshift": lambda a, b: a >> b,
}
_REFUSE_SCALARS = {
    **functions("clamp clamp_min clamp_max logaddexp logaddexp2 igamma igammac nextafter"),
    **functions("polar complex normal"),
}

PROBES: Probes = {
    "same_device": lambda: gpu(2) + gpu(2),
    "second_gpu": lambda: gpu1(2) + gpu1(2),
    "python_number": lambda: 2 * gpu(2),
    "gpu_with_cpu": lambda: gpu(2) + cpu(2),
    "cpu_with_gpu": lambda: cpu(2) + gpu(2),
    "two_gpus": lambda: gpu1(2) + gpu(2),
    "one_element_is_no_scalar": lambda: gpu(2) / cpu(1),
    "cpu_scalar_with_gpu_scalar": lambda: cpu() + gpu(),
    "cpu_scalar_with_second_gpu": lambda: cpu() + gpu1(2),
    "gpu_scalar_with_cpu": lambda: gpu() + cpu(2),
    "gpu_scalar_with_second_gpu": lambda: gpu() + gpu1(2),
    "cpu_scalar_in_place_operand": lambda: gpu(2).add_(cpu()),
    "cpu_scalar_in_place_target": lambda: cpu().add_(gpu()),
    "cpu_scalar_as_out": lambda: torch.add(gpu(), gpu(), out=cpu()),
    "out_comes_first": lambda: torch.add(gpu(2), gpu(2), out=gpu1(2)),
    "two_cpu_scalars": lambda: torch.add(cpu(), cpu(), out=gpu()),
    **each(_TAKE_SCALARS, "scalar_left", lambda op: op(cpu(), gpu(2))),
    **each(_TAKE_SCALARS, "scalar_right", lambda op: op(gpu(2), cpu())),
    **each(_TAKE_INTEGER_SCALARS, "scalar_left", lambda op: op(cpu().long(), gpu(2).long())),
    **each(_TAKE_INTEGER_SCALARS, "scalar_right", lambda op: op(gpu(2).long(), cpu().long())),
    **each(_REFUSE_SCALARS, "scalar_right", lambda op: op(gpu(2), cpu())),
    **each(functions("gcd lcm"), "scalar_right", lambda op: op(gpu(2).long(), cpu().long())),
    "huber_loss_scalar": lambda: F.huber_loss(gpu(), cpu()),
    "softplus_backward_scalar": lambda: torch.ops.aten.softplus_backward(cpu(), gpu(), 1, 20),
    "lerp_scalar_weight": lambda: torch.lerp(gpu(2), gpu(2), cpu()),
    "lerp_scalar_start": lambda: torch.lerp(cpu(), gpu(2), gpu(2)),
    "lerp_scalar_end": lambda: torch.lerp(gpu(2), cpu(), gpu(2)),
    "lerp_number_scalar_end": lambda: torch.lerp(gpu(2), cpu(), 0.5),
    "mse_loss_scalar": lambda: F.mse_loss(gpu(), cpu()),
    "smooth_l1_loss_scalar": lambda: F.smooth_l1_loss(gpu(), cpu()),
    "addcmul_scalar_self": lambda: torch.addcmul(cpu(), gpu(2), gpu(2)),
    "addcmul_scalar_tensor1": lambda: torch.addcmul(gpu(2), cpu(), gpu(2)),
    "addcmul_scalar_tensor2": lambda: torch.addcmul(gpu(2), gpu(2), cpu()),
    "addcdiv_scalar": lambda: torch.addcdiv(gpu(2), gpu(2), cpu()),
    "binary_cross_entropy_scalar": lambda: F.binary_cross_entropy(gpu(), cpu()),
}
