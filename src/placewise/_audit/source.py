"""What the text of a package says: where tensors are made, and what its authors expect."""

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator

_IGNORE = re.compile(r"#\s*placewise\s*:\s*ignore\b", re.IGNORECASE)
# torch's functions whose result takes no device from another tensor.
FACTORIES = frozenset(
    """
    tensor as_tensor asarray from_numpy frombuffer scalar_tensor empty empty_strided zeros ones full
    eye arange range linspace logspace rand randn randint randperm tril_indices triu_indices
    fftfreq rfftfreq bartlett_window blackman_window hamming_window hann_window kaiser_window Tensor
    FloatTensor DoubleTensor HalfTensor LongTensor IntTensor ShortTensor ByteTensor BoolTensor
    """.split()
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CPU_ONLY = re.compile(
    r"""cpu[- ]only
    | \bonly\b[^.]{0,40}\bcpu\b
    | \b(must|should|has\ to|have\ to|needs?|expect(s|ed)?|requires?|assum(es|ed)|takes|accepts)\b
      [^.]{0,40}\bcpu\b
    | \bcpu\ (tensors?|inputs?)\ only | \bfor\ cpu\ tensors
    | \b(tensors?|inputs?|runs|works)\ on\ (the\ )?cpu\b
    | \b(not|no|n't)\b[^.]{0,20}\bsupport[^.]{0,20}\b(gpu|cuda)
    | \b(gpu|cuda)\b[^.]{0,20}\b(not\ supported|unsupported)
    | ^\s*(:param\ )?\w+\s*(\([^)]*\))?\s*:[^.\n]{0,30}\bcpu\ tensor""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_EITHER = re.compile(r"cpu\W*(or|and|/)\W*(\w+ ){0,2}(gpu|cuda)|(gpu|cuda)\W*(or|and|/)\W*cpu")


@functools.cache
def _tree(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in strings, say
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, the outermost first."""
    found: list[ast.stmt] = []
    pending = list(ast.iter_child_nodes(_tree(file)))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt) and line in _span(node):
            found.append(node)
            pending = list(ast.iter_child_nodes(node))
        elif isinstance(node, ast.ExceptHandler | ast.match_case):
            pending += node.body
    return found


def _span(node: ast.stmt | ast.expr) -> range:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def _head(node: ast.stmt) -> range:
    """A statement's own lines, without those of the statements in it."""
    body = getattr(node, "body", None)
    return range(_span(node)[0], max(body[0].lineno, node.lineno + 1)) if body else _span(node)


def is_ignored(file: str, line: int) -> bool:
    """Whether the line's statement, or the head of its function or class, has the comment."""
    around = _around(file, line)
    marked = [node for node in around if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    lines = {line, *(number for node in marked + around[-1:] for number in _head(node))}
    return any(_IGNORE.search(linecache.getline(file, number)) for number in lines)


def may_be_caught(file: str, line: int) -> bool:
    """Whether the line's function has a handler for its errors."""
    for node in reversed(_around(file, line)):
        if isinstance(node, _FUNCTIONS):
            break
        if isinstance(node, ast.Try) and node.handlers and line <= _span(node.body[-1])[-1]:
            return True
        if isinstance(node, ast.With) and "suppress(" in "".join(map(ast.unparse, node.items)):
            return True
    return False


@functools.cache
def says_cpu_only(file: str, line: int) -> bool:
    """Whether the function at this line, or its class, says so in its docstring."""
    for node in _around(file, line):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            text = (ast.get_docstring(node) or "").lower()
            of_inputs = re.split(r"\n\s*:?returns?\b", text)[0]
            if _CPU_ONLY.search(of_inputs) and not _EITHER.search(text):
                return True
    return False


def takes_device_from_elsewhere(file: str, line: int) -> bool:
    """Whether the line names a device that its function does not say is the CPU."""
    around = _around(file, line)
    functions = [node for node in around if isinstance(node, _FUNCTIONS)]
    if not (functions and re.search(r"device|\.to\(", ast.unparse(around[-1]))):
        return False
    return not re.search(r"'cpu'|\.cpu\(", ast.unparse(functions[-1]))


def named(file: str, line: int) -> tuple[str, str, int]:
    """The line's function, its text, and which line of that text in the function it is."""
    scopes = [node for node in _around(file, line) if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    texts = [_code(linecache.getline(file, number)) for number in range(1, line + 1)]
    earlier = texts[scopes[-1].lineno - 1 :] if scopes else texts
    return ".".join(node.name for node in scopes), texts[-1], earlier.count(texts[-1])


def _code(text: str) -> str:
    return " ".join(text.partition("  #")[0].split())


def lines_that_make_tensors(file: str) -> Iterator[int]:
    """Those in functions. The rest run at import, whatever the device."""
    if not any("torch" in text for text in linecache.getlines(file)):
        return
    nodes = list(ast.walk(_tree(file)))
    names: dict[str, str] = {}  # what each imported name stands for
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    bodies = [node.body for node in nodes if isinstance(node, _FUNCTIONS)]
    inside = {n for body in bodies for n in range(body[0].lineno, _span(body[-1]).stop)}
    for call in nodes:
        if isinstance(call, ast.Call) and call.lineno in inside:
            module, _, name = _dotted(call.func, names).rpartition(".")
            if module in ("torch", "torch.fft") and name in FACTORIES:
                yield call.lineno


def _dotted(node: ast.expr, imported: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value, imported)}.{node.attr}"
    return imported.get(node.id, "") if isinstance(node, ast.Name) else ""


def constants(file: str) -> Iterator[tuple[list[str], int]]:
    """Each name that a module or a class gives a value at import, as a path, and its line.

    One that starts out empty is left out: what it holds later is a cache, filled on the CPU.
    """

    def scan(node: ast.AST, path: list[str]) -> Iterator[tuple[list[str], int]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.ClassDef):
                yield from scan(child, [*path, child.name])
            elif isinstance(child, ast.If | ast.Try | ast.With):
                yield from scan(child, path)
            elif isinstance(child, ast.Assign | ast.AnnAssign) and _is_filled(child.value):
                targets = child.targets if isinstance(child, ast.Assign) else [child.target]
                names = (target.id for target in targets if isinstance(target, ast.Name))
                yield from (([*path, name], child.lineno) for name in names)

    return scan(_tree(file), [])


def _is_filled(value: ast.expr | None) -> bool:
    nodes = ast.walk(value) if value else ()
    return any(isinstance(node, ast.Call) and (node.args or node.keywords) for node in nodes) and (
        "defaultdict(" not in ast.unparse(value or ast.Constant(None))
    )


def registers(file: str, line: int) -> bool:
    """Whether the line makes a parameter, a buffer or a layer, all of which `Module.to` moves."""
    around = _around(file, line)
    return bool(around and re.search(r"Parameter\(|register_|\bnn\.[A-Z]", ast.unparse(around[-1])))


def assignment_of(file: str, line: int, attribute: str) -> int | None:
    """The next line of the same function that sets this attribute to a plain value."""
    functions = [node for node in _around(file, line) if isinstance(node, _FUNCTIONS)]
    lines = [
        node.lineno
        for node in (ast.walk(functions[-1]) if functions else ())
        if isinstance(node, ast.Assign)
        and any(getattr(target, "attr", None) == attribute for target in node.targets)
        and _span(node)[-1] >= line
        and not re.match(r"[\w.]*(Parameter|Module)\w*\(", ast.unparse(node.value))
    ]
    return min(lines, default=None)
