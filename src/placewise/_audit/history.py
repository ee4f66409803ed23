"""How each object came to be, so that a replay can make it again as a user with a GPU would."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .calls import Call
from .package import Packages
from .watcher import Sites

_MOST_STEPS = 8
_LONGEST_STEP = 0.5  # seconds


class _Weak(weakref.ref[Any]):
    """An argument that the history must not keep alive."""


@dataclass
class History:
    """The call that made an object, and the first call of each of its methods."""

    owner: weakref.ref[Any]
    steps: list[Call]
    sites: Sites = field(default_factory=dict)  # those of the first step

    def calls(self) -> list[Call] | None:
        """`None` if an argument is gone."""
        try:
            return [Call(step.function, _revived(step.arguments)) for step in self.steps]
        except ReferenceError:
            return None


class Histories:
    def __init__(self, packages: Packages) -> None:
        self._packages = packages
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
        if depth and kind in (list, tuple) and len(value) <= 64:
            return kind(self._light(item, depth - 1) for item in value)
        if depth and kind is dict and len(value) <= 64:
            return {key: self._light(item, depth - 1) for key, item in value.items()}
        return _Weak(value) if self._is_followed(value) else value

    def _is_followed(self, value: object) -> bool:
        kind = type(value)
        if not kind.__weakrefoffset__ or issubclass(kind, torch.Tensor | type):
            return False
        return issubclass(kind, torch.nn.Module) or self._packages.has_type(kind)

    def add(self, call: Call, kept: Call, result: Any, sites: Sites, seconds: float) -> None:
        """Take note of a call that has returned."""
        receiver = call.receiver
        if call.is_constructor:
            self._start(receiver, kept, sites)
            return
        history = self.of(receiver)
        if history and all(step.code is not call.code for step in history.steps):
            history.steps.append(kept)
            if seconds > _LONGEST_STEP or len(history.steps) > _MOST_STEPS:
                del self._by_id[id(receiver)]  # Part of a history would mislead.
        if not self.of(result) and all(result is not given for given in call.arguments.values()):
            self._start(result, kept, sites)

    def _start(self, value: object, first: Call, sites: Sites) -> None:
        if self._is_followed(value):
            key, by_id = id(value), self._by_id
            by_id[key] = History(weakref.ref(value, lambda _: by_id.pop(key, None)), [first], sites)


def _revived(value: Any) -> Any:
    kind = type(value)
    if kind is _Weak:
        if (alive := value()) is None:
            raise ReferenceError
        return alive
    if kind in (list, tuple):
        return kind(map(_revived, value))
    return {key: _revived(item) for key, item in value.items()} if kind is dict else value
