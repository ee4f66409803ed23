"""The values of fused attention and of its gradients, computed in float32."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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
    inputs = _inputs(problem)
    if _cpu_has_kernel(problem):
        causal, bias = _mask(problem)
        return _CPU_FORWARD(*inputs, 0.0, causal, attn_mask=bias, scale=problem.scale)
    outputs, logsumexps = [], []
    for _, part in _parts(problem, inputs):
        scores = _scores(part)
        weights = _softmax(part, scores)
        outputs.append(_dropped(part, weights)[0] @ part.value)
        # The largest weight is exp(largest score - logsumexp), which spares a second pass of exp.
        empty = scores.size(-1) == 0
        logsumexps.append(scores.sum(-1) if empty else scores.amax(-1) - weights.amax(-1).log_())
    return _joined(outputs), _joined(logsumexps).nan_to_num_(0)


def backward(
    problem: Problem, gradient: Tensor, output: Tensor, logsumexp: Tensor, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of the query, the key, the value and, if asked, the bias."""
    inputs, gradient, d_scores = _inputs(problem), gradient.float(), None
    if _cpu_has_kernel(problem) and not of_bias:
        causal, bias = _mask(problem)
        # It reads the logsumexp in the layout that its forward gives it.
        saved = output.float(), logsumexp.mT.contiguous().mT
        d_query, d_key, d_value = _CPU_BACKWARD(
            gradient, *inputs, *saved, 0.0, causal, attn_mask=bias, scale=problem.scale
        )
    else:
        parts = [
            _backward_by_formula(part, gradient[rows].contiguous(), of_bias)
            for rows, part in _parts(problem, inputs)
        ]
        d_query, d_key, d_value, *rest = map(_joined, zip(*parts, strict=True))
        d_scores = rest[0] if of_bias else None
    return d_query, _by_group(d_key, problem.key), _by_group(d_value, problem.value), d_scores


def _backward_by_formula(problem: Problem, gradient: Tensor, of_bias: bool) -> list[Tensor]:
    query, key, value = problem[:3]
    weights = _softmax(problem, _scores(problem))
    dropped, d_weights = _dropped(problem, weights, gradient @ value.mT)
    d_scores = torch._softmax_backward_data(d_weights, weights, -1, torch.float32)
    d_query, d_key = (d_scores @ key).mul_(_scale(problem)), d_scores.mT @ query
    return [d_query, d_key, dropped.mT @ gradient, *[d_scores] * of_bias]


def _softmax(problem: Problem, scores: Tensor) -> Tensor:
    """A row whose keys are all masked gets zeros."""
    masked = problem.bias is not None or (problem.earliest, problem.latest) != (None, None)
    return _SAFE_SOFTMAX(scores, -1) if masked else scores.softmax(-1)


def _parts(problem: Problem, inputs: tuple[Tensor, ...]) -> Iterator[tuple[slice, Problem]]:
    """The batch in parts whose scores fit the processor's cache. Queries come scaled."""
    (batch, heads, queries, _), bias = inputs[0].shape, problem.bias
    step = max(1, _MOST_SCORES // max(1, heads * queries * inputs[1].size(2)))
    for start in range(0, max(batch, 1), step):
        rows = slice(start, start + step)
        query, key, value = (tensor[rows].contiguous() for tensor in inputs)
        query = query * _scale(problem)
        part = problem._replace(query=query, key=key, value=value, seed=problem.seed + start)
        yield (
            rows,
            part
            if bias is None or bias.dim() < 4 or len(bias) == 1
            else part._replace(bias=bias[rows]),
        )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts]) if parts[1:] else parts[0]


def _inputs(problem: Problem) -> tuple[Tensor, ...]:
    """In float32, with a key and a value for each head of the query."""
    heads = problem.query.size(1)
    return tuple(
        t.float() if t.size(1) == heads else t.float().repeat_interleave(heads // t.size(1), 1)
        for t in problem[:3]
    )


def _by_group(gradient: Tensor, shared: Tensor) -> Tensor:
    heads = shared.size(1)
    return gradient if gradient.size(1) == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _cpu_has_kernel(problem: Problem) -> bool:
    query, key, value = problem[:3]
    filled = query.numel() > 0 and key.numel() > 0
    return filled and not problem.dropout and query.size(-1) == value.size(-1)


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


def _scores(problem: Problem) -> Tensor:
    scores, bias = problem.query @ problem.key.mT, _bias(problem)
    return scores if bias is None else scores.add_(bias)


def _dropped(problem: Problem, *weights: Tensor) -> tuple[Tensor, ...]:
    """Each after dropout, with the mask that the seed gives in forward and in backward.

    One draw of 64 bits serves four weights, which is several times quicker than `bernoulli_`.
    """
    if not problem.dropout:
        return weights
    count, generator = weights[0].numel(), torch._C.Generator().manual_seed(problem.seed)
    draws = weights[0].new_empty(count // 4 + 1, dtype=torch.int64)
    draws = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[:count]
    kept = draws.view_as(weights[0]).float().ge_(problem.dropout * 2**16 - 2**15)
    if problem.dropout < 1:
        kept /= 1 - problem.dropout
    return tuple(each * kept for each in weights)
