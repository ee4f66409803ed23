"""The values of fused attention and of its gradients, computed in float32."""

from typing import NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten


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
    query, key, value = inputs = _inputs(problem)
    if _cpu_has_kernel(problem):
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu.default
        causal, bias = _mask(problem)
        output, logsumexp = kernel(*inputs, 0.0, causal, attn_mask=bias, scale=problem.scale)
        return output, logsumexp
    scores = _scores(problem, query, key)
    return (_aten._safe_softmax(scores, -1) * _kept(problem, scores)) @ value, scores.logsumexp(-1)


def backward(
    problem: Problem, gradient: Tensor, output: Tensor, logsumexp: Tensor, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of the query, the key, the value and, if asked, the bias."""
    query, key, value = inputs = _inputs(problem)
    gradient, d_scores = gradient.float(), None
    if _cpu_has_kernel(problem) and not of_bias:
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        causal, bias = _mask(problem)
        # It reads the logsumexp in the layout that its forward gives it.
        saved = output.float(), logsumexp.mT.contiguous().mT
        d_query, d_key, d_value = kernel(
            gradient, *inputs, *saved, 0.0, causal, attn_mask=bias, scale=problem.scale
        )
    else:
        weights = _aten._safe_softmax(_scores(problem, query, key), -1)
        kept = _kept(problem, weights)
        d_value = (weights * kept).mT @ gradient
        d_weights = (gradient @ value.mT) * kept
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
        d_query, d_key = (d_scores @ key) * _scale(problem), (d_scores.mT @ query) * _scale(problem)
    d_key, d_value = _by_group(d_key, problem.key), _by_group(d_value, problem.value)
    return d_query, d_key, d_value, d_scores if of_bias else None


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


def _scores(problem: Problem, query: Tensor, key: Tensor) -> Tensor:
    scores, bias = (query * _scale(problem)) @ key.mT, _bias(problem)
    return scores if bias is None else scores.add_(bias)


def _kept(problem: Problem, scores: Tensor) -> Tensor | float:
    """What dropout multiplies the weights by. Backward draws it again from the seed."""
    if problem.dropout in (0, 1):
        return 1.0 - problem.dropout
    chance, generator = 1 - problem.dropout, torch._C.Generator().manual_seed(problem.seed)
    return scores.new_empty(scores.shape).bernoulli_(chance, generator=generator).div_(chance)
