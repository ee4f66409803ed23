"""Where gradients land, and where they may not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import Probes
from ._operands import cpu, gpu, gpu1


def _assign_grad(tensor: Tensor, grad: Tensor) -> Tensor:
    tensor.grad = grad
    return tensor.grad


def _grad(leaf: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor | None:
    forward(leaf.requires_grad_()).sum().backward()
    return leaf.grad


class _GradientOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.cpu()


def _recurrent_grad(training: bool) -> Tensor | None:
    layer = nn.LSTM(2, 2).cuda().train(training)
    return _grad(gpu(3, 1, 2), lambda inputs: layer(inputs)[0])


def _deterministic_grad(forward: Callable[[Tensor], Tensor]) -> Tensor | None:
    torch.use_deterministic_algorithms(True)
    return _grad(gpu(1, 1, 4, 4), forward)


PROBES: Probes = {
    "grad_on_gpu": lambda: _grad(gpu(2), torch.sin),
    "grad_through_move": lambda: _grad(cpu(2), Tensor.cuda),
    "grad_through_move_back": lambda: _grad(gpu(2), Tensor.cpu),
    "grad_of_cpu_scalar": lambda: _grad(cpu(), lambda scalar: scalar * gpu(2)),
    "assign_grad": lambda: _assign_grad(gpu(2), gpu(2)),
    "assign_cpu_grad": lambda: _assign_grad(gpu(2), cpu(2)),
    "assign_cpu_scalar_grad": lambda: _assign_grad(gpu(), cpu()),
    "assign_other_gpus_grad": lambda: _assign_grad(gpu(2), gpu1(2)),
    "function_returns_cpu_grad": lambda: _grad(gpu(2), _GradientOnCpu.apply),
    "function_returns_cpu_scalar_grad": lambda: _grad(gpu(), _GradientOnCpu.apply),
    "backward_with_cpu_grad": lambda: gpu(2).requires_grad_().sin().backward(cpu(2)),
    "cudnn_rnn_in_training": lambda: _recurrent_grad(training=True),
    "cudnn_rnn_in_eval": lambda: _recurrent_grad(training=False),
    "deterministic_max_pool": lambda: _deterministic_grad(nn.MaxPool2d(2)),
    "deterministic_adaptive_pool": lambda: _deterministic_grad(nn.AdaptiveAvgPool2d(2)),
}
