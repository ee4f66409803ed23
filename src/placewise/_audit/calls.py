"""A call into the package, and what its arguments hold. No code of theirs is run to find out."""

import ast
import contextlib
import functools
import inspect
import itertools
import logging
import os
import re
import types
import typing
import unittest
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from placewise._sim.core.placement import PLAIN_TYPES

from . import meaning, source

LEAVES = (
    *(str, bytes, int, float, type, type(None), types.ModuleType),
    *(logging.Logger, unittest.TestCase),
)
SEQUENCES = (list, tuple, set, frozenset)
REGISTERED = ("_parameters", "_buffers", "_modules")
MODULES_OWN = frozenset(vars(nn.Module())) - {"training", *REGISTERED}
_CONTEXT = torch.autograd.function.FunctionCtx
_LARGEST_COPIED = 1 << 16  # elements, of which a container or a module counts as 100
_MOST_VALUES = 400  # that are looked at in one call's arguments
# Arguments that choose placement, or that would fetch, show or compile something.
_NOT_VARIED = re.compile(
    r"dev|cuda|gpu|cpu|mps|offload|host|pin_|location|pretrained|download|show|plot|compile|jit"
    r"|script|distributed|ddp|parallel|generator",
    re.IGNORECASE,
)


@dataclass
class Call:
    """`arguments` has each parameter by its name, `*args` and `**kwargs` as one each."""

    function: FunctionType
    arguments: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> "Call":
        code, variables = frame.f_code, frame.f_locals
        count = code.co_argcount + code.co_kwonlyargcount
        count += bool(code.co_flags & inspect.CO_VARARGS)
        count += bool(code.co_flags & inspect.CO_VARKEYWORDS)
        cells = [CellType(variables[n]) if n in variables else CellType() for n in code.co_freevars]
        function = FunctionType(code, frame.f_globals, closure=tuple(cells))
        arguments = {name: variables[name] for name in code.co_varnames[:count]}
        if code.co_flags & inspect.CO_VARKEYWORDS:  # The function may pop from it.
            arguments[code.co_varnames[count - 1]] = dict(arguments[code.co_varnames[count - 1]])
        if code.co_name == "__deepcopy__":  # The program's memo will hold the CPU's copies.
            arguments[code.co_varnames[1]] = {}
        return cls(function, arguments)

    @property
    def code(self) -> CodeType:
        return self.function.__code__

    @property
    def receiver(self) -> Any:
        """`self`, or whatever else comes first. A decorator's wrapper has it in `*args`."""
        return next(
            iter(self.arguments.values() if self.code.co_argcount else self.split()[0]), None
        )

    @property
    def inner_code(self) -> CodeType:
        """That of the function, or of the one that it is a decorator's wrapper of."""
        for cell in self.function.__closure__ or () if "<locals>" in self.code.co_qualname else ():
            if cell != CellType() and type(cell.cell_contents) is FunctionType:
                return cell.cell_contents.__code__
        return self.code

    @property
    def name(self) -> str:
        return self.inner_code.co_qualname

    @property
    def is_constructor(self) -> bool:
        return self.name.endswith(".__init__") and self.receiver is not None

    @property
    def is_of_a_module(self) -> bool:
        """Whether it is a method of a finished module, which a user moves even if it is empty."""
        return issubclass(type(self.receiver), nn.Module) and not self.is_constructor

    def split(self) -> tuple[list[Any], dict[str, Any]]:
        """The positional arguments, and the keywords."""
        code, items = self.code, list(self.arguments.items())
        named = code.co_argcount + code.co_kwonlyargcount
        args = [value for _, value in items[: code.co_argcount]]
        kwargs = dict(items[code.co_argcount : named])
        if code.co_flags & inspect.CO_VARARGS:
            args += items[named][1]
        if code.co_flags & inspect.CO_VARKEYWORDS:
            kwargs |= items[-1][1]
        return args, kwargs

    def named(self) -> dict[str, Any]:
        """The arguments by the names of `inner_code`."""
        args, kwargs = self.split()
        code = self.inner_code
        return dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs

    def changed(self, name: str, value: Any) -> "Call":
        """With another value for an argument of `inner_code`."""
        code, inner = self.code, self.inner_code
        names, positional = list(self.arguments), inner.co_varnames[: inner.co_argcount]
        at = positional.index(name) if name in positional else len(self.split()[0])
        if at < len(self.split()[0]):
            return self._with_positional(at, value)
        if name in self.arguments or not code.co_flags & inspect.CO_VARKEYWORDS:
            return Call(self.function, {**self.arguments, name: value})
        keywords = {**self.arguments[names[-1]], name: value}
        return Call(self.function, {**self.arguments, names[-1]: keywords})

    def _with_positional(self, at: int, value: Any) -> "Call":
        code = self.code
        if at < code.co_argcount:
            name = code.co_varnames[at]
        else:
            name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            rest, at = self.arguments[name], at - code.co_argcount
            value = (*rest[:at], value, *rest[at + 1 :])
        return Call(self.function, {**self.arguments, name: value})

    def with_receiver(self, receiver: Any) -> "Call":
        return self._with_positional(0, receiver)

    def variants(self) -> Iterator[tuple[str, Any]]:
        """Other values that its arguments could have: defaults, flags and the strings it names."""
        code, given = self.inner_code, self.named()
        function = source.function_of(code)
        tests = [it for it in ast.walk(function or ast.Pass()) if isinstance(it, ast.Compare)]
        for parameter, default in source.parameters(function):
            name, values = parameter.arg, list(self._literals(parameter.annotation))
            values += [default.value] if isinstance(default, ast.Constant) else []
            now = given.get(name, values[-1] if default and values else ...)
            for test in tests if type(now) is str else ():
                if getattr(test.left, "id", "") == name:
                    values += (it.value for it in ast.walk(test) if isinstance(it, ast.Constant))
            values += [not now] if type(now) is bool else []
            for value in dict.fromkeys(values) if not _NOT_VARIED.search(name) else ():
                is_other = type(value) is not type(now) or value != now
                is_choice = value is None or type(value) is bool or type(value) is str
                if is_choice and is_other and not _NOT_VARIED.search(str(value)):
                    yield name, value

    def _literals(self, annotation: ast.expr | None) -> Iterator[Any]:
        for node in ast.walk(annotation) if annotation else ():
            if isinstance(node, ast.Subscript) and "Literal" in source.names_in(node.value):
                yield from (it.value for it in ast.walk(node) if isinstance(it, ast.Constant))
            elif isinstance(node, ast.Name):
                alias = self.function.__globals__.get(node.id)
                yield from (
                    typing.get_args(alias) if typing.get_origin(alias) is typing.Literal else ()
                )

    def again(self) -> "Call":
        """For a second run: a constructor needs a new object."""
        if self.is_constructor:
            return self.with_receiver(blank(type(self.receiver)))
        return self

    def copied(self) -> "Call | None":
        """One that shares nothing with the program, if it has only small tensors and modules."""
        copies: dict[int, Any] = {}
        elements = 0

        def copy(value: Any) -> Any:
            nonlocal elements
            kind = type(value)
            if issubclass(kind, LEAVES) or kind in (torch.dtype, torch.device, torch.Size):
                return value
            if id(value) in copies:
                return copies[id(value)]
            elements += value.numel() if kind in PLAIN_TYPES else 100
            if elements > _LARGEST_COPIED:
                raise TypeError
            if kind in PLAIN_TYPES:
                new: Any = _copy_of_tensor(value)
            elif kind in SEQUENCES:
                new = kind(map(copy, value))
            elif kind in (dict, OrderedDict):
                new = kind({copy(key): copy(item) for key, item in value.items()})
            elif issubclass(kind, nn.Module) and not hasattr(kind, "__del__"):
                new = copies[id(value)] = blank(kind)
                fields(new).update(copy(fields(value)))
            else:
                raise TypeError
            return copies.setdefault(id(value), new)

        held = (type(value) for _, value in cells_of(self.function))
        if all(issubclass(kind, (*LEAVES, FunctionType)) for kind in held):
            with contextlib.suppress(TypeError, RuntimeError):
                return Call(self.function, copy(self.arguments))
        return None

    def run(self) -> Any:
        """Make the call again, by the way in that a user takes."""
        args, kwargs = self.split()
        receiver, name = self.receiver, self.code.co_name
        if name == "forward" and isinstance(receiver, nn.Module) and receiver._forward_pre_hooks:
            return receiver(*args[1:], **kwargs)  # The hooks may compute its weights.
        if name == "forward" and (function := self._autograd_function()):
            with torch.enable_grad():
                return function.apply(*args[isinstance(receiver, _CONTEXT) :], **kwargs)
        return self.function(*args, **kwargs)

    def _autograd_function(self) -> Any:
        if isinstance(self.receiver, _CONTEXT):
            return self.receiver._forward_cls  # type: ignore[attr-defined]
        owner = self.function.__globals__.get(self.code.co_qualname.partition(".")[0])
        is_one = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        return owner if is_one else None


def _copy_of_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if (
        fields(tensor)
        or tensor.layout != torch.strided
        or (tensor.is_leaf and tensor.grad is not None)
    ):
        raise TypeError
    new = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if type(tensor) is nn.Parameter:
        return nn.Parameter(new, tensor.requires_grad)
    return new if tensor.is_leaf else new.clone()


class Contents:
    """What a call's arguments hold, as far as a short look tells."""

    def __init__(self, call: Call) -> None:
        self.kinds: set[Hashable] = set()  # Each tends to decide a branch, or what a GPU refuses.
        self.plain: set[str] = set()  # the attributes that `.to()` would not reach
        self.is_movable = self.has_paths = False
        self.has_other_dtypes = False  # A GPU lacks some of their kernels.
        self._left = _MOST_VALUES
        for name, value in [*call.arguments.items(), *cells_of(call.function)]:
            self._add(name, value, 0)
        # The watcher does not see a branch that has operators and no call.
        code = call.inner_code
        for name, number in meaning.thresholds(code):
            if type(value := call.arguments.get(name)) in (int, float):
                self.kinds.add((name, number, value == number, value < number))  # type: ignore[operator]

    def _add(self, name: object, value: Any, depth: int) -> None:
        """The depth counts objects, so that it is 1 for an attribute of an argument."""
        kind: Any = type(value)
        self._left -= 1
        if self._left < 0 or is_device(name, value):
            self.is_movable = True
        elif issubclass(kind, torch.Tensor):
            self.is_movable = True
            self.has_other_dtypes |= value.dtype not in (torch.float32, torch.float64)
            self.kinds.add((name, kind.__name__, value.dtype, value.dim() == 0))
        elif kind is str:
            self.has_paths |= os.sep in value
            if depth < 2 and len(value) < 24 and value.replace("_", "").isalpha():
                self.kinds.add((name, value))
        elif hasattr(kind, "__fspath__"):
            self.has_paths = True
        elif value is None or kind is bool:
            self.kinds.add((name, value) if depth < 2 else None)
        elif issubclass(kind, LEAVES):
            self.kinds.add((name, kind.__name__) if not depth else None)
        elif issubclass(kind, tuple | list):
            base: Any = tuple if issubclass(kind, tuple) else list
            for item in itertools.islice(base.__iter__(value), 6):
                self._add(name, item, depth)
        elif issubclass(kind, dict):
            for key, item in itertools.islice(dict.items(value), 100):
                self.is_movable |= is_device(key, item)
                self._add(key if name == "kwargs" else name, item, depth)
        else:
            self._add_object(name, value, depth)

    def _add_object(self, name: object, value: Any, depth: int) -> None:
        kind = type(value)
        self.kinds.add((name, kind.__qualname__) if not depth else None)
        self.is_movable |= hasattr(kind, "__slots__") or depth > 8
        is_module = issubclass(kind, nn.Module)
        for key, item in list(fields(value).items())[:100] if depth <= 8 else ():
            if _is_left_behind(key, item):
                self.plain.add(key)
                self.kinds.add((kind.__qualname__, key))
            if not (is_module and key in MODULES_OWN):
                self._add(key, item, depth + 1)


def is_device(name: object, value: object) -> bool:
    """Whether a user who wants a GPU would change this argument, attribute or item."""
    if type(value) is torch.device:
        return value.type == "cpu"
    if value is None:
        return type(name) is str and name.strip("_") == "device"
    return type(value) is str and value in ("cpu", "cpu:0")


def blank(kind: Any) -> Any:
    """An object of this class whose constructor has not run."""
    makers = (vars(base).get("__new__") for base in kind.__mro__)
    return next(it for it in makers if isinstance(it, types.BuiltinFunctionType))(kind)


def pretends(value: object) -> bool:
    """Whether `isinstance` may take it for what it is not, as it does a mock with a `spec`."""
    return any("__class__" in vars(base) for base in type(value).__mro__[:-1])


def fields(value: object) -> dict[str, Any]:
    """An object's own attributes, without running any code of its class."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _is_left_behind(name: str, value: Any) -> bool:
    if name in REGISTERED:
        return False
    if type(value) in (list, tuple, dict):
        first = next(iter(value.values() if type(value) is dict else value), None)
        return issubclass(type(first), torch.Tensor | nn.Module)
    return issubclass(type(value), torch.Tensor) or is_device(name, value)


def cells_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():
            yield name, cell.cell_contents


def members(holder: Any) -> Iterator[tuple[Any, Any, Callable[[Any], object] | None]]:
    """The key of each value that `holder` has, the value, and a way to replace it."""
    kind: Any = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            yield key, value, functools.partial(dict.__setitem__, holder, key)
    elif issubclass(kind, list):
        for key, value in enumerate(list.copy(holder)):
            yield key, value, functools.partial(list.__setitem__, holder, key)
    elif issubclass(kind, SEQUENCES):
        yield from ((key, value, None) for key, value in enumerate(holder))
    elif kind is FunctionType:
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        for name in holder.__code__.co_names:
            if isinstance(value := holder.__globals__.get(name), torch.Tensor):
                yield name, value, None
        yield "__defaults__", holder.__defaults__, None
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
    if issubclass(type(result), torch.Tensor):
        yield result
    elif isinstance(result, PackedSequence):
        yield result.data
    elif depth and not isinstance(result, (*LEAVES, nn.Module, torch.optim.Optimizer)):
        for _, value, _ in members(result):
            yield from tensors_of(value, depth - 1)


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """A subclass may use the name `parameters` or `buffers` for something else."""
    return dict([*nn.Module.named_parameters(module), *nn.Module.named_buffers(module)])
