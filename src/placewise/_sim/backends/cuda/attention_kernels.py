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
from torch.nn.functional import pad

from placewise._sim.core.call import Call
from placewise._sim.core.machine import not_simulated
from placewise._sim.core.placement import HOST, How, Placement, place
from placewise._sim.core.registry import Registry

from . import attention_math
from .attention_math import Problem

KERNELS = _kernel = Registry[Any]()

_NOT_SIMULATED = ("return_debug_mask", "seqused_k", "seqlen_k", "alibi_slopes", "block_table")
_BOTTOM_RIGHT = 2  # a `CustomMaskType`
_LOGSUMEXP_ALIGNMENT = 32  # of the efficient kernel


def _given(call: Call, *names: str) -> Any:
    """The operators have several names for one argument."""
    return next((value for name in names if (value := call[name]) is not None), None)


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


def _starts(call: Call) -> list[list[int]]:
    """Where the packed sequences of queries and of keys start, if they are packed."""
    found = (_given(call, f"cum_seq_{side}", f"cu_seqlens_{side}") for side in "qk")
    return [starts.tolist() for starts in found if starts is not None and starts.numel()]


def _problems(call: Call, seed: int) -> Iterator[tuple[slice, slice, Problem]]:
    """One for a dense batch, or one for each packed sequence, with its queries and keys."""
    if unknown := [n for n in _NOT_SIMULATED if call[n] is not None and call[n] is not False]:
        raise not_simulated(f"the argument {unknown[0]} of aten::{call.signature.name}")
    query, key, value = (_heads_first(call, call[name]) for name in ("query", "key", "value"))
    starts = _starts(call) or [[0, query.size(2)], [0, key.size(2)]]
    spans = (itertools.starmap(slice, itertools.pairwise(side)) for side in starts)
    for number, (rows, columns) in enumerate(zip(*spans, strict=True)):
        inputs = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        window = _window(call, inputs[0].size(2), inputs[1].size(2))
        bias = _given(call, "attn_bias", "bias")
        dropout = call["dropout_p"], seed + number
        yield rows, columns, Problem(*inputs, bias, call["scale"], *window, *dropout)


def _zeros_like(call: Call, tensor: Tensor, width: int) -> Tensor:
    """A result in its kernel's layout, which decides the views that can be taken of it."""
    if "efficient" not in call.signature.name and width == tensor.size(-1):
        return torch.zeros_like(tensor)
    if not call.signature.name.startswith("_scaled"):
        return tensor.new_zeros(*tensor.shape[:-1], width)
    batch, heads, length, _ = tensor.shape
    return tensor.new_zeros(batch, length, heads, width).transpose(1, 2)


def _attend(call: Call) -> tuple[Tensor, list[Tensor], int]:
    """The output, the logsumexp of each problem, and dropout's seed."""
    seed = int(torch.randint(1 << 62, (), device="cpu")) if call["dropout_p"] else 0
    output, logsumexps = _zeros_like(call, call["query"], call["value"].size(-1)), []
    for rows, _, problem in _problems(call, seed):
        _heads_first(call, output)[:, :, rows], logsumexp = attention_math.forward(problem)
        logsumexps.append(logsumexp)
    return output, logsumexps, seed


def _joined(call: Call, logsumexps: list[Tensor]) -> Tensor:
    joined = torch.cat(logsumexps, -1).contiguous()
    return joined[0] if _starts(call) else joined


def _lengths(call: Call) -> tuple[int, int]:
    if _starts(call):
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
    logsumexp = logsumexp if _starts(call) else logsumexp[..., None]
    state = (output.new_full((), value, dtype=torch.int64) for value in (seed, 0))
    return output, logsumexp, call["cum_seq_q"], call["cum_seq_k"], *_lengths(call), *state, None


@_kernel("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
def _efficient(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    lengths = _lengths(call)
    width = lengths[0] + -lengths[0] % _LOGSUMEXP_ALIGNMENT if call["compute_log_sumexp"] else 0
    logsumexp = torch.cat([pad(rows, (0, width - rows.size(-1))) for rows in logsumexps])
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
    inputs = [call[name] for name in ("query", "key", "value")]
    results, d_bias = [_zeros_like(call, tensor, tensor.size(-1)) for tensor in inputs], None
    for rows, columns, problem in _problems(call, seed):
        if _starts(call):  # Each kernel packs the logsumexp in its own way.
            output, logsumexp = attention_math.forward(problem)
        else:
            output = _heads_first(call, call["out"])
            logsumexp = call["logsumexp"].flatten(2)[:, :, rows]
        *parts, d_bias = attention_math.backward(
            problem, gradient[:, :, rows], output, logsumexp, of_bias
        )
        for result, part, span in zip(results, parts, (rows, columns, columns), strict=True):
            _heads_first(call, result)[:, :, span] = part
    if "efficient" not in call.signature.name:
        return tuple(results)
    return *results, None if d_bias is None else d_bias.to(gradient.dtype)
