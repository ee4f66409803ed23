"""Looking into containers, objects and functions, without running any code of theirs."""

import contextlib
import functools
import logging
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .calls import fields

LEAVES = (
    *(str, bytes, int, float, type, type(None), types.ModuleType),
    *(logging.Logger, unittest.TestCase),
)
SEQUENCES = (list, tuple, set, frozenset)


def members(holder: Any) -> Iterator[tuple[Any, Any, Callable[[Any], object] | None]]:
    """The key of each value that `holder` has, the value, and a way to replace it."""
    if isinstance(holder, dict):
        for key, value in list(dict.items(holder)):
            yield key, value, functools.partial(dict.__setitem__, holder, key)
    elif isinstance(holder, list):
        for key, value in enumerate(list.copy(holder)):
            yield key, value, functools.partial(list.__setitem__, holder, key)
    elif isinstance(holder, SEQUENCES):
        yield from ((key, value, None) for key, value in enumerate(holder))
    elif isinstance(holder, types.FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        for name in holder.__code__.co_names:
            if isinstance(value := holder.__globals__.get(name), torch.Tensor):
                yield name, value, None
        yield "__defaults__", holder.__defaults__, None
    kind: Any = type(holder)
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(holder), None
    if attributes := fields(holder):
        yield from members(attributes)


@functools.cache
def _slots(kind: type) -> list[tuple[str, Any]]:
    """With them, the parts of a `functools.partial` and of a bound method."""
    items = [item for base in kind.__mro__ for item in vars(base).items()]
    slots = [item for item in items if isinstance(item[1], types.MemberDescriptorType)]
    return [] if kind is types.FunctionType else slots


def tensors_of(result: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """Those in a call's result. Of a module, none: it is moved later."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, PackedSequence):
        yield result.data
    elif depth and not isinstance(result, (*LEAVES, nn.Module, torch.optim.Optimizer)):
        for _, value, _ in members(result):
            yield from tensors_of(value, depth - 1)
