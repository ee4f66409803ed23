"""Where a package's tensors came from: each object's history, and what was made at import."""

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from placewise._sim.core.frames import Line

from . import meaning
from .calls import LEAVES, MODULES_OWN, Call, blank, cells_of, fields
from .package import Packages
from .watcher import Sites

_CACHED = type(functools.cache(int))
_MOST_ITEMS = 64  # of a list or a dict
_MOST_HOLDERS = 2000  # in one object
_NOT_HELD = MODULES_OWN | {"_parameters", "_buffers", "training"}
_SETTINGS = (bool, int, str, type(None), torch.device)
Held = dict[Hashable, Any]


class _Weak(weakref.ref[Any]):
    """An argument that a history must not keep alive. If it is gone, its own can make another."""

    kind: type
    first: Call | None = None
    spare: Any = None  # a copy of a function that holds nothing of the program's


@dataclass
class History:
    """The call that made an object, and the calls of its methods that changed what it holds."""

    owner: weakref.ref[Any]
    steps: list[Call]
    sites: Sites  # those of the first step
    held: set[Hashable]  # the keys that `Histories.held_by` gave after the last step
    foreign: set[Hashable] = field(default_factory=set)  # those that no step put there
    uses_files: bool = False

    def calls(self) -> list[Call] | None:
        """`None` if an argument is gone."""
        try:
            return [Call(step.function, _revived(step.arguments)) for step in self.steps]
        except Exception:
            return None


class Histories:
    def __init__(self, packages: Packages) -> None:
        self._packages = packages
        self._has_type = functools.lru_cache(1024)(packages.has_type)
        self._by_id: dict[int, History] = {}

    def __iter__(self) -> Iterator[History]:
        return iter(list(self._by_id.values()))

    def of(self, value: object) -> History | None:
        return self._by_id.get(id(value))

    def kept(self, call: Call) -> Call:
        """The call as it is now, in a form that holds no graph and no object of the package."""
        return Call(call.function, self._light(call.arguments, depth=3))

    def _light(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return value.detach()
        if depth and kind in (list, tuple) and len(value) <= _MOST_ITEMS:
            return kind(self._light(item, depth - 1) for item in value)
        if depth and kind is dict and len(value) <= _MOST_ITEMS:
            return {key: self._light(item, depth - 1) for key, item in value.items()}
        is_local = kind is FunctionType and "<locals>" in value.__code__.co_qualname
        if not (is_local or self.is_followed(value)):
            return value
        weak, history = _Weak(value), self.of(value)
        weak.kind, weak.first = kind, history.steps[0] if history else None
        if is_local and all(issubclass(type(it), LEAVES) for _, it in cells_of(value)):
            parts = value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
            weak.spare = FunctionType(*parts)
            weak.spare.__kwdefaults__ = value.__kwdefaults__
        return weak

    def is_followed(self, value: object) -> bool:
        """Whether it is of a kind that has a history."""
        kind: Any = type(value)
        if not kind.__weakrefoffset__ or issubclass(kind, torch.Tensor | type):
            return False
        return issubclass(kind, nn.Module) or self._has_type(kind)

    def held_by(self, owner: object) -> Held:
        """Its plain tensors and its objects by their ids, and its settings. Not its weights."""
        held: Held = {id(owner): owner}
        pending: list[Any] = [owner]
        for holder in itertools.islice(pending, _MOST_HOLDERS):
            if type(holder) in (list, tuple) or issubclass(type(holder), dict):
                values = dict.values(holder) if issubclass(type(holder), dict) else holder
                items = [("", it) for it in itertools.islice(values, _MOST_ITEMS)]
            else:
                items = [item for item in fields(holder).items() if item[0] not in _NOT_HELD]
            for key, value in items:
                kind = type(value)
                if kind in _SETTINGS:
                    held[(id(holder), key, value) if key else None] = None
                elif kind in (list, tuple) or issubclass(kind, dict):
                    pending.append(value)
                elif issubclass(kind, torch.Tensor):
                    held[id(value)] = value
                elif id(value) not in held and self.is_followed(value):
                    held[id(value)] = value
                    pending.append(value)
        return held

    def add(self, call: Call, kept: Call, before: Held, result: Any, sites: Sites) -> None:
        """Take note of a call that has returned. `before` is what its object held, if known."""
        receiver = call.receiver
        if call.is_constructor:
            self._start(receiver, kept, sites)
            return
        if before and (history := self.of(receiver)):
            after = set(self.held_by(receiver))
            history.foreign |= before.keys() - history.held
            if new := after - before.keys():
                history.foreign |= new if history.foreign else set()
                # Of a method's calls, the first may set things up, and the last leaves its state.
                middle = [step for step in history.steps[1:] if step.code is call.code][1:]
                history.steps = [it for it in history.steps if not middle or it is not middle[0]]
                history.steps.append(kept)
            history.held, history.foreign = after, history.foreign & after
        if not self.of(result) and all(result is not given for given in call.arguments.values()):
            self._start(result, kept, sites)

    def _start(self, value: object, first: Call, sites: Sites) -> None:
        if self.is_followed(value):
            key, by_id = id(value), self._by_id
            owner = weakref.ref(value, lambda _: by_id.pop(key, None))
            by_id[key] = History(owner, [first], sites, set(self.held_by(value)))


def _revived(value: Any, unfinished: object = None) -> Any:
    """`unfinished` is for the constructor of an object that is being made again."""
    kind = type(value)
    if kind is _Weak:
        if (alive := value()) is not None or value.spare:
            return value.spare if alive is None else alive
        if value.first is None:
            if type(unfinished) is not value.kind:
                raise ReferenceError
            return unfinished
        new = blank(value.kind)
        call = Call(value.first.function, _revived(value.first.arguments, new))
        result = call.run()
        return new if call.is_constructor else result
    if kind in (list, tuple):
        return kind(_revived(item, unfinished) for item in value)
    return {key: _revived(it, unfinished) for key, it in value.items()} if kind is dict else value


class ImportTime:
    def __init__(self, packages: Packages) -> None:
        self._caches: list[Any] = []
        self._scopes: list[Any] = []  # modules and classes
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
                if self._packages.has_file(file, module.__name__):
                    self._scan(module, file)

    def _scan(self, module: Any, file: str) -> None:
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        scopes = [module, *(each for each in classes if each.__module__ == module.__name__)]
        values = [value for scope in scopes for value in list(vars(scope).values())]
        values = [v.__func__ if type(v) in (staticmethod, classmethod) else v for v in values]
        self._scopes += scopes
        self._caches += [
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
            for (*path, name), number in meaning.constants(file):
                scope = functools.reduce(lambda outer, key: getattr(outer, key, None), path, module)
                self.names.add(name)
                self._constants.append((scope, name, (file, number)))

    def empty_caches(self, names: Collection[str]) -> bool:
        """Those of `functools`, and those with these names. Says if it knows one of the names."""
        for cache in self._caches:
            cache.cache_clear()
        names = set(names) - self.names
        found = [(it, name) for name in names for it in self._scopes if name in vars(it)]
        for scope, name in found:
            if type(value := vars(scope)[name]) is torch.Tensor:
                setattr(scope, name, None)
            elif isinstance(value, dict) and _tensors(dict(value)):
                value.clear()
        return any(it is None or isinstance(it, dict) for it in (vars(s)[n] for s, n in found))

    def has_cached_tensors(self) -> bool:
        return any(cache.cache_info().currsize for cache in self._caches)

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
