"""Recurrent layers as cuDNN runs them."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from placewise._sim.aten import packed_sequences
from placewise._sim.aten.functions import RECURRENT
from placewise._sim.core.call import Refusal
from placewise._sim.core.machine import state
from placewise._sim.core.placement import (
    HOST,
    placement_of,
    settle,
    tensors_in,
)
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import autocast
from placewise._sim.dispatch.calls import run

_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)
_DOUBLE_BACKWARD = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not "
    "supported for CuDNN RNNs due to limitations in the CuDNN API. To run double backwards, please "
    "disable the CuDNN backend temporarily while running the forward pass of your RNN. For "
    "example: \nwith torch.backends.cudnn.flags(enabled=False):\n    output = model(inputs)"
)

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    packed_sequences.install(patches)
    # Gathering the weights into one buffer serves only speed.
    patches.provide(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)


@handles(*RECURRENT)
def _recurrent(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != 9 or not _uses_cudnn(args[0]):
        return run(func, args, kwargs)
    packed = isinstance(args[3], list | tuple)
    training = args[6 + packed]
    dtype = torch.get_autocast_dtype("cuda") if autocast.is_on() else None

    def prepared(value: Any) -> Any:
        placement = placement_of(value)
        # The whole layer is one operator, cast as one (ATen/cudnn/AutocastRNN.cpp).
        value = autocast.cast(value, dtype) if dtype else value
        settle(value, placement.derived)
        if value.requires_grad and torch.is_grad_enabled():
            value = value.view_as(value)
            value.grad_fn.register_prehook(functools.partial(_check_backward, training))
        return value

    return _in_float32(func, tree_map_only(torch.Tensor, prepared, args))


def _uses_cudnn(signal: torch.Tensor) -> bool:
    on_gpu = placement_of(signal).index != HOST
    return on_gpu and torch.backends.cudnn.enabled and signal.dtype in _CUDNN_DTYPES


def _in_float32(func: Any, args: tuple[Any, ...]) -> Any:
    """The CPU's own half-precision recurrences are slow, and oneDNN lacks some."""
    dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
    with torch.autocast("cuda", enabled=False):
        if dtypes not in ({torch.float16}, {torch.bfloat16}):
            return run(func, args, {})
        results = run(func, _converted(args, torch.float32), {})
        return _converted(results, dtypes.pop())


def _converted(values: Any, dtype: torch.dtype) -> Any:
    def convert(tensor: torch.Tensor) -> Any:
        return run(C.TensorBase.to, (tensor, dtype), {}) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, convert, values)


def _check_backward(training: bool, gradients: tuple[Any, ...]) -> Any:
    """ATen/native/cudnn/RNN.cpp."""
    if state.machine is None or gradients[0] is None:
        return None
    if not training:
        fix = (
            "keep the recurrent layer in train() mode, or run it under "
            "torch.backends.cudnn.flags(enabled=False)"
        )
        message = "cudnn RNN backward can only be called in training mode"
        refuse(Refusal(message, fix=fix, misplaced=False))
    with unseen():
        if not gradients[0].requires_grad:
            return None
        gradient = gradients[0].view_as(gradients[0])
        gradient.grad_fn.register_prehook(_refuse_double_backward)
    return (gradient,)


def _refuse_double_backward(gradients: tuple[Any, ...]) -> None:
    if state.machine is not None:
        refuse(Refusal(_DOUBLE_BACKWARD, error=NotImplementedError, misplaced=False))
