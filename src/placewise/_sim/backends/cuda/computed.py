"""Values for the calls that CUDA has a kernel for, and the CPU has not."""

import functools
from typing import Any

import torch

from placewise._sim.core.backend import Failure
from placewise._sim.core.call import Call
from placewise._sim.core.dtypes import INTEGERS
from placewise._sim.core.machine import not_simulated
from placewise._sim.core.placement import HOST, placement_of, tensors_in
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.dispatch.calls import run
from placewise._sim.dispatch.cpu_kernels import recast

from .rules import kernels as rules
from .rules.table import rows

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
    torch.bool: torch.int64,
    **dict.fromkeys(INTEGERS, torch.float64),
}


handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


def compute(call: Call) -> Any:
    if "out_dtype" in call.signature.positions and call.signature.name in _PRODUCTS:
        return _with_out_dtype(call)
    return NotImplemented


def _with_out_dtype(call: Call) -> torch.Tensor:
    """The matrix products that only CUDA can accumulate into a wider result."""
    options = {name: value for name, value in call.kwargs.items() if name != "out"}
    matrices = [matrix.float() for matrix in tensors_in(call.args)]
    result: torch.Tensor = getattr(torch, call.signature.name)(*matrices, **options)
    out = call["out"]
    return result.to(call["out_dtype"]) if out is None else out.resize_(result.shape).copy_(result)


@handles("_fused_dropout")
def _fused_dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """CUDA's older dropout kernel, which takes the probability of keeping."""
    if kwargs or len(args) != 2 or placement_of(args[0]).index == HOST:
        return run(func, args, kwargs)
    result, mask = run(torch.native_dropout, (args[0], 1 - args[1], True), {})
    return result, mask.view(torch.uint8)


def _cpu_lacks_kernel(error: Exception) -> bool:
    phrases = (
        " not implemented for '",
        "from the 'CPU' backend",
        "on CPU does not",
        "supported on CPU",
    )
    return any(phrase in str(error) for phrase in phrases)


def after_failure(failure: Failure) -> Any:
    """The result of a call that failed for want of a CPU kernel, if CUDA has one."""
    error, name, args, kwargs, call = failure
    if not isinstance(error, RuntimeError) or not _cpu_lacks_kernel(error):
        return NotImplemented
    if "from the 'CPU' backend" in str(error):
        overload = str(error).split("'")[1].removeprefix("aten::")
        if overload in rows() and rows()[overload].kind not in ("cpu", "composite", ""):
            raise not_simulated(f"aten::{overload}, which has a kernel for CUDA alone") from None
        return NotImplemented
    tensors = tensors_in((*args, *kwargs.values()))
    allowed = rules.CUDA_ONLY_DTYPES.get(name.removesuffix("_"), frozenset()) | {torch.complex32}
    dtypes = (*(tensor.dtype for tensor in tensors), kwargs.get("dtype"))
    dtype = next((dtype for dtype in dtypes if dtype in allowed), None)
    if dtype is None:
        return NotImplemented
    out = kwargs.get("out", tensors[0] if name.endswith("_") and name[-2] != "_" else None)
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    if name in ("_softmax", "_log_softmax"):  # with `half_to_float`
        return call(args[0].float(), args[1], False)
    if name in ("nansum", "nanmean"):
        call = functools.partial(_complex_nansum, name)
    if dtype not in _WIDER:
        return call(*args, **rest)
    result = call(*recast(args, dtype, _WIDER[dtype]), **recast(rest, dtype, _WIDER[dtype]))
    if not (name == "trace" and dtype == torch.bool):  # a sum, and so int64
        result = recast(result, _WIDER[dtype], dtype)
    if dtype == torch.complex32:
        result = recast(result, torch.float32, torch.float16)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _complex_nansum(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    present = ~args[0].isnan()
    dim, keepdim = (*args[1:], None, None)[:2]
    over = {"dim": kwargs.get("dim", dim), "keepdim": bool(kwargs.get("keepdim", keepdim))}
    total: torch.Tensor = args[0].where(present, 0).sum(**over, dtype=kwargs.get("dtype"))
    return total if name == "nansum" else total / present.sum(**over)
