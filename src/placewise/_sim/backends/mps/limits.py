"""What MPS refuses within its own kernels. Paths are under aten/src/ATen in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from placewise._sim.core.call import Call, Refusal, operands_of
from placewise._sim.core.type_names import scalar_type_name

from .fallback import no_kernel_for
from .table import fails_on_a_mac

_DOUBLES = (torch.float64, torch.complex128)
_MOST_DIMENSIONS = 16
_NO_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)


def check_result(result: torch.Tensor, given: list[torch.Tensor]) -> Refusal | None:
    """`empty_mps` in mps/EmptyTensor.cpp. A run that keeps going hears of each tensor once."""
    if result.dtype in _DOUBLES and not any(tensor.dtype in _DOUBLES for tensor in given):
        narrow = "complex64" if result.is_complex() else "float32"
        fix = f"use {narrow} on MPS: cast before the move, or do this step on the CPU"
        return Refusal(_NO_FLOAT64, operands_of("result", result), TypeError, fix)
    if result.is_quantized and not any(tensor.is_quantized for tensor in given):
        return no_kernel_for("aten::empty_quantized", "QuantizedMPS", operands_of("result", result))
    if result.dim() > _MOST_DIMENSIONS and not result._is_view():
        message = f"MPS supports tensors with dimensions <= 16, but got {result.dim()}."
        return Refusal(message, operands_of("result", result), fix="merge some of its dimensions")
    return None


class _Limit(NamedTuple):
    """It holds while the installed torch expects `test`, an OpInfo, to fail with the dtype."""

    test: str
    complaint: Callable[[Call, torch.Tensor], str]  # "" for a call that is within it
    fix: str


def _floats(test: str, message: str) -> _Limit:
    def complaint(call: Call, first: torch.Tensor) -> str:
        return "" if first.is_floating_point() or first.is_complex() else message

    return _Limit(test, complaint, "cast the input to float32")


def _reals(test: str, message: str) -> _Limit:
    def complaint(call: Call, first: torch.Tensor) -> str:
        return message if first.is_complex() else ""

    return _Limit(test, complaint, "do this step on the CPU")


def _uneven_pool(call: Call, first: torch.Tensor) -> str:
    """`set_kernel_params` in native/mps/operations/AdaptivePooling.mm."""
    sizes = list(zip(first.shape[-2:], call["output_size"], strict=False))
    if len(sizes) != 2 or not all(map(all, sizes)):
        return ""
    shrinks = all(given >= wanted for given, wanted in sizes)
    if not shrinks and any(given > wanted for given, wanted in sizes):
        return (
            "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or "
            "lesser than output height and width"
        )
    if "max" in call.signature.name or not any(max(pair) % min(pair) for pair in sizes):
        return ""
    larger, smaller = ("input", "output") if shrinks else ("output", "input")
    return (
        f"Adaptive pool MPS: {larger} sizes must be divisible by {smaller} sizes. Non-divisible "
        "input sizes are not implemented on MPS device yet. For now, you can manually transfer "
        "tensor to cpu in this case. Please refer to [this issue]"
        "(https://github.com/pytorch/pytorch/issues/96056)"
    )


_POOL = _Limit(
    "nn.functional.adaptive_avg_pool2d",
    _uneven_pool,
    "choose sizes that divide each other, or pool on the CPU",
)
# By aten operator. The messages are those that torch's OpInfos quote beside their skips for MPS.
LIMITS = {
    **dict.fromkeys(("_adaptive_avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d"), _POOL),
    "convolution": _floats(
        "nn.functional.conv2d", "Convolution is supported only for Floating types"
    ),
    "linalg_lu_factor_ex": _reals(
        "linalg.lu_factor_ex", "linalg.lu_factor(): MPS doesn't support complex types."
    ),
    "_linalg_det": _reals("linalg.det", "linalg.lu_factor(): MPS doesn't support complex types."),
    "_linalg_slogdet": _reals(
        "linalg.slogdet", "linalg.lu_factor(): MPS doesn't support complex types."
    ),
    "_linalg_solve_ex": _reals("linalg.solve", "linalg.lu_factor(): MPS only supports floats."),
    "linalg_inv_ex": _reals("linalg.inv", "linalg_inv: not supported for complex types yet!"),
    "linalg_solve_triangular": _reals(
        "linalg.solve_triangular", "linalg.solve.triangular(); Only float is supported!"
    ),
}


def check_kernel(call: Call, tensors: list[torch.Tensor]) -> Refusal | None:
    if call.signature.namespace != "aten" or not tensors:
        return None
    limit, first = LIMITS.get(call.signature.name), tensors[0]
    if limit and fails_on_a_mac(limit.test, first.dtype) and (said := limit.complaint(call, first)):
        return Refusal(said, call.operands(), fix=limit.fix)
    return _float8_cast(call, first) if call.signature.name == "_to_copy" else None


def _float8_cast(call: Call, tensor: torch.Tensor) -> Refusal | None:
    """`getMPSDataType` in native/mps/OperationUtils.mm. Moving the bytes as they are is allowed."""
    dtypes = {tensor.dtype, call["dtype"] or tensor.dtype}
    float8 = next((it for it in dtypes if it.is_floating_point and it.itemsize == 1), None)
    if float8 is None or len(dtypes) == 1:
        return None
    message = (
        f"Trying to convert {scalar_type_name(float8)} to the MPS backend but it does not have "
        "support for that dtype."
    )
    return Refusal(message, call.operands(), TypeError, "cast to and from float8 on the CPU")
