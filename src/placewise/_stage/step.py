"""One optimizer step under a gradient scaler, after torch's recipes for mixed precision."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer


class StepResult:
    """False if float16 overflow made an optimizer skip the step. Asking syncs with the device.

    `grad_norm` is the norm of all gradients before clipping, as a tensor; None without `max_norm`.
    """

    __module__ = "placewise"

    def __init__(self, grad_norm: torch.Tensor | None, overflowed: torch.Tensor | None) -> None:
        self.grad_norm = grad_norm
        self._overflowed = overflowed

    def __bool__(self) -> bool:
        return self._overflowed is None or not self._overflowed.item()

    def __repr__(self) -> str:
        return f"StepResult(stepped={bool(self)}, grad_norm={self.grad_norm})"


def step(
    scaler: GradScaler,
    optimizers: Sequence[Optimizer],
    max_norm: float | None,
    closure: Callable[[], Any] | None,
) -> StepResult:
    _check_arguments(scaler, optimizers, max_norm, closure)
    if scaler.is_enabled():
        result = _scaled_step(scaler, optimizers, max_norm)
    else:
        result = _plain_step(optimizers, max_norm, closure)
    for optimizer in optimizers:
        optimizer.zero_grad()
    return result


def _check_arguments(
    scaler: GradScaler, optimizers: Sequence[Optimizer], max_norm: object, closure: object
) -> None:
    if not optimizers:
        raise TypeError("step needs at least one optimizer.")
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"step takes optimizers, one to an argument, not {type(optimizer).__name__}. "
                "max_norm and closure are given by name."
            )
    if len({id(optimizer) for optimizer in optimizers}) < len(optimizers):
        raise ValueError("step was given the same optimizer twice.")
    if max_norm is not None:
        if isinstance(max_norm, bool) or not isinstance(max_norm, Real):
            raise TypeError(f"max_norm must be a number, not {max_norm!r}.")
        if not float(max_norm) > 0:
            raise ValueError(f"max_norm must be positive, not {max_norm}. None turns clipping off.")
    if not scaler.is_enabled():
        return
    if closure is not None:
        raise ValueError(
            "A closure cannot be used with fp16: its gradients would reach the optimizer scaled. "
            "Use precision='bf16' or 'fp32'."
        )
    if len(optimizers) > 1 and len(_with_grads(*optimizers)) < sum(
        len(_with_grads(optimizer)) for optimizer in optimizers
    ):
        raise ValueError(
            "These optimizers share a parameter, whose gradient fp16 would unscale twice. "
            "Give each parameter one optimizer, or use precision='bf16' or 'fp32'."
        )


def _plain_step(
    optimizers: Sequence[Optimizer], max_norm: float | None, closure: Callable[[], Any] | None
) -> StepResult:
    result = StepResult(None, None)

    def clip() -> None:
        if max_norm is not None:
            parameters = _with_grads(*optimizers)
            result.grad_norm = _norm(parameters)
            clip_grads_with_norm_(parameters, max_norm, result.grad_norm)

    if closure is None:
        clip()
        for optimizer in optimizers:
            optimizer.step()
        return result

    def evaluate() -> Any:
        loss = closure()
        clip()  # The gradients do not exist until the closure has run.
        return loss

    for optimizer in optimizers:
        optimizer.step(evaluate)
    return result


def _scaled_step(
    scaler: GradScaler, optimizers: Sequence[Optimizer], max_norm: float | None
) -> StepResult:
    # The scaler refuses an optimizer with no gradients, which has nothing to do anyway.
    active = [optimizer for optimizer in optimizers if _with_grads(optimizer)]
    if not active:
        return StepResult(None if max_norm is None else _norm([]), None)
    grad_norm = None if max_norm is None else _unscale_and_clip(scaler, active, max_norm)
    for optimizer in active:
        scaler.step(optimizer)
    # The scale shrinks on overflow. Scaling a one reads it without `get_scale`'s sync.
    one = torch.ones((), dtype=torch.float32, device=_with_grads(active[0])[0].device)
    before = scaler.scale(one)
    scaler.update()
    after = scaler.scale(one)
    return StepResult(grad_norm, (after < before) | (after == 0))


def _unscale_and_clip(
    scaler: GradScaler, optimizers: Sequence[Optimizer], max_norm: float
) -> torch.Tensor:
    for optimizer in optimizers:
        try:
            scaler.unscale_(optimizer)
        except RuntimeError as error:
            # The scaler has no public way to ask whether the caller has unscaled.
            if "already been called" not in str(error):
                raise
    parameters = _with_grads(*optimizers)
    total = divisor = _norm(parameters)
    if len(optimizers) > 1:
        # Each optimizer skips on its own overflow only. One that goes ahead must not have its
        # gradients divided by another's inf or nan.
        norms = torch.stack([_norm(_with_grads(each)).to(total) for each in optimizers])
        finite = torch.linalg.vector_norm(norms.nan_to_num(nan=0.0, posinf=0.0))
        divisor = torch.where(total.isfinite(), total, finite)
    clip_grads_with_norm_(parameters, max_norm, divisor)
    return total


def _with_grads(*optimizers: Optimizer) -> list[torch.Tensor]:
    """The parameters that have gradients, each once."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    found = {id(p): p for group in groups for p in group["params"] if p.grad is not None}
    return list(found.values())


def _norm(parameters: list[torch.Tensor]) -> torch.Tensor:
    grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
