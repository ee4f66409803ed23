"""Rules of functions that compare devices in their own C++ body, before any operator runs.

Each takes the arguments of the torch function that it is named for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from placewise._sim.core.call import Operand, Refusal, operand_of, operands_of
from placewise._sim.core.registry import Registry
from placewise._sim.core.type_names import scalar_type_name

RULES = _rule = Registry[Callable[..., Refusal | None]]()

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These move or read their other tensors themselves, which their CPU kernels would not show. Their
# results follow the first tensor.
FOLLOW_FIRST = frozenset(
    {*RECURRENT, "ctc_loss", "tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
)


def differing(**named: Any) -> tuple[Operand, Operand] | None:
    """The first tensor, and the first that is not on its device."""
    operands = [o for name, value in named.items() for o in operands_of(name, value)]
    return next(((operands[0], o) for o in operands if o.index != operands[0].index), None)


def on_gpu(name: str, value: Any) -> Operand | None:
    operand = operand_of(name, value) if isinstance(value, torch.Tensor) else None
    return operand if operand and operand.on_gpu else None


@_rule(*RECURRENT)
def _recurrent(input: Any, *rest: Any, **_: Any) -> Refusal | None:
    """`check_attributes` in RNN.h."""
    if len(rest) < 3:  # They were given by keyword.
        return None
    packed = isinstance(rest[2], Sequence)  # (batch_sizes, hx, params) or (hx, params, has_biases)
    if packed and (sizes := on_gpu("batch_sizes", rest[0])):
        message = f"batch_sizes tensor should be on CPU, but got {sizes.device}"
        return Refusal(message, [sizes], fix="leave batch_sizes on the CPU")
    if pair := differing(input=input, hidden=rest[packed], parameter=rest[packed + 1]):
        given, other = pair
        return Refusal(
            f"Input and {other.name} tensors are not at the same device, found input tensor at "
            f"{given.device} and {other.name} tensor at {other.device}",
            pair,
        )
    return None


@_rule("_pack_padded_sequence")
def _pack(input: Any, lengths: Any, *_: Any, **__: Any) -> Refusal | None:
    """PackedSequence.cpp."""
    if given := on_gpu("lengths", lengths):
        return Refusal(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got {lengths.dim()}D "
            f"{given.device} {scalar_type_name(lengths.dtype)} tensor",
            [given],
            fix="pass lengths.cpu()",
        )
    return None


@_rule("tensor_split")
def _tensor_split(input: Any, tensor_indices_or_sections: Any = None, *_: Any, **__: Any) -> Any:
    """TensorShape.cpp."""
    if given := on_gpu("tensor_indices_or_sections", tensor_indices_or_sections):
        return Refusal(
            "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on "
            f"{given.device}",
            [given],
            fix="pass the split points on the CPU",
        )
    return None


@_rule("take_along_dim")
def _take_along_dim(input: Any, indices: Any, *_: Any, out: Any = None, **__: Any) -> Any:
    if pair := differing(input=input, indices=indices, out=out):
        return Refusal(
            f"Expected tensor to have {pair[0].device} Device, but got tensor with "
            f"{pair[1].device} Device (while checking arguments for torch.take_along_dim():)",
            pair,
        )
    return None


@_rule("stft", "istft")
def _stft(input: Any, *rest: Any, window: Any = None, **_: Any) -> Refusal | None:
    """SpectralOps.cpp."""
    if pair := differing(input=input, window=rest[3] if len(rest) > 3 else window):
        return Refusal(
            f"{'istft' if input.is_complex() and input.dim() > 1 else 'stft'} input and window "
            f"must be on the same device but got self on {pair[0].device} and window on "
            f"{pair[1].device}",
            pair,
        )
    return None


@_rule("quantile", "nanquantile")
def _quantile(input: Any, q: Any, *_: Any, **__: Any) -> Refusal | None:
    """Sorting.cpp."""
    pair = differing(input=input, q=q)
    return pair and Refusal(
        "quantile() q tensor must be on the same device as the input tensor", pair
    )


@_rule("meshgrid")
def _meshgrid(*tensors: Any, **_: Any) -> Refusal | None:
    """TensorShape.cpp."""
    pair = differing(tensors=tensors[0] if len(tensors) == 1 else tensors)
    return pair and Refusal("torch.meshgrid expects all tensors to have the same device", pair)


@_rule("block_diag")
def _block_diag(tensors: Any) -> Refusal | None:
    """TensorShape.cpp."""
    if pair := differing(tensors=tensors):
        return Refusal(
            "torch.block_diag: input tensors must all be on the same device. Input 0 is on device "
            f"{pair[0].device} and input {pair[1].position} is on device {pair[1].device}",
            pair,
        )
    return None


@_rule("_foreach_addcdiv", "_foreach_addcdiv_", "_foreach_addcmul", "_foreach_addcmul_")
def _foreach_scalars(self: Any, tensor1: Any, tensor2: Any, scalars: Any = None, **_: Any) -> Any:
    """`convert_tensor_to_scalar_list` in ForeachUtils.h."""
    if (given := on_gpu("scalars", scalars)) and scalars.dim():
        message = f"Expected scalars to be on CPU, got {given.device} instead."
        return Refusal(message, [given], fix="pass the scalars on the CPU")
    return None
