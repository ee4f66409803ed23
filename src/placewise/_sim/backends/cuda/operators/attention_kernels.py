"""The flash, efficient and cuDNN attention operators: their arguments, and what they return.

They follow ATen/native/transformers/cuda/attention.cu and attention_backward.cu. torch's own
autograd saves their results, so the memory that they hold and the derivatives that they lack are
CUDA's.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from placewise._sim.backends.cuda.numerics import philox
from placewise._sim.core.call import Call
from placewise._sim.core.machine import not_simulated
from placewise._sim.core.placement import HOST, How, Placement, place

from .table import stand_in

# The values of fused attention and of its gradients, computed in float32.


_MOST_SCORES = 1 << 19
_aten = torch.ops.aten
_CPU_FORWARD: Callable[..., tuple[Tensor, Tensor]] = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default
)
_CPU_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_SAFE_SOFTMAX: Callable[..., Tensor] = _aten._safe_softmax.default


class Problem(NamedTuple):
    """Tensors are [batch, heads, length, width].

    Query `i` sees the keys from `i + earliest` to `i + latest`. `None` sets no bound.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float | None
    earliest: int | None
    latest: int | None
    dropout: float
    seed: int


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of each row of scores."""
    inputs = _widened(problem)
    if _cpu_has_kernel(problem):
        causal, bias = _mask(problem)
        return _CPU_FORWARD(*inputs, 0.0, causal, attn_mask=bias, scale=problem.scale)
    outputs, logsumexps = [], []
    for _, part in _parts(problem, inputs):
        scores, weights = _weights(part, part.query * _scale(part))
        # The largest weight is exp(largest score - logsumexp), which spares a second pass of exp.
        empty = scores.size(-1) == 0
        logsumexps.append(scores.sum(-1) if empty else scores.amax(-1) - weights.amax(-1).log_())
        dropped = weights.mul_(_kept(part, weights)) if part.dropout else weights
        outputs.append((dropped @ part.value).mul_(_gain(part)))
    return _concatenated(outputs), _concatenated(logsumexps).nan_to_num_(0)


def backward(
    problem: Problem, gradient: Tensor, output: Tensor, logsumexp: Tensor, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of the query, the key, the value and, if asked, the bias."""
    inputs, gradient, d_scores = _widened(problem), gradient.float(), None
    if _cpu_has_kernel(problem) and not of_bias:
        causal, bias = _mask(problem)
        # It reads the logsumexp in the layout that its forward gives it.
        saved = output.float(), logsumexp.mT.contiguous().mT
        d_query, d_key, d_value = _CPU_BACKWARD(
            gradient, *inputs, *saved, 0.0, causal, attn_mask=bias, scale=problem.scale
        )
    else:
        parts = [
            _backward_by_formula(part, _batched(gradient[rows]), of_bias)
            for rows, part in _parts(problem, inputs)
        ]
        d_query, d_key, d_value, *rest = map(_concatenated, zip(*parts, strict=True))
        d_scores = rest[0] if of_bias else None
    return d_query, _by_group(d_key, problem.key), _by_group(d_value, problem.value), d_scores


def _backward_by_formula(problem: Problem, gradient: Tensor, of_bias: bool) -> list[Tensor]:
    query, gradient = problem.query * _scale(problem), gradient * _gain(problem)
    dropped = weights = _weights(problem, query)[1]
    d_weights = gradient @ problem.value.mT
    if problem.dropout:
        kept = _kept(problem, weights)
        d_weights, dropped = d_weights.mul_(kept), kept.mul_(weights)
    d_scores = torch._softmax_backward_data(d_weights, weights, -1, torch.float32)
    d_query, d_key = (d_scores @ problem.key).mul_(_scale(problem)), d_scores.mT @ query
    return [d_query, d_key, dropped.mT @ gradient, *[d_scores] * of_bias]


def _weights(problem: Problem, scaled_query: Tensor) -> tuple[Tensor, Tensor]:
    """The scores and their softmax. A row whose keys are all masked gets zeros."""
    scores = scaled_query @ problem.key.mT
    if (bias := _bias(problem)) is None:
        return scores, scores.softmax(-1)
    return scores.add_(bias), _SAFE_SOFTMAX(scores, -1)


def _kept(problem: Problem, weights: Tensor) -> Tensor:
    """Dropout's mask, which the seed gives in forward and in backward."""
    return philox.kept(weights, problem.dropout, torch._C.Generator().manual_seed(problem.seed))


def _gain(problem: Problem) -> float:
    return 1 / (1 - problem.dropout) if problem.dropout < 1 else 1


def _parts(problem: Problem, inputs: list[Tensor]) -> Iterator[tuple[slice, Problem]]:
    """The batch in parts whose scores fit the processor's cache."""
    (batch, heads, queries, _), bias = inputs[0].shape, problem.bias
    step = max(1, _MOST_SCORES // max(1, heads * queries * inputs[1].size(2)))
    for start in range(0, max(batch, 1), step):
        rows = slice(start, start + step)
        query, key, value = [_batched(it if batch <= step else it[rows]) for it in inputs]
        own_bias = bias if bias is None or bias.dim() < 4 or len(bias) == 1 else bias[rows]
        yield rows, Problem(query, key, value, own_bias, *problem[4:-1], problem.seed + start)


def _batched(tensor: Tensor) -> Tensor:
    """Where batch and heads are not one dimension in memory, each product would make a copy."""
    (batch, heads, _, _), strides = tensor.shape, tensor.stride()
    return tensor if batch == 1 or strides[0] == heads * strides[1] else tensor.contiguous()


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts]) if parts[1:] else parts[0]


def _widened(problem: Problem) -> list[Tensor]:
    """In float32, with a key and a value for each head of the query."""
    heads = problem.query.shape[1]
    return [
        t.float() if t.shape[1] == heads else t.float().repeat_interleave(heads // t.shape[1], 1)
        for t in problem[:3]
    ]


def _by_group(gradient: Tensor, shared: Tensor) -> Tensor:
    heads = shared.size(1)
    return gradient if gradient.size(1) == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _cpu_has_kernel(problem: Problem) -> bool:
    query, key, value = problem[:3]
    filled = query.numel() > 0 and key.numel() > 0
    return not problem.dropout and filled and query.size(-1) == value.size(-1)


def _scale(problem: Problem) -> float:
    return problem.query.size(-1) ** -0.5 if problem.scale is None else problem.scale


def _mask(problem: Problem) -> tuple[bool, Tensor | None]:
    """As the CPU's kernel takes it: plainly causal, or else a bias."""
    causal = (problem.earliest, problem.latest) == (None, 0) and problem.bias is None
    return causal, None if causal else _bias(problem)


def _bias(problem: Problem) -> Tensor | None:
    """The bias in float32 with the window in it, and no larger than it has to be."""
    bias = problem.bias
    if bias is not None:
        bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())].float()
        bias = bias[(None,) * (4 - bias.dim())]
    if problem.earliest is None and problem.latest is None:
        return bias
    seen = torch.ones(problem.query.size(2), problem.key.size(2), dtype=torch.bool, device="cpu")
    seen = seen if problem.earliest is None else seen.triu(problem.earliest)
    seen = seen if problem.latest is None else seen.tril(problem.latest)
    return torch.where(seen, 0.0 if bias is None else bias, -torch.inf).float()


# The operators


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
    strides = length * heads * width, width, heads * width, 1
    return tensor.new_empty_strided((batch, heads, length, width), strides)


def _attend(call: Call) -> tuple[Tensor, list[Tensor], int]:
    """The output, the logsumexp of each problem, and dropout's seed."""
    seed = int(torch.randint(1 << 62, (), device="cpu")) if call["dropout_p"] else 0
    output = _empty_like(call, call["query"], call["value"].size(-1))
    if not _is_packed(call):
        query, key, value = _inputs(call)
        values, logsumexp = forward(_problem(call, query, key, value, seed))
        _heads_first(call, output).copy_(values)
        return output, [logsumexp], seed
    written, logsumexps = _heads_first(call, output.zero_()), []
    for rows, _, problem in _sequences(call, seed):
        written[:, :, rows], logsumexp = forward(problem)
        logsumexps.append(logsumexp)
    return output, logsumexps, seed


def _joined(call: Call, logsumexps: list[Tensor]) -> Tensor:
    return torch.cat(logsumexps, -1)[0] if _is_packed(call) else logsumexps[0].contiguous()


def _lengths(call: Call) -> tuple[int, int]:
    if _is_packed(call):
        return _given(call, "max_q", "max_seqlen_q"), _given(call, "max_k", "max_seqlen_k") or 0
    return _heads_first(call, call["query"]).size(2), _heads_first(call, call["key"]).size(2)


@stand_in("_scaled_dot_product_flash_attention", "_flash_attention_forward")
def _flash(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    state, unused = (output.new_full(shape, seed, dtype=torch.uint64) for shape in ([2], []))
    sizes = () if "max_q" in call.signature.positions else (None, None, *_lengths(call))
    return output, _joined(call, logsumexps), *sizes, state, unused, output.new_empty(0)


@stand_in("_scaled_dot_product_cudnn_attention", "_cudnn_attention_forward")
def _cudnn(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    logsumexp = _joined(call, logsumexps)
    logsumexp = logsumexp if _is_packed(call) else logsumexp[..., None]
    state = (output.new_full((), value, dtype=torch.int64) for value in (seed, 0))
    return output, logsumexp, call["cum_seq_q"], call["cum_seq_k"], *_lengths(call), *state, None


@stand_in("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
def _efficient(call: Call) -> tuple[Any, ...]:
    output, logsumexps, seed = _attend(call)
    lengths = _lengths(call)
    width = lengths[0] + -lengths[0] % _LOGSUMEXP_ALIGNMENT if call["compute_log_sumexp"] else 0
    padded = [
        rows if rows.size(-1) == width else torch.constant_pad_nd(rows, (0, width - rows.size(-1)))
        for rows in logsumexps
    ]
    logsumexp = torch.cat(padded) if padded[1:] else padded[0].contiguous()
    state = [output.new_full((), value, dtype=torch.int64) for value in (seed, 0)]
    for tensor in state:
        place(tensor, Placement(HOST, How.MADE))
    sizes = lengths if "max_seqlen_q" in call.signature.positions else ()
    return output, logsumexp, *state, *sizes


@stand_in(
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
            saved = forward(problem)  # Each kernel packs these in its own way.
            *parts, d_bias = backward(problem, gradient[:, :, rows], *saved, of_bias)
            for result, part, span in zip(written, parts, (rows, columns, columns), strict=True):
                result[:, :, span] = part
    else:
        query, key, value = _inputs(call)
        saved = _heads_first(call, call["out"]), call["logsumexp"].flatten(2)[:, :, : query.size(2)]
        problem = _problem(call, query, key, value, seed)
        *parts, d_bias = backward(problem, gradient, *saved, of_bias)
        torch._foreach_copy_(written, parts)
    if "efficient" not in call.signature.name:
        return tuple(results)
    return *results, None if d_bias is None else d_bias.to(gradient.dtype)
