"""The floats that NumPy lacks, which Triton's interpreter holds as their bits."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

_IN_TORCH = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_SIGNED = {1: (np.int8, torch.int8), 2: (np.int16, torch.int16)}


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _IN_TORCH


def widened(value: Any) -> Any:
    """A handle of such a type as one of float32. Any other value is returned as it is."""
    if not isinstance(value, TensorHandle) or not is_narrow(value.dtype):
        return value
    bits = np.array(value.data).view(_SIGNED[value.data.itemsize][0])
    numbers = torch.from_numpy(bits).view(_IN_TORCH[value.dtype.scalar.name]).float()
    return TensorHandle(numbers.numpy(), tl.float32)


def converted(data: Any, dtype: Any, toward_zero: bool = False) -> Any:
    """A handle of `dtype` for an array of numbers."""
    dtype = dtype.scalar
    if not is_narrow(dtype):
        return TensorHandle(np.asarray(data).astype(_get_np_dtype(dtype)), dtype)
    kind = _IN_TORCH[dtype.name]
    numbers = torch.from_numpy(np.array(data, np.float32))
    if kind.itemsize == 1:  # The GPU's conversion is `cvt.satfinite`.
        numbers = numbers.clamp(torch.finfo(kind).min, torch.finfo(kind).max)
    nearest = numbers.to(kind)
    bits = nearest.view(_SIGNED[kind.itemsize][1])
    if toward_zero:
        bits = bits - (nearest.float().abs() > numbers.abs()).to(bits.dtype)
    return TensorHandle(bits.numpy().view(_get_np_dtype(dtype)), dtype)
