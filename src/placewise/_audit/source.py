"""Finding statements, expressions and names in a package's files. `meaning` judges them."""

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Line = tuple[str, int]
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Spot(NamedTuple):
    """An expression, by where it ends. That tells it from the others of its line."""

    file: str
    line: int
    column: int


def spot_of(code: CodeType, offset: int) -> Spot:
    _, line, _, column = _positions(code)[offset // 2]
    return Spot(code.co_filename, line or code.co_firstlineno, column or 0)


@functools.lru_cache(256)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def end_of(file: str, node: ast.expr) -> Spot:
    return Spot(file, node.end_lineno or 0, node.end_col_offset or 0)


@functools.cache
def parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in strings, say
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.cache
def tree(file: str) -> ast.Module:
    return parsed("".join(linecache.getlines(file)))


def pretend(file: str, lines: list[str]) -> None:
    """From now on this process takes these lines for the file's."""
    linecache.cache[file] = (0, None, lines, file)
    tree.cache_clear()
    around.cache_clear()


@functools.cache
def around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, the outermost first."""
    found: list[ast.stmt] = []
    node: ast.AST = tree(file)
    while inner := next((it for it in _statements(node) if line <= (it.end_lineno or 0)), None):
        if line not in span(inner):
            break
        found.append(node := inner)
    return found


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Those directly in it, in the order of the text."""
    for key in ("body", "handlers", "cases", "orelse", "finalbody"):
        for part in getattr(node, key, ()):
            yield from [part] if isinstance(part, ast.stmt) else part.body


def function_at(file: str, line: int) -> Function | None:
    return next((it for it in reversed(around(file, line)) if isinstance(it, Function)), None)


def function_of(code: CodeType) -> Function | None:
    return function_at(code.co_filename, code.co_firstlineno)


def call_at(spot: Spot) -> ast.Call | None:
    nodes = (node for it in around(spot.file, spot.line)[-1:] for node in ast.walk(it))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return next((node for node in calls if end_of(spot.file, node) == spot), None)


def span(node: ast.stmt) -> range:
    first = (getattr(node, "decorator_list", None) or [node])[0].lineno
    return range(first, (node.end_lineno or node.lineno) + 1)


def head(node: ast.stmt) -> range:
    """A statement's own lines, without those of the statements in it."""
    body = getattr(node, "body", None)
    return range(span(node)[0], max(body[0].lineno, node.lineno + 1)) if body else span(node)


def names_in(node: ast.AST) -> set[str]:
    """Those of variables, attributes and keywords."""
    fields = ("id", "attr", "arg")
    return {name for it in ast.walk(node) for key in fields if (name := getattr(it, key, None))}


def parameters(function: Function | None) -> list[tuple[ast.arg, ast.expr | None]]:
    """Each with its default."""
    if function is None:
        return []
    every = function.args
    positional = every.posonlyargs + every.args
    defaults = [None] * (len(positional) - len(every.defaults)) + every.defaults + every.kw_defaults
    return list(zip(positional + every.kwonlyargs, defaults, strict=True))


def tensor_parameters(function: Function | None) -> list[str]:
    """Those that are annotated as a tensor and as nothing else."""
    texts = {it.arg: ast.unparse(it.annotation or it) for it, no in parameters(function) if not no}
    only = r"'?(\w+\.)?\w*(?<!Or)Tensor'?"
    return [name for name, text in texts.items() if re.fullmatch(only, text)]


@functools.cache
def imports(module: ast.Module) -> dict[str, str]:
    names: dict[str, str] = {}
    pending: list[ast.AST] = [module]
    for node in pending:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
        pending += _statements(node)
    return names


def full_name(file: str, node: ast.expr) -> str:
    """`torch.zeros` for `th.zeros`, by the file's imports."""
    if isinstance(node, ast.Attribute):
        return f"{full_name(file, node.value)}.{node.attr}"
    return imports(tree(file)).get(node.id, "") if isinstance(node, ast.Name) else ""


def local_name(file: str, full: str) -> str | None:
    """How the file can spell `torch.nn.ModuleList`, in the shortest way."""
    imported = {"torch": "torch"} if "torch.nn" in imports(tree(file)) else {}
    imported |= imports(tree(file))
    ways = (it + full[len(to) :] for it, to in imported.items() if f"{full}.".startswith(f"{to}."))
    return min(ways, key=len, default=None)


def named(file: str, line: int) -> tuple[str, str, int]:
    """The line's function, its text, and which line of that text in the function it is."""
    scopes = [node for node in around(file, line) if isinstance(node, Function | ast.ClassDef)]
    texts = [linecache.getline(file, number).partition("  #")[0] for number in range(1, line + 1)]
    texts = [" ".join(text.split()) for text in texts]
    earlier = texts[scopes[-1].lineno - 1 :] if scopes else texts
    return ".".join(node.name for node in scopes), texts[-1], earlier.count(texts[-1])


def assignments(file: str, line: int, attribute: str) -> list[ast.Assign | ast.AnnAssign]:
    """The statements of the line's function that set this attribute to a plain value."""
    function = function_at(file, line)
    found = [
        node
        for node in (ast.walk(function) if function else ())
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if getattr(target, "attr", None) == attribute
        and not re.match(r"[\w.]*(Parameter|Module)\w*\(", ast.unparse(node.value))
    ]
    return sorted(found, key=lambda node: node.lineno)


def assignment_of(file: str, line: int, attribute: str) -> int | None:
    """The first line of the next such statement."""
    return next(
        (it.lineno for it in assignments(file, line, attribute) if span(it)[-1] >= line), None
    )
