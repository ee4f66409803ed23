"""Tables of functions by name, filled by a decorator."""

from collections.abc import Callable
from typing import Any, TypeVar

_Entry = TypeVar("_Entry")


class Registry(dict[str, _Entry]):
    def __call__(self, *names: str) -> Callable[[Any], Any]:
        """A decorator that enters a function under each of these names, which must be new."""

        def enter(function: Any) -> Any:
            if taken := [name for name in names if name in self]:
                raise ValueError(f"{taken[0]!r} already belongs to {self[taken[0]]!r}")
            self.update(dict.fromkeys(names, function))
            return function

        return enter
