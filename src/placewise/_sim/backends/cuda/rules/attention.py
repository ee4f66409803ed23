"""Why each of CUDA's fused attention back ends would decline a call.

The conditions are those of ATen/native/transformers/cuda/sdp_utils.cpp. Each function gives the
reason, or "" if the back end can run the call.
"""

from typing import Any, NamedTuple

import torch

from placewise._sim.core.dtypes import HALVES


class Attention(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None
    is_causal: bool
    enable_gqa: bool
    dtype: torch.dtype  # after autocast
    capability: tuple[int, int]

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return self[:3]

    @property
    def head_sizes(self) -> list[int]:
        return [tensor.size(-1) for tensor in self.inputs]


def _first(*conditions: tuple[Any, str]) -> str:
    return next((reason for fails, reason in conditions if fails), "")


def _any_fused(call: Attention) -> str:
    if any(tensor.dim() != 4 for tensor in call.inputs):
        return "All fused kernels requires query, key and value to be 4 dimensional"
    if any(tensor.is_nested for tensor in call.inputs):
        return ""
    batches, heads = ({tensor.size(dim) for tensor in call.inputs} for dim in (0, 1))
    return _first(
        (
            len(batches) > 1 or (len(heads) > 1 and not call.enable_gqa),
            "For dense input, both fused kernels require query, key and value to have the same "
            "batch_size and num_heads",
        ),
        (
            0 in (call.query.size(-2), call.key.size(-2)),
            "All fused kernels do not support zero seq_len_q or seq_len_kv",
        ),
        (
            any(tensor.stride(-1) != 1 and tensor.size(-1) != 1 for tensor in call.inputs),
            "All fused kernels require the last dimension of the input to have stride 1",
        ),
    )


def _half_on_ampere(call: Attention, name: str) -> str:
    return _first(
        (call.capability < (8, 0), f"{name} only supports gpu architectures from sm80 on"),
        (
            call.dtype not in HALVES,
            "Expected query, key and value to all be of dtype: {Half, BFloat16}",
        ),
    )


def against_flash(call: Attention) -> str:
    if reason := _any_fused(call) or _half_on_ampere(call, "Flash attention"):
        return reason
    square = call.query.is_nested or call.query.size(-2) == call.key.size(-2)
    return _first(
        (call.attn_mask is not None, "Flash Attention does not support non-null attn_mask"),
        (
            len(set(call.head_sizes)) > 1 or call.head_sizes[0] > 256,
            "Flash attention requires q,k,v to have the same last dimension and to be less than "
            "or equal to 256",
        ),
        (
            call.is_causal and not square,
            "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k",
        ),
    )


def against_efficient(call: Attention) -> str:
    ampere = call.capability >= (8, 0)
    dtypes = {torch.float16, torch.float32, *([torch.bfloat16] if ampere else [])}
    alignment = 8 if call.dtype in HALVES else 4 if ampere else 1
    return _any_fused(call) or _first(
        (call.dtype not in dtypes, f"Memory efficient attention does not support {call.dtype}"),
        (
            any(size % alignment for size in call.head_sizes),
            f"Mem efficient attention requires last dimension of inputs to be divisible by "
            f"{alignment}",
        ),
    )


def against_cudnn(call: Attention) -> str:
    limit = 256 if call.capability >= (9, 0) else 128
    return (
        _any_fused(call)
        or _half_on_ampere(call, "cuDNN attention")
        or _first(
            (max(call.head_sizes) > limit, f"head_dim should be no more than {limit}"),
            (any(size % 8 for size in call.head_sizes), "head_dim should be a multiple of 8"),
        )
    )
