"""Which code belongs to the audited packages. Tests that live inside them do not."""

import difflib
import functools
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, ModuleType

from . import meaning

_ALWAYS_TESTS = frozenset({"test", "tests", "conftest"})
_MAYBE_TESTS = re.compile(r"(test_.*|.*_tests?)\.py")


class Packages:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.files: dict[str, bool] = {}  # for each file seen so far, whether it is theirs
        self.has_module = functools.cache(self._has_module)

    def _has_module(self, module: object) -> bool:
        for name in self.names if isinstance(module, str) else ():
            if module == name or str(module).startswith(f"{name}."):
                return _ALWAYS_TESTS.isdisjoint(str(module)[len(name) :].split("."))
        return False

    def has_frame(self, frame: FrameType) -> bool:
        return self.has_file(frame.f_code.co_filename, frame.f_globals.get("__name__"))

    def has_file(self, file: str, module: object) -> bool:
        if file not in self.files:
            # Generated code, such as a dataclass's, runs with the globals of its module.
            own = file.endswith(".py") and self.has_module(module)
            self.files[file] = own and not _has_tests(file)
        return self.files[file]

    def add_tests(self, file: str) -> None:
        """Take note of a file in which tests are sought, whatever its name."""
        if not _MAYBE_TESTS.fullmatch(os.path.basename(file)):
            self.files[file] = False

    def has_type(self, kind: type) -> bool:
        return any(self.has_module(base.__module__) for base in kind.__mro__)

    def count_functions(self) -> int:
        return sum(Path(file).read_bytes().count(b"def ") for file in self.sources())

    def modules(self) -> list[ModuleType]:
        """Those imported so far."""
        found = list(sys.modules.items())
        return [each for name, each in found if self.has_module(name) and type(each) is ModuleType]

    def sources(self) -> dict[str, str]:
        """The real path of each file, and its path from the folder that holds its package."""
        found = {}
        for name in self.names:
            for place in map(Path, _places(name)):
                root = place.parents[name.count(".")]
                for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
                    short = file.relative_to(root)
                    if self.has_module(".".join(short.with_suffix("").parts)) and not _has_tests(
                        str(file)
                    ):
                        found[os.path.realpath(file)] = short.as_posix()
        return found

    def complaint(self) -> str | None:
        """About the first that cannot be imported."""
        for name in self.names:
            if not _places(name):
                return f"there is no package {name!r} to audit. {_advice(name)}"
        return None


def _has_tests(file: str) -> bool:
    return bool(_MAYBE_TESTS.fullmatch(os.path.basename(file))) and meaning.is_test_file(file)


def _places(name: str) -> list[str]:
    """A package's folders, or a module's file. Nothing is imported."""
    parent, _, last = name.rpartition(".")
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None and parent:
        spec = PathFinder.find_spec(last, _places(parent))
    elif spec is None:
        spec = find_spec(name)
    if spec is None:
        return []
    return list(
        spec.submodule_search_locations or filter(None, [spec.has_location and spec.origin])
    )


def _advice(name: str) -> str:
    for close in difflib.get_close_matches(name.lower(), known := dict(_neighbours(name)), 1, 0.8):
        return f"Did you mean {known[close]!r}?"
    return "Give the name that you import, and install the package or put it on PYTHONPATH"


def _neighbours(name: str) -> Iterator[tuple[str, str]]:
    parent = name.rpartition(".")[0]
    modules = pkgutil.iter_modules(_places(parent), f"{parent}.") if parent else None
    for module in modules or pkgutil.iter_modules():
        yield module.name.lower(), module.name
