"""What a program gets when it reads an unknown value, and how a loop that waits on one ends."""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.events import Watcher
from placewise._sim.core.frame_tricks import drop_snapshots_of_locals
from placewise._sim.core.frames import is_ours, is_user_file, outwards, user_line
from placewise._sim.core.machine import current, not_simulated
from placewise._sim.core.placement import home_of
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import undispatched, unseen

from . import memory


def install(patches: TorchPatches) -> None:
    patches.wrap(torch._tensor_str, "_str", _print)
    patches.on_undo(_reads_by_line.clear)


def number(stand_in: Any) -> Any:
    """List the read, and give the stand-in, or another answer if a loop is waiting for one."""
    current().part(UnknownReads).count("read a stand-in")
    attempt = _attempt(_MOST_ATTEMPTS)
    if attempt is None:
        return stand_in
    current().part(UnknownReads).count("ended a loop")
    return not stand_in if type(stand_in) is bool else type(stand_in)((0, 1e9, -1e9)[attempt % 3])


class DirectReads(Watcher):
    """`tolist`, NumPy and DLPack read memory with no operator that a mode would see."""

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        if name in ("tolist", "to_dlpack"):
            self.exported(tensors[0], None)

    def exported(self, tensor: torch.Tensor, array: Any) -> Any:
        if _made_readable(tensor):
            current().part(UnknownReads).count("read a stand-in")
            _attempt(most=0)  # No other answer can be given here.
        return array


def _print(original: Any, tensor: torch.Tensor, /, **kwargs: Any) -> Any:
    with unseen():
        if _made_readable(tensor):
            current().part(UnknownReads).count("printed stand-ins")
    return original(tensor, **kwargs)


def _made_readable(tensor: torch.Tensor) -> bool:
    """Whether its values are unknown. If so, and it is small, it now holds stand-ins."""
    unknown = memory.mark_of(home_of(tensor))
    if unknown and not unknown.held and tensor.numel() < memory.LARGE:
        with undispatched(), torch.inference_mode():
            tensor.data.fill_(memory.stand_in(tensor.dtype, unknown.truth))
    return unknown is not None


# A stand-in never changes, so a `while` loop that ends only when it does would never end. Such a
# loop is stuck once its exits have depended on the read for many turns, in which no count or shape
# that they also depend on has changed. torch's own loops, as in `trunc_normal_`, get fewer turns.

_TURNS, _TORCHS_TURNS = 50, 2
_MOST_ATTEMPTS = 200
_reads_by_line = Counter[object]()


@dataclass
class _Progress:
    state: list[object]
    turns: int = 0
    attempts: int = 0


def _attempt(most: int) -> int | None:
    """`None`, unless the read is in a stuck loop. Then it counts the attempts to end that loop."""
    _reads_by_line[line := user_line()] += 1
    if _reads_by_line[line] == 1:
        return None
    for frame in outwards(sys._getframe(1)):
        file = frame.f_code.co_filename
        names = None if is_ours(file) else _deciding_lines(file).get(frame.f_lineno)
        if names is None:
            continue
        state, key = [_measure(frame, name) for name in names], f"placewise: {frame.f_lineno}"
        progress: _Progress | None = frame.f_locals.get(key)
        if progress is None or progress.state != state:
            progress = frame.f_locals[key] = _Progress(state)
        drop_snapshots_of_locals()
        progress.turns += 1
        if progress.turns % (_TURNS if is_user_file[file] else _TORCHS_TURNS) == 0:
            progress.attempts += 1
            if progress.attempts > most:
                what = "a loop that waits on values, in a run without them"
                raise not_simulated(what, "Give the loop a largest number of turns.")
            return progress.attempts - 1
    return None


def _measure(frame: FrameType, dotted: str) -> object:
    first, *attributes = dotted.split(".")
    value: Any = frame.f_locals.get(first, frame.f_globals.get(first))
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, None)
    if isinstance(value, torch.Tensor):
        with unseen():
            return value.shape
    return value if type(value) is int else len(value) if type(value) in (list, dict, set) else None


@functools.cache
def _deciding_lines(file: str) -> dict[int, list[str]]:
    """Each line on which the end of a `while` loop depends, with the names on which that does."""
    source = "".join(linecache.getlines(file))
    found: dict[int, list[str]] = {}
    with contextlib.suppress(SyntaxError):
        for loop in ast.walk(ast.parse(source if "while " in source else "")):
            if isinstance(loop, ast.While):
                deciding = _deciding(loop)
                names = sorted({name for node in deciding for name in _names(node)})
                for node in deciding:
                    found |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), names)
    return found


def _deciding(loop: ast.While) -> set[ast.expr]:
    """The conditions of the loop's exits, and whatever in the loop changes a name in them."""
    statements = list(_statements(loop.body, (), ast.Break))
    deciding = {loop.test}
    while True:
        before, names = len(deciding), {name for node in deciding for name in _names(node)}
        for statement, conditions, way_out in statements:
            if isinstance(statement, (way_out, ast.Return)):
                deciding.update(conditions)
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
                targets = getattr(statement, "targets", [getattr(statement, "target", None)])
                if isinstance(statement, ast.Expr):  # as `samples.append(x)`
                    targets = [getattr(getattr(statement.value, "func", None), "value", None)]
                if any(name in names for it in targets if it for name in _names(it)):
                    deciding.update((statement.value, *conditions))
        if len(deciding) == before:
            return deciding


def _statements(
    body: list[Any], conditions: tuple[ast.expr, ...], way_out: type
) -> Iterator[tuple[ast.stmt, tuple[ast.expr, ...], type]]:
    """Each with the conditions above it. An inner loop's `break` is no way out of this one."""
    for statement in body:
        yield statement, conditions, way_out
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            inner = [it for it in ast.iter_child_nodes(statement) if not isinstance(it, ast.expr)]
            tests = (statement.test,) if isinstance(statement, ast.If) else ()
            is_loop = isinstance(statement, ast.For | ast.While)
            yield from _statements(inner, conditions + tests, ast.Return if is_loop else way_out)


def _names(node: ast.AST) -> Iterator[str]:
    """`a.b` and `a` for `a.b.c()`, but never `self`, which nearly every line has."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and (text := ast.unparse(part)) != "self":
            yield text
