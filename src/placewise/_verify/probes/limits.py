"""Limits of CUDA's kernels, and what they do that the CPU's do not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

from . import Inapplicable, Probes
from ._operands import each, gpu

_BEYOND_GRID = 65_536


def _from(capability: tuple[int, int], probe: Callable[[], object]) -> Callable[[], object]:
    def run() -> object:
        if torch.cuda.get_device_capability() < capability:
            raise Inapplicable("needs compute capability {}.{}".format(*capability))
        return probe()

    return run


def _attend(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x, *args, **kwargs)


def _kernel_of(dtype: torch.dtype) -> str:
    return type(_attend(gpu(1, 2, 4, 8, dtype=dtype).requires_grad_()).grad_fn).__name__


def _efficient_with_float_mask() -> Tensor:
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        return _attend(gpu(1, 1, 8, 8).half(), gpu(8, 8))


def _slope(function: Callable[[Tensor], Tensor], x: Tensor, order: int = 1) -> Tensor:
    result = function(x.requires_grad_())
    for remaining in reversed(range(order)):
        (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=remaining > 0)
    return result


def _forward_mode(layer: nn.Module) -> object:
    with forward_ad.dual_level():
        return layer.cuda()(forward_ad.make_dual(gpu(1, 2), gpu(1, 2)))


def _unscale(dtype: torch.dtype) -> Tensor:
    gradient = gpu(2, dtype=dtype)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], gpu(1), gpu(1))
    return gradient


def _fused_adam_with_other_strides() -> None:
    weight = gpu(2, 3).t().requires_grad_()
    weight.grad = gpu(3, 2)
    torch.optim.Adam([weight], fused=True).step()


def _float8_product(columns: int = 16) -> Tensor:
    left, right = (gpu(rows, 16).to(torch.float8_e4m3fn) for rows in (16, columns))
    return torch._scaled_mm(left, right.t(), gpu(), gpu(), out_dtype=torch.bfloat16)


def _shrink(side: int) -> object:
    return F.interpolate(gpu(1, 1, side, side), 1, mode="bilinear", antialias=True)


def _sample(aligned: bool) -> Tensor:
    images, grid = gpu(_BEYOND_GRID, 1, 2, 2), gpu(_BEYOND_GRID, 1, 1, 2)
    return F.grid_sample(images, grid, align_corners=aligned)


def _gru(*args: Tensor) -> Any:
    return nn.GRU(2, 2).cuda()(*args)[0]


def _gru_under_bfloat16_autocast() -> object:
    with torch.autocast("cuda", torch.bfloat16):
        return _gru(gpu(2, 2))


def _deterministic_ctc() -> Tensor:
    targets = torch.tensor([1, 2], dtype=torch.int32)
    torch.use_deterministic_algorithms(True)
    lengths: Any = [4], [2]
    return _slope(lambda x: F.ctc_loss(x.log_softmax(2), targets, *lengths), gpu(4, 1, 3))


def _without_full_rank() -> bool:
    features = gpu(3, 2).index_fill(1, gpu(1).long(), 0)
    return bool(torch.linalg.lstsq(features, gpu(3, 1)).solution.isfinite().all())


_DTYPES = {"float16": torch.float16, "float32": torch.float32, "float64": torch.float64}

PROBES: Probes = {
    **each(_DTYPES, "attention_kernel", _kernel_of),
    "attention_second_derivative": lambda: _slope(_attend, gpu(1, 1, 2, 8), 2),
    "attention_second_derivative_float64": lambda: _slope(_attend, gpu(1, 1, 2, 8).double(), 2),
    "attention_many_heads": lambda: _attend(gpu(1, _BEYOND_GRID, 1, 4)),
    "attention_large_batch": lambda: _attend(gpu(_BEYOND_GRID, 1, 1, 4)),
    "attention_large_batch_dropout": lambda: _attend(gpu(_BEYOND_GRID, 1, 1, 4), dropout_p=0.1),
    "attention_float_mask": _efficient_with_float_mask,
    "attention_odd_rows": _from((8, 0), lambda: _attend(gpu(1, 1, 2, 9)[..., :8])),
    "layer_norm_mixed": lambda: F.layer_norm(gpu(2, 4).half(), [4], gpu(4)),
    "group_norm_mixed": lambda: F.group_norm(gpu(2, 4).half(), 2, gpu(4)),
    "antialias_within_shared_memory": lambda: _shrink(94),
    "antialias_beyond_shared_memory": lambda: _shrink(95),
    "adaptive_pool_backward_wide": lambda: _slope(
        lambda x: F.adaptive_avg_pool1d(x.transpose(1, 2), 4), gpu(1, 6200, 2)
    ),
    "grid_sample_large_batch": lambda: _sample(aligned=False),
    "grid_sample_large_batch_cudnn": lambda: _sample(aligned=True),
    "fractional_pool_large_batch": lambda: F.fractional_max_pool2d(
        gpu(_BEYOND_GRID, 1, 2, 2), 1, 1
    ),
    "unscale_float16": lambda: _unscale(torch.float16),
    "unscale_bfloat16": lambda: _unscale(torch.bfloat16),
    "fused_adam_strides": _fused_adam_with_other_strides,
    "float8_product": _float8_product,
    "float8_product_odd_size": _from((8, 9), lambda: _float8_product(8)),
    "float8_mm": lambda: torch.mm(*[gpu(2, 2).to(torch.float8_e4m3fn)] * 2),
    "complex32_bmm": lambda: torch.bmm(*[gpu(2, 2, 2).to(torch.complex32)] * 2),
    "int8_product_few_rows": lambda: torch._int_mm(gpu(16, 8).char(), gpu(8, 8).char()),
    "coo_product_float16": lambda: gpu(2, 2).half().to_sparse() @ gpu(2, 2).half(),
    "csr_product_float16": lambda: gpu(2, 2).half().to_sparse_csr() @ gpu(2, 2).half(),
    "lstsq_driver": lambda: torch.linalg.lstsq(gpu(2, 1), gpu(2, 1), driver="gelsd"),
    "lstsq_without_full_rank_is_finite": _without_full_rank,
    "rnn_strided_state": lambda: _gru(gpu(1, 3, 2), gpu(1, 1, 2).expand(1, 3, 2)),
    "rnn_many_steps": lambda: _gru(gpu(_BEYOND_GRID, 1, 2)),
    "rnn_output_changed": lambda: _slope(lambda x: _gru(x).relu_(), gpu(2, 1, 2)),
    "rnn_forward_mode": lambda: _forward_mode(nn.GRU(2, 2)),
    "rnn_cell_forward_mode": lambda: _forward_mode(nn.GRUCell(2, 2)),
    "rnn_weight_buffers": lambda: len(
        {weight.untyped_storage().data_ptr() for weight in nn.GRU(2, 2).cuda().parameters()}
    ),
    "rnn_under_bfloat16_autocast": _from((8, 0), _gru_under_bfloat16_autocast),
    "ctc_deterministic_through_cudnn": _deterministic_ctc,
    "integer_division_by_zero": lambda: gpu(2).long() // (gpu(2).long() - 1),
    "clamp_beyond_float16": lambda: gpu(2).half().clamp(max=1e9),
    "where_beyond_float16": lambda: torch.where(gpu(2) > 0, gpu(2).half(), -1e9),
    "gamma_float16": lambda: torch._standard_gamma(gpu(2).half()),
    "lu_without_pivots": lambda: torch.linalg.lu(gpu(2, 2).tril(), pivot=False).U,
    "svd_driver": lambda: torch.linalg.svdvals(gpu(2, 2), driver="gesvd"),
}
