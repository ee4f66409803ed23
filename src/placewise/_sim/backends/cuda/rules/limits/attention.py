"""What the attention kernels refuse after `scaled_dot_product_attention` has chosen them."""

import torch

from placewise._sim.core.call import Call
from placewise._sim.core.dtypes import HALVES

from .row import BAD_LAUNCH, GRID, Rows, first, older_than

ROWS = _limit = Rows()

_FLASH = "_scaled_dot_product_flash_attention"
_EFFICIENT = "_scaled_dot_product_efficient_attention"
_INPUTS = ("query", "key", "value")
_LOAD = 16  # The bytes that these kernels read at once.
_MATH = "or run it under sdpa_kernel(SDPBackend.MATH)"


def _is_misaligned(tensor: torch.Tensor, dim: int) -> bool:
    return tensor.size(dim) > 1 and tensor.stride(dim) * tensor.itemsize % _LOAD != 0


def _offset(tensor: torch.Tensor) -> int:
    """In bytes. The allocator's own blocks are aligned to 512."""
    return int(tensor.storage_offset()) * tensor.itemsize


@_limit(
    f"{_FLASH} _flash_attention_forward", "call scaled_dot_product_attention, which checks this"
)
def _flash_inputs(call: Call) -> str:
    """transformers/cuda/flash_attn/flash_api.cpp."""
    query = call["query"]
    return first(
        (older_than(8), "FlashAttention only supports Ampere GPUs or newer."),
        (query.dtype not in HALVES, "FlashAttention only support fp16 and bf16 data type"),
        (query.size(-1) > 256, "FlashAttention forward only supports head dimension at most 256"),
    )


@_limit(
    f"{_FLASH} {_EFFICIENT}",
    f"the kernel takes at most {GRID:,} heads, and flash attention as many batch entries. Split "
    f"the call, {_MATH}",
    torch.AcceleratorError,
)
def _grid(call: Call) -> str:
    """`getBlocksGrid` in mem_eff_attention/kernel_forward.h, and flash_fwd_launch_template.h."""
    batch, heads = call["query"].shape[:2]
    return first((heads > GRID or (batch > GRID and call.signature.name == _FLASH), BAD_LAUNCH))


@_limit(_EFFICIENT, f"split the batch, do without attention's dropout, {_MATH}")
def _batch_with_dropout(call: Call) -> str:
    """transformers/cuda/attention.cu runs a larger batch in parts, which cannot share a seed."""
    message = (
        "Efficient attention cannot produce valid seed and offset outputs when the batch size "
        f"exceeds ({GRID})."
    )
    return first((call["dropout_p"] and call["query"].size(0) > GRID, message))


@_limit(_EFFICIENT, "cast the mask to the query's dtype, or give a boolean one")
def _mask_dtype(call: Call) -> str:
    """transformers/cuda/attention.cu."""
    differs = call["attn_bias"] is not None and call["attn_bias"].dtype != call["query"].dtype
    return first((differs, "invalid dtype for bias - should match query's dtype"))


@_limit(_EFFICIENT, "rows must start at multiples of 16 bytes. Call .clone() on a slice first")
def _efficient_alignment(call: Call) -> str:
    """`check_supported` in mem_eff_attention/kernel_forward.h. Older GPUs take any strides."""
    if older_than(8):
        return ""
    if any(_is_misaligned(call[name], 1) for name in _INPUTS):
        return "cutlassF: no kernel found to launch!"
    bias = call["attn_bias"]
    if bias is not None and _offset(bias) % (_LOAD // bias.itemsize):
        return "p.attn_bias_ptr is not correctly aligned"
    return first(
        *((_is_misaligned(call[n], 2), f"{n} is not correctly aligned (strideM)") for n in _INPUTS)
    )


@_limit(
    _FLASH,
    "rows must start at multiples of 16 bytes. Call .clone() on a slice first",
    torch.AcceleratorError,
)
def _flash_alignment(call: Call) -> str:
    """transformers/cuda/flash_attn copies 16 bytes at a time, and checks only the last stride."""
    for tensor in (call[name] for name in _INPUTS):
        if _offset(tensor) % _LOAD or any(_is_misaligned(tensor, dim) for dim in range(3)):
            return "CUDA error: misaligned address"
    return ""
