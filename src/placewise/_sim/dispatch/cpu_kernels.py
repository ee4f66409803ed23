"""Running an operator as a GPU would: refusing what CUDA lacks, supplying what the CPU does."""

import functools
import warnings
import weakref
from typing import Any

import torch

from placewise._sim.backends.cuda.rules import kernels as rules
from placewise._sim.core.call import Call, Refusal
from placewise._sim.core.machine import not_simulated
from placewise._sim.core.placement import tensors_in
from placewise._sim.core.refusal import refuse
from placewise._sim.core.schema import rows
from placewise._sim.core.torch_private import C, has_kernel

# The CPU's half-precision kernels for these are up to 30 times slower than its float32 ones.
_HEAVY = frozenset(
    """
    mm addmm addbmm bmm baddbmm mv addmv convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    """.split()
)
HEAVY_FUNCTIONS = frozenset({*rules.PRODUCTS, "scaled_dot_product_attention"})
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
    torch.bool: torch.int64,
    **dict.fromkeys(rules.INTEGERS, torch.float64),
}


def check(call: Call, tensors: list[torch.Tensor]) -> None:
    refuse(rules.missing_kernel(call, tensors))
    if C._get_deterministic_algorithms() and (kernel := rules.nondeterministic_kernel(call)):
        _alert(kernel, call)


def _alert(kernel: str, call: Call) -> None:
    """`alertNotDeterministic` in ATen/Context.cpp."""
    start = (
        f"{kernel} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True"
    )
    end = (
        "file an issue at https://github.com/pytorch/pytorch/issues to help us prioritize adding "
        "deterministic support for this operation."
    )
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(f"{start}, warn_only=True)'. You can {end}", stacklevel=3)
        return
    message = (
        f"{start})'. You can turn off determinism just for this operation, or you can use the "
        f"'warn_only=True' option, if that's acceptable for your application. You can also {end}"
    )
    refuse(Refusal(message, call.operands(), misplaced=False))


def run(call: Call, tensors: list[torch.Tensor]) -> Any:
    """Run one of torch's own operators. This is below autograd, which saves the narrow tensors."""
    signature = call.signature
    if "out_dtype" in signature.positions and signature.name in _HEAVY:
        return _with_out_dtype(call)
    if signature.name in _HEAVY and not signature.outputs and tensors[0].dtype in rules.HALVES:
        dtype = tensors[0].dtype
        is_attention = signature.name.startswith("_scaled")  # whose logsumexp is float32 anyway
        if is_attention or all(t.dtype == dtype and t.layout == torch.strided for t in tensors):
            result = signature.operator(*_cast(call.args, dtype), **_cast(call.kwargs, dtype))
            if is_attention and not signature.name.endswith("backward"):
                return result[0].to(dtype), result[1]
            return _cast(result, torch.float32, dtype)
    return invoke(call)


def invoke(call: Call) -> Any:
    """A mode gets a number that C++ wrapped in a tensor as a number, which few operators take."""
    signature = call.signature
    try:
        return signature.operator(*call.args, **call.kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    args = [
        torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        if name in signature.checked and isinstance(value, int | float | complex)
        else value
        for name, value in zip(signature.positions, call.args, strict=False)
    ]
    return signature.operator(*args, **call.kwargs)


def _with_out_dtype(call: Call) -> torch.Tensor:
    """The matrix products that only CUDA can accumulate into a wider result."""
    options = {name: value for name, value in call.kwargs.items() if name != "out"}
    matrices = [matrix.float() for matrix in tensors_in(call.args)]
    result: torch.Tensor = getattr(torch, call.signature.name)(*matrices, **options)
    out = call["out"]
    return result.to(call["out_dtype"]) if out is None else out.resize_(result.shape).copy_(result)


def run_extension(call: Call) -> Any:
    """Run an extension's operator, by its CUDA kernel if that is written in Python."""
    operator = call.signature.operator
    key = "CPU"
    if has_kernel(operator, "CUDA"):
        if f"{operator.name()}/CUDA" in {n.replace("/", "::", 1) for n in torch.library._impls}:
            key = "CUDA"
        elif not (has_kernel(operator, "CPU") or call.signature.composite):
            raise not_simulated(f"{operator.name()}, a compiled CUDA kernel")
    # Unlike a plain call, this does not pop the function mode, which thus sees inside the kernel.
    keys = C.DispatchKeySet(getattr(C.DispatchKey, key))
    return operator.redispatch(keys, *call.args, **call.kwargs)


def _cast(value: Any, old: torch.dtype, new: torch.dtype | None = None) -> Any:
    """`value` with its tensors of dtype `old` as `new`, by default the wider type."""
    if isinstance(value, torch.Tensor):
        return value.to(new or _WIDER[old]) if value.dtype == old else value
    if isinstance(value, dict):
        return {key: _cast(item, old, new) for key, item in value.items()}
    if isinstance(value, tuple | list) and tensors_in(value):
        return type(value)([_cast(item, old, new) for item in value])
    return (new or _WIDER[old]) if value is old else value


class _HalfGraph:
    """Lives as long as an autograd graph whose backward has heavy half-precision operators."""


# With no callbacks, in which Ctrl-C would be lost.
_half_graphs: list[weakref.ref[_HalfGraph]] = []


def note_half_graph(result: Any) -> None:
    for tensor in tensors_in([result]):
        if tensor.dtype in rules.HALVES and tensor.grad_fn is not None:
            node: Any = tensor.grad_fn
            if len(_half_graphs) % 256 == 255:
                _forget_dead_graphs()
            _half_graphs.append(weakref.ref(node.metadata.setdefault("placewise", _HalfGraph())))


def _forget_dead_graphs() -> None:
    _half_graphs[:] = [graph for graph in _half_graphs if graph() is not None]


def backward_needs_exact_path() -> bool:
    _forget_dead_graphs()
    return bool(_half_graphs) or C._get_deterministic_algorithms()


def cpu_lacks_kernel(error: Exception) -> bool:
    phrases = (
        " not implemented for '",
        "from the 'CPU' backend",
        "on CPU does not",
        "supported on CPU",
    )
    return any(phrase in str(error) for phrase in phrases)


def make_up_for(error: Exception, name: str, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call that failed for want of a CPU kernel, if CUDA has one; else `None`."""
    if hasattr(error, "__notes__"):  # It is CUDA's refusal, not the CPU's.
        return None
    if "from the 'CPU' backend" in str(error):
        overload = str(error).split("'")[1].removeprefix("aten::")
        if overload in rows() and rows()[overload].kind not in ("cpu", "composite", ""):
            raise not_simulated(f"aten::{overload}, which has a kernel for CUDA alone") from None
        return None
    tensors = tensors_in((*args, *kwargs.values()))
    allowed = rules.CUDA_ONLY_DTYPES.get(name.removesuffix("_"), frozenset()) | {torch.complex32}
    dtypes = (*(tensor.dtype for tensor in tensors), kwargs.get("dtype"))
    dtype = next((dtype for dtype in dtypes if dtype in allowed), None)
    if dtype is None:
        return None
    out = kwargs.get("out", tensors[0] if name.endswith("_") and name[-2] != "_" else None)
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    if name in ("_softmax", "_log_softmax"):  # with `half_to_float`
        return call(args[0].float(), args[1], False)
    if name in ("nansum", "nanmean"):
        call = functools.partial(_complex_nansum, name)
    if dtype not in _WIDER:
        return call(*args, **rest)
    result = call(*_cast(args, dtype), **_cast(rest, dtype))
    if not (name == "trace" and dtype == torch.bool):  # a sum, and so int64
        result = _cast(result, _WIDER[dtype], dtype)
    if dtype == torch.complex32:
        result = _cast(result, torch.float32, torch.float16)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _complex_nansum(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    present = ~args[0].isnan()
    dim, keepdim = (*args[1:], None, None)[:2]
    over = {"dim": kwargs.get("dim", dim), "keepdim": bool(kwargs.get("keepdim", keepdim))}
    total: torch.Tensor = args[0].where(present, 0).sum(**over, dtype=kwargs.get("dtype"))
    return total if name == "nansum" else total / present.sum(**over)
