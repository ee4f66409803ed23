"""Linear algebra where cuSOLVER does more than LAPACK, or something else."""

import warnings
from typing import Any

import torch
from torch import Tensor

from placewise._sim.core.call import Call
from placewise._sim.core.frames import user_stacklevel
from placewise._sim.core.registry import Registry

KERNELS = _kernel = Registry[Any]()

_SVD_DRIVERS = ("gesvd", "gesvdj", "gesvda")
_aten = torch.ops.aten


@_kernel("_linalg_svd")
def _svd(call: Call) -> Any:
    """The drivers differ in speed and precision alone."""
    if call["driver"] is None:
        return NotImplemented
    if call["driver"] not in _SVD_DRIVERS:
        raise RuntimeError(f"torch.linalg.svd: unknown svd driver {call['driver']}")
    return _aten._linalg_svd(call["A"], call["full_matrices"], call["compute_uv"])


@_kernel("linalg_lu_factor_ex")
def _factor(call: Call) -> Any:
    if call["pivot"]:
        return NotImplemented
    factors, pivots, info = _without_pivoting(call["A"])
    if call["check_errors"]:
        _aten._linalg_check_errors(info, "torch.linalg.lu_factor_ex", is_matrix=info.dim() == 0)
    return factors, pivots, info


@_kernel("linalg_lu")
def _lu(call: Call) -> Any:
    if call["pivot"]:
        return NotImplemented
    return torch.lu_unpack(*_without_pivoting(call["A"])[:2], unpack_pivots=False)


def _without_pivoting(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, info = torch.linalg.lu_factor_ex(matrix)  # for its checks and its layouts
    factors.copy_(matrix)
    info.zero_()
    for step in range(pivots.size(-1)):
        rest, pivot = slice(step + 1, None), factors[..., step, step]
        pivots[..., step] = step + 1
        info.masked_fill_((pivot == 0) & (info == 0), step + 1)
        factors[..., rest, step] /= pivot[..., None]
        factors[..., rest, rest] -= factors[..., rest, step, None] * factors[..., None, step, rest]
    return factors.masked_fill_(factors.isnan(), 0), pivots, info


@_kernel("linalg_lstsq")
def _least_squares(call: Call) -> Any:
    """CUDA has the `gels` driver alone, which takes full rank for granted."""
    matrix, targets = call["self"], call["b"]
    try:
        result = tuple(torch.linalg.lstsq(matrix, targets, driver="gels"))
    except torch.linalg.LinAlgError:  # A zero on the diagonal, which cuSOLVER divides by.
        eye = matrix.new_zeros(matrix.shape[-2:]).fill_diagonal_(1)
        singular = (torch.linalg.matrix_rank(matrix) < min(eye.shape))[..., None, None]
        result = tuple(torch.linalg.lstsq(eye.where(singular, matrix), targets, driver="gels"))
        rows = singular if result[0].dim() == matrix.dim() else singular[..., 0]
        result[0].masked_fill_(rows, torch.nan)
    if _lacks_rank(matrix):
        warnings.warn(
            "placewise: torch.linalg.lstsq was given a matrix without full rank. The CPU copes "
            "with that, but CUDA silently returns NaN, infinite or wrong values. Use "
            "torch.linalg.pinv(A) @ B, or solve on the CPU.",
            stacklevel=user_stacklevel(),
        )
    return result


def _lacks_rank(matrix: Tensor) -> bool:
    if matrix.is_meta or not matrix.numel() or not matrix.isfinite().all():
        return False
    rank = torch.linalg.matrix_rank(matrix, rtol=torch.finfo(matrix.dtype).eps)
    return bool((rank < min(matrix.shape[-2:])).any())
