"""Rules of functions that compare devices in their own C++ body, before any operator runs.

Each takes the arguments of the torch function that it is named for. Paths in the comments are
under aten/src/ATen/native in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from placewise._sim.core.call import Operand, Refusal, operand_of, operands_of
from placewise._sim.core.registry import Registry
from placewise._sim.core.type_names import legacy_type_name, scalar_type_name

from .same_device import same_device

RULES = _rule = Registry[Callable[..., Refusal | None]]()

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These move or read their other tensors themselves, which their CPU kernels would not show. Their
# results follow the first tensor.
FOLLOW_FIRST = frozenset(
    {*RECURRENT, "ctc_loss", "tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
)


def _differing(**named: Any) -> tuple[Operand, Operand] | None:
    """The first tensor, and the first that is not on its device."""
    operands = [o for name, value in named.items() for o in operands_of(name, value)]
    return next(((operands[0], o) for o in operands if o.index != operands[0].index), None)


def _on_gpu(name: str, value: Any) -> Operand | None:
    operand = operand_of(name, value) if isinstance(value, torch.Tensor) else None
    return operand if operand and operand.on_gpu else None


@_rule(*RECURRENT)
def _recurrent(input: Any, *rest: Any, **_: Any) -> Refusal | None:
    """`check_attributes` in RNN.h."""
    if len(rest) < 3:  # They were given by keyword.
        return None
    packed = isinstance(rest[2], Sequence)  # (batch_sizes, hx, params) or (hx, params, has_biases)
    if packed and (sizes := _on_gpu("batch_sizes", rest[0])):
        message = f"batch_sizes tensor should be on CPU, but got {sizes.device}"
        return Refusal(message, [sizes], fix="leave batch_sizes on the CPU")
    if pair := _differing(input=input, hidden=rest[packed], parameter=rest[packed + 1]):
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
    if given := _on_gpu("lengths", lengths):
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
    if given := _on_gpu("tensor_indices_or_sections", tensor_indices_or_sections):
        return Refusal(
            "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on "
            f"{given.device}",
            [given],
            fix="pass the split points on the CPU",
        )
    return None


@_rule(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def _convolution(input: Any, weight: Any, bias: Any = None, *_: Any, **__: Any) -> Refusal | None:
    """Convolution.cpp compares type names for cuDNN, after a check of the bias that all share."""
    if input.dtype == weight.dtype or (bias is not None and bias.dtype != input.dtype):
        return None
    operands = [o for o in (_on_gpu("input", input), _on_gpu("weight", weight)) if o]
    if len(operands) < 2 or torch.is_autocast_enabled("cuda"):
        return None
    given, wanted = (legacy_type_name(operand.tensor, on_gpu=True) for operand in operands)
    message = f"Input type ({given}) and weight type ({wanted}) should be the same"
    return Refusal(message, operands, misplaced=False)


@_rule("take_along_dim")
def _take_along_dim(input: Any, indices: Any, *_: Any, out: Any = None, **__: Any) -> Any:
    if pair := _differing(input=input, indices=indices, out=out):
        return Refusal(
            f"Expected tensor to have {pair[0].device} Device, but got tensor with "
            f"{pair[1].device} Device (while checking arguments for torch.take_along_dim():)",
            pair,
        )
    return None


@_rule("scaled_dot_product_attention")
def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    """transformers/attention.cpp. The mask is left to the back end."""
    given = [*operands_of("query", query), *operands_of("key", key), *operands_of("value", value)]
    if len(given) == 3 and len({operand.index for operand in given}) > 1:
        return Refusal(
            "Expected query, key, and value to have the same device type, but got query.device: "
            "{} key.device: {} and value.device: {} instead.".format(*(o.device for o in given)),
            given,
        )
    mask = [o for o in operands_of("attn_bias", attn_mask) if not o.is_cpu_scalar]
    return same_device(given + mask, "wrapper_CUDA___scaled_dot_product_efficient_attention")


@_rule("stft", "istft")
def _stft(input: Any, *rest: Any, window: Any = None, **_: Any) -> Refusal | None:
    """SpectralOps.cpp."""
    if pair := _differing(input=input, window=rest[3] if len(rest) > 3 else window):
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
    pair = _differing(input=input, q=q)
    return pair and Refusal(
        "quantile() q tensor must be on the same device as the input tensor", pair
    )


@_rule("meshgrid")
def _meshgrid(*tensors: Any, **_: Any) -> Refusal | None:
    """TensorShape.cpp."""
    pair = _differing(tensors=tensors[0] if len(tensors) == 1 else tensors)
    return pair and Refusal("torch.meshgrid expects all tensors to have the same device", pair)


@_rule("block_diag")
def _block_diag(tensors: Any) -> Refusal | None:
    """TensorShape.cpp."""
    if pair := _differing(tensors=tensors):
        return Refusal(
            "torch.block_diag: input tensors must all be on the same device. Input 0 is on device "
            f"{pair[0].device} and input {pair[1].position} is on device {pair[1].device}",
            pair,
        )
    return None


@_rule("_foreach_addcdiv", "_foreach_addcdiv_", "_foreach_addcmul", "_foreach_addcmul_")
def _foreach_scalars(self: Any, tensor1: Any, tensor2: Any, scalars: Any = None, **_: Any) -> Any:
    """`convert_tensor_to_scalar_list` in ForeachUtils.h."""
    if (given := _on_gpu("scalars", scalars)) and scalars.dim():
        message = f"Expected scalars to be on CPU, got {given.device} instead."
        return Refusal(message, [given], fix="pass the scalars on the CPU")
    return None
