"""Why each of CUDA's fused attention back ends would decline a call.

The conditions are those of ATen/native/transformers/cuda/sdp_utils.cpp. Each function gives the
reason, or "" if the back end can run the call.
"""

from typing import NamedTuple

import torch

from placewise._sim.core.dtypes import HALVES
from placewise._sim.core.machine import current

from .limits.row import first

# Since 2.14, the efficient kernel takes grouped queries, and every kernel one shared key and value.
_SHARES_HEADS = torch.__version__ >= "2.14"
_LESS_SHARED_MEMORY = frozenset({(8, 6), (8, 9), (12, 0)})


class Attention(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self[:3]

    @property
    def head_sizes(self) -> list[int]:
        return [tensor.size(-1) for tensor in self.inputs]

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.inputs)


def _any_fused(call: Attention, takes_groups: bool = True) -> str:
    query, key, value = call.inputs
    if not query.dim() == key.dim() == value.dim() == 4:
        return "All fused kernels requires query, key and value to be 4 dimensional"
    if query.is_nested or key.is_nested or value.is_nested:
        return ""
    heads, shared = query.size(1), key.size(1)
    grouped = (call.enable_gqa and takes_groups) or (shared == 1 and _SHARES_HEADS)
    fit = shared == value.size(1) and (heads == shared or (grouped and heads % shared == 0))
    strided = call.inputs if call.attn_mask is None else (*call.inputs, call.attn_mask)
    return first(
        (
            not (fit and query.size(0) == key.size(0) == value.size(0)),
            "For dense input, both fused kernels require query, key and value to have the same "
            "batch_size and num_heads",
        ),
        (
            0 in (query.size(-2), key.size(-2)),
            "All fused kernels do not support zero seq_len_q or seq_len_kv",
        ),
        (
            query.size(-1) != 1 and any(tensor.stride()[-1:] != (1,) for tensor in strided),
            "All fused kernels require the last dimension of the input to have stride 1",
        ),
    )


def _half_on_ampere(call: Attention, name: str) -> str:
    if current().model.capability < (8, 0):
        return f"{name} only supports gpu architectures from sm80 on"
    if call.query.dtype not in HALVES:
        return "Expected query, key and value to all be of dtype: {Half, BFloat16}"
    return ""


def against_flash(call: Attention) -> str:
    if reason := _half_on_ampere(call, "Flash attention") or _any_fused(call):
        return reason
    square = call.query.is_nested or call.query.size(-2) == call.key.size(-2)
    sizes = call.head_sizes
    cramped = 192 < sizes[0] <= (256 if call.dropout_p else 224)
    return first(
        (call.attn_mask is not None, "Flash Attention does not support non-null attn_mask"),
        (
            len(set(sizes)) > 1 or sizes[0] > 256,
            "Flash attention requires q,k,v to have the same last dimension and to be less than "
            "or equal to 256",
        ),
        (
            cramped and call.trains and current().model.capability in _LESS_SHARED_MEMORY,
            "Flash attention currently doesn't support training with this head_dim on this gpu",
        ),
        (
            call.is_causal and not square,
            "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k",
        ),
    )


def _efficient_alignment(dtype: torch.dtype) -> int:
    """`minimum_gemm_alignment`, in elements."""
    return 8 if dtype in HALVES else 4 if current().model.capability >= (8, 0) else 1


def against_efficient(call: Attention) -> str:
    if reason := _any_fused(call, _SHARES_HEADS):
        return reason
    dtype, ampere = call.query.dtype, current().model.capability >= (8, 0)
    alignment, sizes = _efficient_alignment(dtype), call.head_sizes
    dense = [tensor for tensor in call.inputs if not tensor.is_nested]
    return first(
        (
            not (dtype in (torch.float16, torch.float32) or (ampere and dtype == torch.bfloat16)),
            "Expected query, key and value to all be of dtype: "
            + ("{Half, Float, BFloat16}" if ampere else "{Half, Float}"),
        ),
        (
            sizes[0] != sizes[1] or any(size % alignment for size in sizes),
            f"Mem efficient attention requires last dimension of inputs to be divisible by "
            f"{alignment}",
        ),
        (
            ampere and any(tensor.storage_offset() % alignment for tensor in dense),
            "Mem efficient attention requires q, k, and v storage offsets to be aligned",
        ),
    )


def against_cudnn(call: Attention) -> str:
    if reason := _half_on_ampere(call, "cuDNN attention") or _any_fused(call):
        return reason
    if call.query.is_nested:
        return "Experimental cuDNN SDPA nested tensor support is not enabled"
    limit, mask = 256 if current().model.capability >= (9, 0) else 128, call.attn_mask
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return first(
        (
            strict and torch.are_deterministic_algorithms_enabled(),
            "cuDNN SDPA is not deterministic",
        ),
        (
            mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)),
            "cuDNN SDPA needs a mask of 2 or 4 dimensions that does not require grad",
        ),
        (max(call.head_sizes) > limit, f"head_dim should be no more than {limit}"),
        (any(size % 8 for size in call.head_sizes), "head_dim should be a multiple of 8"),
        (call.key.size(-2) == 1, "cudnn SDPA does not support key/value sequence length 1"),
    )
