"""Changes to modules, classes and the environment, each with its undo. It loads no torch."""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

from ._startup._placewise_hook import when_imported as when_imported

_ABSENT = object()


class Patches:
    """Each undo is listed before its change and is safe to repeat, so an interrupt loses none."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []
        self.names: dict[tuple[int, str], Any] = {}  # the owner of each, by its id and the name

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undos.append(callback)

    def set(self, owner: Any, name: str, value: object) -> None:
        """Replace or add an attribute of a module, class or object, once."""
        before, key = vars(owner).get(name, _ABSENT), (id(owner), name)
        if key in self.names:  # The order of the two would decide what happens.
            raise ValueError(f"{name!r} of {owner!r} is patched already")

        def undo() -> None:
            self.names.pop(key, None)
            if before is not _ABSENT:
                setattr(owner, name, before)
            elif name in vars(owner):
                delattr(owner, name)

        self.on_undo(undo)
        self.names[key] = owner
        setattr(owner, name, value)

    def item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        if key in mapping:
            self.on_undo(functools.partial(mapping.__setitem__, key, mapping[key]))
        else:
            self.on_undo(lambda: mapping.pop(key, None))
        mapping[key] = value

    def on_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call back once `module` is imported, unless these patches are undone first."""
        self.on_undo(when_imported(module, callback))

    def undo(self) -> None:
        interrupt = None
        while self._undos:
            try:
                self._undos[-1]()
                self._undos.pop()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt
