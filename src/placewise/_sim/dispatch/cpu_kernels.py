"""The rows that an operator meets, and computing its values with the CPU's kernels."""

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from placewise._sim.core.backend import Backend, Row
from placewise._sim.core.call import Call
from placewise._sim.core.machine import current, not_simulated
from placewise._sim.core.placement import PLAIN_TYPES, tensors_in
from placewise._sim.core.schema import HALVES, INTEGERS, Signature, signature_of
from placewise._sim.core.torch_private import C, Operator, has_kernel, undispatched

from . import rng

# The CPU's half-precision kernels for these are up to 30 times slower than its float32 ones.
_SLOW_IN_HALF = frozenset(
    """
    mm addmm addbmm bmm baddbmm mv addmv convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    """.split()
)
_WIDER = {
    **dict.fromkeys(HALVES, torch.float32),
    **dict.fromkeys((*INTEGERS, torch.bool), torch.float64),
    torch.complex32: torch.complex64,
}


class Traits(NamedTuple):
    """What the exact path asks of an operator, worked out once for each back end."""

    signature: Signature
    rows: tuple[Row, ...]  # the back end's, and then those that any GPU has
    by_parts: bool
    may_wait: bool


# By the id of an operator, which is quicker to hash. Its entry keeps it alive.
_traits: dict[str, dict[int, Traits]] = collections.defaultdict(dict)


def traits_of(operator: Operator, backend: Backend) -> Traits:
    known = _traits[backend.device_type]
    if (traits := known.get(id(operator))) is None:
        signature = signature_of(operator)
        rows = list(backend.rows(signature))
        if signature.name in _SLOW_IN_HALF and not signature.outputs:
            rows.append(Row(HALVES, compute=_in_float32, backward=True))
        if signature.random:
            rows.append(Row(when=rng.draws))
        may_wait = signature.extension or backend.needs(signature.name).waits
        traits = Traits(signature, tuple(rows), backend.is_run_by_parts(signature), may_wait)
        known[id(operator)] = traits
    return traits


def rows_met(call: Call, tensors: list[torch.Tensor], rows: Sequence[Row] = ()) -> Sequence[Row]:
    """`rows` are its operator's, if they are at hand."""
    dtypes, met = {call.kwargs.get("dtype")}, []
    for tensor in tensors:
        dtypes.add(tensor.dtype)
    for row in rows or traits_of(call.signature.operator, current().backend).rows:
        applies = row.dtypes is None or not dtypes.isdisjoint(row.dtypes)
        if applies and (not row.setting or row.setting()) and (not row.when or row.when(call)):
            met.append(row)
    return met


def run(call: Call, tensors: list[torch.Tensor], rows: Sequence[Row] | None = None) -> Any:
    """Run one of torch's own operators. This is below autograd, which saves the given tensors."""
    rows = rows_met(call, tensors) if rows is None else rows
    generator = call.signature.random and rng.draws(call) and rng.generator_of(call)
    if isinstance(generator, rng.GpuGenerator):  # A run that keeps going may bring the CPU's.
        return generator.draw(call, lambda: _compute(call, rows))
    return _compute(call, rows)


def _compute(call: Call, rows: Sequence[Row]) -> Any:
    for row in rows:
        if row.compute and (result := row.compute(call)) is not NotImplemented:
            return result
    return invoke(call)


def invoke(call: Call) -> Any:
    """A mode gets a number that C++ wrapped in a tensor as a number, which few operators take."""
    signature = call.signature
    try:
        return signature.operator._op(*call.args, **call.kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):  # Then no kernel has run.
            raise
    args = [
        torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        if name in signature.checked and isinstance(value, int | float | complex)
        else value
        for name, value in zip(signature.positions, call.args, strict=False)
    ]
    return signature.operator(*args, **call.kwargs)


def run_extension(call: Call) -> Any:
    """Run an extension's operator, by its GPU kernel if that is written in Python."""
    operator = call.signature.operator
    key, gpu = "CPU", current().backend.dispatch_key
    if has_kernel(operator, gpu):
        if f"{operator.name().replace('::', '/', 1)}/{gpu}" in torch.library._impls:
            key = gpu
        elif not (has_kernel(operator, "CPU") or call.signature.composite):
            raise not_simulated(f"{operator.name()}, a compiled {gpu} kernel")
    # Unlike a plain call, this does not pop the function mode, which thus sees inside the kernel.
    keys = C.DispatchKeySet(getattr(C.DispatchKey, key))
    return operator.redispatch(keys, *call.args, **call.kwargs)


def have_values(tensors: Iterable[Any]) -> bool:
    """Whether these are dense tensors whose values the simulation computes."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided:
            return False
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return False
    return current().options.values


def correcting(correct: Callable[[Call, torch.Tensor, Any], None]) -> Callable[[Call], Any]:
    """A row's `compute` that lets the CPU's kernel check the call, and then changes its results.

    `correct` takes the call, its first argument as it was, and the results. A dispatch mode of the
    program's sees only the operator itself.
    """

    def compute(call: Call) -> Any:
        given = call.args[0]
        if not have_values([given, *tensors_in(call.args[1:])]):
            return NotImplemented
        with undispatched():
            given = given.clone() if call.signature.outputs else given
        result = invoke(call)
        if have_values(tensors_in([result])):
            with undispatched():
                correct(call, given, result)
        return result

    return compute


@contextmanager
def without_onednn(wanted: bool) -> Iterator[None]:
    """The switch is the whole process's, so it is touched only if that is wanted."""
    switches = wanted and C._get_mkldnn_enabled()
    try:
        if switches:
            C._set_mkldnn_enabled(False)
        yield
    finally:
        if switches:
            C._set_mkldnn_enabled(True)


# Computing in a wider dtype, where the CPU's kernel lacks a dtype or is slow in it.


def recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """`value` with `new` for `old`: in its tensors, and where it names the dtype."""
    if type(value) in (tuple, list):
        return type(value)([recast(item, old, new) for item in value])
    if type(value) is dict:
        return {name: recast(item, old, new) for name, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.to(new) if value.dtype == old else value
    return new if value is old else value


def lacking_on_cpu(dtypes: frozenset[torch.dtype], **conditions: Any) -> Row:
    """The row for dtypes that a GPU's kernel has, and that the CPU's may lack."""

    def compute(call: Call) -> Any:
        given = [*(t.dtype for t in tensors_in(call.args)), call.kwargs.get("dtype")]
        dtype = next((dtype for dtype in given if dtype in dtypes), None)
        if dtype is None:
            return invoke(call)
        if call.signature.outputs:  # The CPU's kernel might raise when it has written a part.
            return _widened(call, dtype)
        try:
            return invoke(call)
        except RuntimeError:
            pass
        return _widened(call, dtype)

    return Row(dtypes, compute=compute, backward=True, **conditions)


def _widened(call: Call, dtype: torch.dtype) -> Any:
    wider, names = _WIDER[dtype], call.signature.outputs
    args, kwargs = recast((call.args, call.kwargs), dtype, wider)
    wide = Call(call.signature, args, kwargs, call.index)
    result = invoke(wide)
    if names:
        outs = [store(call[name], wide[name]) for name in names]
        written = {id(wide[name]): out for name, out in zip(names, outs, strict=True)}
        if type(result) is tuple:
            return tuple(written.get(id(it), recast(it, wider, dtype)) for it in result)
        return written[id(result)] if id(result) in written else recast(result, wider, dtype)
    if (call.signature.name, dtype) == ("trace", torch.bool):  # A sum of booleans is int64.
        return result.long()
    result = recast(result, wider, dtype)
    return recast(result, torch.float32, torch.float16) if dtype.is_complex else result


def store(out: Any, value: Any) -> Any:
    """Write a result to an argument that is `out=` or changed in place."""
    for target, source in zip(tensors_in([out]), tensors_in([value]), strict=True):
        if target is not source:
            (target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)
    return out


def _in_float32(call: Call) -> Any:
    tensors = tensors_in(call.args)
    dtype, name = tensors[0].dtype, call.signature.name
    if dtype not in HALVES or not current().options.values:
        return NotImplemented
    if name.endswith("_for_cpu"):  # Attention's logsumexp is float32 anyway.
        args, kwargs = recast((call.args, call.kwargs), dtype, torch.float32)
        output, logsumexp = call.signature.operator(*args, **kwargs)
        return output.to(dtype), logsumexp
    alike = all(t.dtype == dtype and t.layout == torch.strided for t in tensors)
    return _widened(call, dtype) if alike or name.startswith("_scaled") else NotImplemented


# Backward runs without the dispatch mode, unless a graph is alive that needs it.


class _GraphMark:
    """Lives as long as the autograd graph of a call that met a row for `backward`."""


# A mark leaves by a C function, since Ctrl-C would be lost in a callback of Python's.
_marks: set[weakref.ref[_GraphMark]] = set()


def watch_backward_of(result: Any) -> None:
    for tensor in tensors_in([result]):
        if (node := tensor.grad_fn) is not None:
            metadata: Any = node.metadata
            _marks.add(weakref.ref(metadata.setdefault("placewise", _GraphMark()), _marks.discard))


def backward_needs_exact_path(roots: Sequence[Any] = ()) -> bool:
    """The CPU cannot even sum complex32 gradients."""
    if current().backend.checks_backward or _marks or C._get_deterministic_algorithms():
        return True
    return any(root.dtype == torch.complex32 for root in tensors_in(roots))
