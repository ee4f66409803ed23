"""What a package holds outside its objects: tensors made at import, and functions' caches."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from placewise._sim.core.frames import Line

from . import source
from .package import Packages

_CACHED = type(functools.cache(int))


class ImportTime:
    def __init__(self, packages: Packages) -> None:
        self.caches: list[Any] = []
        self.names: set[str] = set()  # of the constants
        self._packages = packages
        self._constants: list[tuple[Any, str, Line]] = []  # a module or class, a name, its line
        self._defaults: list[tuple[torch.Tensor, Line, str]] = []
        self._seen: set[str] = set()
        self._modules_before = 0

    def update(self) -> None:
        """Look at the modules that are new."""
        if len(sys.modules) == self._modules_before:
            return
        self._modules_before = len(sys.modules)
        for module in self._packages.modules():
            if module.__name__ not in self._seen and (file := vars(module).get("__file__")):
                self._seen.add(module.__name__)
                self._scan(module, file)

    def _scan(self, module: Any, file: str) -> None:
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        scopes = [module, *(each for each in classes if each.__module__ == module.__name__)]
        values = [value for scope in scopes for value in list(vars(scope).values())]
        values = [v.__func__ if type(v) in (staticmethod, classmethod) else v for v in values]
        self.caches += [
            each
            for each in values
            if type(each) is _CACHED and self._packages.has_module(each.__module__)
        ]
        for function in (each for each in values if type(each) is FunctionType):
            if function.__code__.co_filename == file and _tensors(function.__defaults__):
                for name, parameter in inspect.signature(function).parameters.items():
                    line = file, function.__code__.co_firstlineno
                    self._defaults += [(each, line, name) for each in _tensors(parameter.default)]
        if any(map(_tensors, values)):
            self._packages.files[file] = True
            for (*path, name), number in source.constants(file):
                scope = functools.reduce(lambda outer, key: getattr(outer, key, None), path, module)
                self.names.add(name)
                self._constants.append((scope, name, (file, number)))

    def constants(self) -> Iterator[tuple[torch.Tensor, Line, str]]:
        """Each with the line that made it, and its name."""
        yield from self._defaults
        for scope, name, line in self._constants:
            for tensor in _tensors(getattr(scope, "__dict__", {}).get(name)):
                yield tensor, line, name


def _tensors(value: Any, depth: int = 2) -> list[torch.Tensor]:
    kind = type(value)
    if kind is torch.Tensor:
        return [value]
    items = list(value.values() if kind is dict else value if kind in (list, tuple) else ())
    return [tensor for item in items[:256] for tensor in _tensors(item, depth - 1)] if depth else []
