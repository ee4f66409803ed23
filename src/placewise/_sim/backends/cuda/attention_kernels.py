"""The flash, efficient and cuDNN attention operators: their arguments, and what they return.

They follow ATen/native/transformers/cuda/attention.cu and attention_backward.cu. torch's own
autograd saves their results, so the memory that they hold and the derivatives that they lack are
CUDA's.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from placewise._sim.core.call import Call
from placewise._sim.core.machine import not_simulated
from placewise._sim.core.placement import HOST, How, Placement, place
from placewise._sim.core.registry import Registry

from . import attention_math
from .attention_math import Problem

KERNELS = _kernel = Registry[Any]()

_NOT_SIMULATED = ("return_debug_mask", "seqused_k", "seqlen_k", "alibi_slopes", "block_table")
_INPUTS = ("query", "key", "value")
_BOTTOM_RIGHT = 2  # a `CustomMaskType`
_LOGSUMEXP_ALIGNMENT = 32  # of the efficient kernel


def _given(call: Call, *names: str) -> Any:
    """The operators have several names for one argument."""
    for name in names:
        if name in call.signature.positions:
            return call[name]
    return None


def _heads_first(call: Call, tensor: Tensor) -> Tensor:
    """A view as [batch, heads, length, width]. Packed sequences are one long batch entry."""
    if tensor.dim() == 3:
        return tensor[None].transpose(1, 2)
    name = call.signature.name
    return tensor if name.startswith(("_scaled", "_cudnn")) else tensor.transpose(1, 2)


def _window(call: Call, queries: int, keys: int) -> tuple[int | None, int | None]:
    """Flash attention aligns its window with the last key, and the others with the first."""
    at_end = "flash" in call.signature.name or call["custom_mask_type"] == _BOTTOM_RIGHT
    diagonal = keys - queries if at_end else 0
    left = call["window_size"] - 1 if call["window_size"] else call["window_size_left"]
    right = 0 if call["is_causal"] or call["custom_mask_type"] else call["window_size_right"]
    return (
        None if left is None or left < 0 else diagonal - left,
        None if right is None or right < 0 else diagonal + right,
    )


def _is_packed(call: Call) -> bool:
    starts = _given(call, "cum_seq_q", "cu_seqlens_q")
    return starts is not None and starts.numel() > 0


def _inputs(call: Call) -> list[Tensor]:
    if not call.signature.name.startswith("_scaled") or call["return_debug_mask"]:
        for name in _NOT_SIMULATED:
            if call[name] is not None and call[name] is not False:
                raise not_simulated(f"the argument {name} of aten::{call.signature.name}")
    return [_heads_first(call, call[name]) for name in _INPUTS]


def _problem(call: Call, query: Tensor, key: Tensor, value: Tensor, seed: int) -> Problem:
    bias, window = _given(call, "attn_bias", "bias"), _window(call, query.size(2), key.size(2))
    return Problem(query, key, value, bias, call["scale"], *window, call["dropout_p"], seed)


def _sequences(call: Call, seed: int) -> Iterator[tuple[slice, slice, Problem]]:
    """A problem for each packed sequence, with the span of its queries and of its keys."""
    query, key, value = _inputs(call)
    starts = (_given(call, f"cum_seq_{side}", f"cu_seqlens_{side}").tolist() for side in "qk")
    spans = (itertools.starmap(slice, itertools.pairwise(side)) for side in starts)
    for number, (rows, columns) in enumerate(zip(*spans, strict=True)):
        inputs = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        yield rows, columns, _problem(call, *inputs, seed + number)


def _empty_like(call: Call, tensor: Tensor, width: int) -> Tensor:
    """A result in its kernel's layout, which decides the views that can be taken of it."""
    if "efficient" not in call.signature.name and width == tensor.size(-1):
        return torch.empty_like(tensor)
    if not call.signature.name.startswith("_scaled"):
        return tensor.new_empty(*tensor.shape[:-1], width)
    batch, heads, length, _ = tensor.shape
    return tensor.new_empty(batch, length, heads, width).transpose(1, 2)


def _attend(call: Call) -> tuple[Tensor, list[Tensor], int]:
    """The output, the logsumexp of each problem, and dropout's seed."""
    seed = int(torch.randint(1 << 62, (), device="cpu")) if call["dropout_p"] else 0
    output = _empty_like(call, call["query"], call["value"].size(-1))
    if not _is_packed(call):
        query, key, value = _inputs(call)
        values, logsumexp = attention_math.forward(_problem(call, query, key, value, seed))
        _heads_first(call, output).copy_(values)
        return output, [logsumexp], seed
    written, logsumexps = _heads_first(call, output.zero_()), []
    for rows, _, problem in _sequences(call, seed):
        written[:, :, rows], logsumexp = attention_math.forward(problem)
        logsumexps.append(logsumexp)
    return output, logsumexps, seed


def _joined(call: Call, logsumexps: list[Tensor]) -> Tensor:
    return torch.cat(logsumexps, -1)[0] if _is_packed(call) else logsumexps[0].contiguous()


def _lengths(call: Call) -> tuple[int, int]:
    if _is_packed(call):
        return _given(call, "max_q", "max_seqlen_q"), _given(call, "max_k", "max_seqlen_k") or 0
    return _heads_first(call, call["query"]).size(2), _heads_first(call, call["key"]).size(2)


@_kernel("_scaled_dot_product_flash_attention", "_flash_attention_forward")
def _flash(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    state, unused = (output.new_full(shape, seed, dtype=torch.uint64) for shape in ([2], []))
    sizes = () if "max_q" in call.signature.positions else (None, None, *_lengths(call))
    return output, _joined(call, logsumexps), *sizes, state, unused, output.new_empty(0)


@_kernel("_scaled_dot_product_cudnn_attention", "_cudnn_attention_forward")
def _cudnn(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    logsumexp = _joined(call, logsumexps)
    logsumexp = logsumexp if _is_packed(call) else logsumexp[..., None]
    state = (output.new_full((), value, dtype=torch.int64) for value in (seed, 0))
    return output, logsumexp, call["cum_seq_q"], call["cum_seq_k"], *_lengths(call), *state, None


@_kernel("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
def _efficient(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    lengths = _lengths(call)
    width = lengths[0] + -lengths[0] % _LOGSUMEXP_ALIGNMENT if call["compute_log_sumexp"] else 0
    padded = [torch.constant_pad_nd(rows, (0, width - rows.size(-1))) for rows in logsumexps]
    logsumexp = torch.cat(padded) if padded[1:] else padded[0].contiguous()
    state = [output.new_full((), value, dtype=torch.int64) for value in (seed, 0)]
    for tensor in state:
        place(tensor, Placement(HOST, How.MADE))
    sizes = lengths if "max_seqlen_q" in call.signature.positions else ()
    return output, logsumexp, *state, *sizes


@_kernel(
    *(f"_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient", "cudnn")),
    *(f"_{kind}_attention_backward" for kind in ("flash", "efficient", "cudnn")),
)
def _backward(call: Call) -> tuple[Tensor | None, ...]:
    seed = int(_given(call, "philox_seed", "rng_state").flatten()[0]) if call["dropout_p"] else 0
    gradient = _heads_first(call, _given(call, "grad_out", "grad_out_"))
    of_bias = bool(call["bias_requires_grad"] or (call["grad_input_mask"] or [False])[-1])
    results = [_empty_like(call, call[name], call[name].size(-1)) for name in _INPUTS]
    written, d_bias = [_heads_first(call, result) for result in results], None
    if _is_packed(call):
        torch._foreach_zero_(results)
        for rows, columns, problem in _sequences(call, seed):
            saved = attention_math.forward(problem)  # Each kernel packs these in its own way.
            *parts, d_bias = attention_math.backward(problem, gradient[:, :, rows], *saved, of_bias)
            for result, part, span in zip(written, parts, (rows, columns, columns), strict=True):
                result[:, :, span] = part
    else:
        query, key, value = _inputs(call)
        saved = _heads_first(call, call["out"]), call["logsumexp"].flatten(2)[:, :, : query.size(2)]
        problem = _problem(call, query, key, value, seed)
        *parts, d_bias = attention_math.backward(problem, gradient, *saved, of_bias)
        torch._foreach_copy_(written, parts)
    if "efficient" not in call.signature.name:
        return tuple(results)
    return *results, None if d_bias is None else d_bias.to(gradient.dtype)
