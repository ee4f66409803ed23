"""Triton's interpreter, with its memory checked and its narrow floats computed as numbers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from placewise._sim.backends.cuda.errors import cuda_error
from placewise._sim.core.machine import not_simulated

from . import libdevice
from .memory import ADDRESS, Memory
from .numbers import converted, is_narrow, widened

_Method = Callable[..., Any]


def _in_float32(method: _Method) -> _Method:
    """The method, for narrow floats too: on their values, with one rounding of the result."""

    @functools.wraps(method)
    def compute(self: Any, *args: Any) -> Any:
        result = method(self, *map(widened, args))
        if result.data.dtype == bool:  # The interpreter gives a comparison its operands' type.
            return TensorHandle(result.data, tl.int1)
        last = next(arg for arg in reversed(args) if isinstance(arg, TensorHandle))
        return converted(result.data, last.dtype) if is_narrow(last.dtype) else result

    return compute


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, memory: Memory, debug: bool) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, debug=debug, sanitize_overflow=debug)
        self.semantic = TritonSemantic(self)
        self._memory = memory

    binary_op = _in_float32(InterpreterBuilder.binary_op)
    unary_op = _in_float32(InterpreterBuilder.unary_op)
    create_clampf = _in_float32(InterpreterBuilder.create_clampf)
    create_dot = _in_float32(InterpreterBuilder.create_dot)
    create_fma = _in_float32(InterpreterBuilder.create_fma)

    def scalar(self, value: Any, dtype: Any) -> Any:
        if dtype.is_ptr():
            return TensorHandle(np.array([value], np.uint64), dtype)
        return converted([value], dtype)

    def get_bf16(self, value: float) -> Any:
        return self.scalar(value, tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return converted(widened(source).data, dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        source = widened(source)
        toward_zero = rounding == ir.ROUNDING_MODE.RTZ
        standard = source.dtype.is_standard_floating() and dtype.scalar.is_standard_floating()
        if is_narrow(dtype) or (standard and not toward_zero):
            return converted(source.data, dtype, toward_zero)
        return super().create_fp_to_fp(source, dtype, rounding)

    def create_ptr_to_int(self, pointers: Any, dtype: Any) -> Any:
        return self.create_bitcast(TensorHandle(pointers.data & ADDRESS, pointers.dtype), dtype)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Any], dtype: Any, is_pure: bool
    ) -> Any:
        return converted(libdevice.call(symbol, [arg.data for arg in args]), dtype)

    def create_inline_asm(self, *_: Any) -> Any:
        raise not_simulated("inline assembly in a Triton kernel")

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            note = f"placewise: an assertion of Triton's program {self.grid_idx} failed: {message}"
            raise cuda_error("device-side assert triggered", note)

    def create_assume(self, condition: Any) -> None:
        """It is a hint to the compiler, which a GPU never checks."""

    def _checked(self, pointers: Any, mask: Any, writing: bool) -> Any:
        dtype = _get_np_dtype(pointers.get_element_ty())
        addresses = self._memory.checked(pointers.data, np.asarray(mask), dtype, writing)
        return TensorHandle(addresses, pointers.dtype)

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        checked = self._checked(pointers, mask.data, writing=False)
        result = super().create_masked_load(checked, mask, *args, **kwargs)
        if args[-1] is True:  # volatile
            self._memory.polled(pointers.data, result.data)
        return result

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        checked = self._checked(pointers, mask.data, writing=True)
        return super().create_masked_store(checked, value, mask, *args)

    def create_atomic_cas(self, pointers: Any, *args: Any) -> Any:
        result = super().create_atomic_cas(self._checked(pointers, True, writing=True), *args)
        self._memory.polled(pointers.data, result.data)
        return result

    def create_atomic_rmw(self, kind: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        checked = self._checked(pointers, mask.data, writing=True)
        if is_narrow(value.dtype):
            return self._add_one_by_one(checked, value, mask)
        result = super().create_atomic_rmw(kind, checked, value, mask, *args)
        if value.dtype.is_int():
            self._memory.polled(pointers.data, result.data)
        return result

    def _add_one_by_one(self, pointers: Any, value: Any, mask: Any) -> Any:
        """bfloat16's only atomic is the sum. Lanes with one address take turns."""
        before = np.zeros(pointers.data.shape, value.data.dtype)
        waiting = np.broadcast_to(mask.data, before.shape).copy()
        while waiting.any():
            turn = np.zeros_like(waiting)
            firsts = np.unique(pointers.data[waiting], return_index=True)[1]
            turn.flat[np.flatnonzero(waiting)[firsts]] = True
            old = TensorHandle(native.load(pointers.data, turn, before, before.dtype), value.dtype)
            native.store(pointers.data, self.create_fadd(old, value).data, turn)
            before[turn] = old.data[turn]
            waiting &= ~turn
        return TensorHandle(before, value.dtype)
