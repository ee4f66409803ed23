"""Replacing a function under every name by which a module has imported it."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from placewise._patching import Patches

# Python's own imports go through these.
_LEFT_ALONE = frozenset({"posix", "nt", "_io"})


def replace_everywhere(
    patches: Patches, handlers: Mapping[str, Callable[..., Any]], *, renamed: bool = True
) -> None:
    """Each key is `module:function` or `module:Class.method`, and is passed over if it is missing.

    A handler takes the original, and then the call's arguments. Its module need not be imported.
    Without `renamed`, names from `import ... as` are left. To find them every value of every module
    must be read, and in a fork that copies most of the memory.
    """
    by_module: dict[str, dict[str, Callable[..., Any]]] = {}
    for name, handler in handlers.items():
        by_module.setdefault(name.partition(":")[0], {})[name] = handler
    # Each search through the modules takes time, so those that are imported now share one.
    functions: list[_Replacement] = []
    is_later = False

    def replace(own: Mapping[str, Callable[..., Any]]) -> None:
        new = _replace(patches, own)
        functions.extend(new)
        if is_later:
            _rebind([(it.__wrapped__, it) for it in new], renamed)

    patches.on_undo(lambda: _rebind([(it, it.__wrapped__) for it in functions], renamed))
    for module, own in by_module.items():
        patches.on_import(module, functools.partial(replace, own))
    is_later = True
    _rebind([(it.__wrapped__, it) for it in functions], renamed)


def _replace(patches: Patches, handlers: Mapping[str, Callable[..., Any]]) -> list["_Replacement"]:
    """Replace the methods, and give the replacements of the functions."""
    functions = []
    for name, handler in handlers.items():
        try:
            replacement = _Replacement(name, handler)
        except AttributeError:
            continue
        patches.on_undo(replacement.retire)
        owner_name, _, attribute = name.rpartition(".")
        if ":" in owner_name and inspect.isclass(owner := pkgutil.resolve_name(owner_name)):
            is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
            patches.set(owner, attribute, replacement if is_static else replacement.as_method())
        else:
            functions.append(replacement)
    return functions


def _rebind(pairs: list[tuple[Any, object]], renamed: bool) -> None:
    """Give every module's name for the first of a pair to the second."""
    by_id = {id(old): new for old, new in pairs}
    kinds = {type(old) for old, _ in pairs}  # Types come first, since `id` runs the audit hooks.
    own = {old.__name__ for old, _ in pairs}
    for module_name, module in list(sys.modules.items()) if pairs else ():
        if issubclass(type(module), ModuleType) and module_name not in _LEFT_ALONE:
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            some = names if renamed else {name: names[name] for name in names.keys() & own}
            if not kinds.isdisjoint(map(type, some.values())):
                alike = [(name, it) for name, it in list(some.items()) if type(it) in kinds]
                names.update({name: by_id[id(it)] for name, it in alike if id(it) in by_id})


class _Replacement:
    """Like a builtin, it does not bind to an instance. It equals the original, since `shutil`
    looks functions up in sets such as `os.supports_dir_fd`.
    """

    __wrapped__: Any

    def __init__(self, name: str, handler: Callable[..., Any]) -> None:
        functools.update_wrapper(self, pkgutil.resolve_name(name), updated=())
        self._name = name
        self._call: Callable[..., Any] = functools.partial(handler, self.__wrapped__)

    def retire(self) -> None:
        self._call = self.__wrapped__

    def as_method(self) -> Callable[..., Any]:
        return functools.wraps(self.__wrapped__)(lambda *args, **kwargs: self(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)
