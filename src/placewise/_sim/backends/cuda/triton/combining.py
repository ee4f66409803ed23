"""Reductions and scans with a function of the kernel's own, a whole block at a time.

Triton's interpreter calls the function once for each element, which makes `tl.sort` take minutes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .memory import Array


class _BranchOnBlock(Exception):
    """The function has an `if`, so it needs its elements one by one."""


def _truth(tensor: Any) -> bool:
    if tensor.handle.data.size > 1:
        raise _BranchOnBlock
    return bool(tensor.handle.data.item())


def reduce(operation: Any, original: Any, tensors: Sequence[Any]) -> Any:
    """Combine neighbours, which keeps the order, until one is left. Sizes are powers of two."""
    axis, shape = operation.axis, tensors[0].handle.data.shape
    rows = [it.handle.data for it in tensors]
    rows = [it.ravel() if axis is None else np.moveaxis(it, axis, 0) for it in rows]
    try:
        while len(rows[0]) > 1:
            rows = _combined(operation, tensors, [r[::2] for r in rows], [r[1::2] for r in rows])
    except _BranchOnBlock:
        return original(operation, tensors)
    results = [row[0] for row in rows]
    if operation.keep_dims:
        axes = tuple(range(len(shape))) if axis is None else axis
        results = [np.expand_dims(result, axes) for result in results]
    return [operation.to_tensor(data, it.dtype) for data, it in zip(results, tensors, strict=True)]


def scan(operation: Any, original: Any, tensors: Sequence[Any]) -> Any:
    """Each round doubles the number of elements that a result covers."""
    rows = [np.moveaxis(it.handle.data, operation.axis, 0) for it in tensors]
    reach = 1
    try:
        while reach < len(rows[0]):
            joined = _combined(operation, tensors, [np.roll(r, reach, 0) for r in rows], rows)
            pairs = zip(rows, joined, strict=True)
            rows = [np.concatenate([old[:reach], new[reach:]]) for old, new in pairs]
            reach *= 2
    except _BranchOnBlock:
        return original(operation, tensors)
    results = (np.moveaxis(row, 0, operation.axis) for row in rows)
    return [operation.to_tensor(data, it.dtype) for data, it in zip(results, tensors, strict=True)]


def _combined(
    operation: Any, tensors: Sequence[Any], left: list[Array], right: list[Array]
) -> list[Array]:
    dtypes = [tensor.dtype for tensor in tensors]
    operands = map(operation.to_tensor, (data.ravel() for data in (*left, *right)), dtypes * 2)
    before, tl.tensor.__bool__ = tl.tensor.__bool__, _truth
    try:
        results = operation.combine_fn.fn(*operands)
    finally:
        tl.tensor.__bool__ = before
    results = results if isinstance(results, tuple | tl.tuple) else [results]
    semantic, like = interpreter.interpreter_semantic, left[0]
    return [
        np.resize(semantic.cast(semantic.to_tensor(result), dtype).handle.data, like.shape)
        for result, dtype in zip(results, dtypes, strict=True)
    ]
