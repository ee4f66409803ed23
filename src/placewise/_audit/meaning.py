"""What a package's code means: what its authors expect, and where it makes and keeps tensors."""

import ast
import functools
import linecache
import re
from collections.abc import Collection, Iterator
from types import CodeType

from .source import (
    Function,
    Line,
    Spot,
    around,
    call_at,
    full_name,
    function_at,
    function_of,
    head,
    imports,
    names_in,
    parameters,
    span,
    tensor_parameters,
    tree,
)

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
_MOVES = frozenset("device to type type_as cuda cpu register_buffer Parameter".split())
OF_TENSORS = frozenset("device dtype shape size ndim dim numel".split())
_CPU_ONLY = re.compile(
    r"""^\W*cpu[- ]only | \b(is|are)\ cpu[- ]only
    | \bonly\ (\w+\ ){0,3}cpu\b | \b(cpu\ (tensors?|inputs?)|on\ (the\ )?cpu)\ only
    | \b(must|should|ha(s|ve)\ to|needs?\ to|(expected|assumed|required)\ to)
      \ (be|reside|live)\ ((located|stored|placed)\ )?(on\ (the\ )?cpu|(an?\ )?cpu\ tensor)
    | \b(takes|expects|requires|accepts|assumes)\ (an?\ )?cpu\ (tensor|input)
    | (\bnot|n't)\ support\ (gpu|cuda) | \b(gpus?|cuda)\ (\w+\ ){0,2}(not\ supported|unsupported)
    | ^\s*(:param\ )?\w+\s*(\([^)]*\))?\s*:\s*(an?\ )?(cpu\ tensor|tensor\ on\ (the\ )?cpu)""",
    re.VERBOSE | re.MULTILINE,
)
_EITHER = re.compile(r"cpu\W*(or|and|/)\W*(\w+ ){0,2}(gpu|cuda)|(gpu|cuda)\W*(or|and|/)\W*cpu")
# Names of what needs a tensor on the CPU or gives one, whatever the default device.
_OF_THE_CPU = frozenset(
    "cpu numpy np scipy from_numpy Generator FloatTensor LongTensor Tensor".split()
)
# With those, the names in code that is replayed however large the suite.
_RISKY = _OF_THE_CPU | frozenset(
    """cuda mps is_cuda to type type_as array double float64 sample rsample apply_ map_ nn
    distributions""".split()
)
_FILES = re.compile(
    r"(^|_)(open|save|load|dump|(mk|make)dirs?|pretrained)(?!_state_dict)(_|$)|File"
)

# What the authors expect.


def is_ignored(file: str, line: int) -> bool:
    """Whether the line's statement, or the head of its function or class, has the comment."""
    nodes = around(file, line)
    marked = [node for node in nodes if isinstance(node, Function | ast.ClassDef)]
    lines = {line, *(number for node in marked + nodes[-1:] for number in head(node))}
    return any(_IGNORE.search(linecache.getline(file, number)) for number in lines)


def says_cpu_only(file: str, line: int) -> bool:
    """Whether the function at this line says in its docstring that its inputs must be there."""
    function = function_at(file, line)
    text = (function and ast.get_docstring(function)) or ""
    of_inputs = re.split(r"\n\s*:?returns?\b", text.lower())[0]
    return bool(_CPU_ONLY.search(of_inputs) and not _EITHER.search(of_inputs))


def may_be_caught(file: str, line: int) -> bool:
    """Whether the line's function has a handler for its errors."""
    for node in reversed(around(file, line)):
        if isinstance(node, Function):
            break
        if isinstance(node, ast.Try) and node.handlers and line <= span(node.body[-1])[-1]:
            return True
        if isinstance(node, ast.With) and any("suppress" in names_in(it) for it in node.items):
            return True
    return False


def branches_on(file: str, line: int, names: Collection[str]) -> bool:
    """Whether the line has a condition that reads one of these names."""
    nodes = (node for it in around(file, line)[-1:] for node in ast.walk(it))
    tests = (node.test for node in nodes if isinstance(node, ast.If | ast.IfExp))
    return any(it.lineno == line and not names_in(it).isdisjoint(names) for it in tests)


def takes_device_from_elsewhere(spot: Spot) -> bool:
    """Whether the call is given a device that its function does not say is the CPU."""
    call, function = call_at(spot), function_at(spot.file, spot.line)
    if call is None or function is None:
        return False
    given = "".join(map(ast.unparse, (*call.args, *call.keywords)))
    if (
        not re.search(r"dev|\*\*\w", given, re.IGNORECASE)
        and getattr(call.func, "attr", "") != "to"
    ):
        return False
    return not any(getattr(it, "value", None) == "cpu" for it in ast.walk(function))


def is_test_file(file: str) -> bool:
    """Whether it has a test. A statistical `test_` function or a `TestTime` layer is none."""
    for node in ast.walk(tree(file)):
        if isinstance(node, Function) and node.name.startswith("test"):
            returns = (it for it in ast.walk(node) if isinstance(it, ast.Return) and it.value)
            if not any(returns):
                return True
    return not {"pytest", "unittest"}.isdisjoint(imports(tree(file)).values())


@functools.cache
def takes_no_tensor(code: CodeType) -> frozenset[str]:
    """The parameters of the function that are annotated as a list or an array."""
    plain = r"(np|numpy|typing|ndarray|list|tuple|optional|union|none|int|float|bool|str|\W)+"
    texts = {
        it.arg: ast.unparse(it.annotation).lower()
        for it, _ in parameters(function_of(code))
        if it.annotation
    }
    of_many = (name for name, text in texts.items() if re.search("list|tuple|ndarray", text))
    return frozenset(name for name in of_many if re.fullmatch(plain, texts[name]))


@functools.cache
def thresholds(code: CodeType) -> list[tuple[str, float]]:
    """Each name that the function compares with a number, and that number."""
    nodes = ast.walk(function_of(code) or ast.Pass())
    tests = (it for it in nodes if isinstance(it, ast.Compare) and isinstance(it.left, ast.Name))
    return [
        (ast.unparse(test.left), it.value)
        for test in tests
        for it in ast.walk(test)
        if isinstance(it, ast.Constant) and isinstance(it.value, int | float)
    ]


@functools.cache
def kept_on_the_cpu(spot: Spot) -> list[int | str]:
    """The arguments of a test's call that it makes with no device, where others get one.

    Each is a keyword, or a position that counts from the last.
    """
    call, test = call_at(spot), function_at(spot.file, spot.line)
    if call is None or test is None or any(isinstance(it, ast.Starred) for it in call.args):
        return []
    assigned = [it for it in ast.walk(test) if isinstance(it, ast.Assign)]

    def behind(node: ast.expr) -> set[str]:
        names = names_in(node)
        for each in sorted(assigned, key=lambda it: -it.lineno):
            if each.lineno < spot.line and any(names & names_in(it) for it in each.targets):
                names |= names_in(each.value)
        return names

    given: dict[int | str, ast.expr] = dict(enumerate(call.args, -len(call.args)))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    names = {key: behind(node) for key, node in given.items()}
    if not any("device" in each for each in names.values()):
        return []
    return [key for key, each in names.items() if each & FACTORIES and "device" not in each]


# Where tensors are made and kept.


@functools.cache
def factories(file: str) -> list[ast.Call]:
    """The calls in functions. The rest run at import, whatever the device."""
    text = "".join(linecache.getlines(file))
    aliases = (alias for name, alias in re.findall(r" (\w+) as (\w+)", text) if name in FACTORIES)
    pattern = rf"\b({'|'.join(FACTORIES.union(aliases))})\("
    # A large package is not parsed whole.
    lines = enumerate(text.split("\n") if "torch" in text else (), 1)
    search, found = re.compile(pattern).search, []
    for line in (at for at, words in lines if "(" in words and search(words)):
        statement = around(file, line)[-1] if function_at(file, line) else None
        nodes = ast.walk(statement) if statement and not isinstance(statement, Function) else ()
        for call in (it for it in nodes if isinstance(it, ast.Call) and it.lineno == line):
            module, _, name = full_name(file, call.func).rpartition(".")
            found += [call] if module in ("torch", "torch.fft") and name in FACTORIES else []
    return found


def _makes_unplaced_tensor(code: CodeType) -> bool:
    """Whether the function has a factory that is not given `device=x.device`."""
    function = function_of(code)
    calls = (it for it in factories(code.co_filename) if function and it.lineno in span(function))
    return any(not re.search(r"device=\w+\.device[,)]", ast.unparse(it)) for it in calls)


def suspicion(file: str, call: ast.Call) -> int:
    """0 if the factory's line names a device, 2 if its result meets a tensor argument, else 1."""
    statement, function = around(file, call.lineno)[-1], function_at(file, call.lineno)
    if names_in(statement) & _MOVES or any(keyword.arg is None for keyword in call.keywords):
        return 0
    data = call.args[0] if call.args else None
    is_copy = ast.unparse(call.func).endswith(("tensor", "asarray"))
    if (is_copy and not isinstance(data, ast.List)) or getattr(data, "elts", None) == []:
        return 1  # It may have no dimension, and such a tensor mixes with any device.
    assert function is not None
    if not tensor_parameters(function):
        return 1
    stores = [it.id for it in ast.walk(function) if isinstance(it, ast.Name) and _is_store(it)]
    tensors = set(tensor_parameters(function)).difference(stores)
    made = {ast.unparse(call)}
    if isinstance(statement, ast.Assign) and statement.value is call:
        made |= {name for name in map(ast.unparse, statement.targets) if stores.count(name) == 1}
    for node in ast.walk(function):
        sides = [node.left, node.right] if isinstance(node, ast.BinOp) else []
        if isinstance(node, ast.Call) and node.args and names_in(node.func) & {"cat", "stack"}:
            sides = getattr(node.args[0], "elts", [])
        texts = set(map(ast.unparse, sides))
        if texts & made and texts & tensors:
            return 2
    return 1


def may_need_on_cpu(made: Spot, met: Spot, checked: Collection[Line]) -> bool:
    """Whether a line that was not checked may need on the CPU what this statement stores."""
    statements = around(made.file, made.line)
    kept = stored(statements[-1])
    kind = ast.ClassDef if any("." in name for name in kept) else Function
    scope = next((it for it in reversed(statements) if isinstance(it, kind)), ast.Pass())
    simple = (it for it in ast.walk(scope) if isinstance(it, ast.stmt) and not hasattr(it, "body"))
    on_cpu: set[str] = set()
    for statement in sorted(simple, key=lambda it: it.lineno):
        lines = {(made.file, line) for line in span(statement)}
        if met[:2] in lines or made[:2] in lines:
            continue
        nodes, names = list(ast.walk(statement)), names_in(statement)
        sizes = {
            it.value for it in nodes if isinstance(it, ast.Attribute) and it.attr in OF_TENSORS
        }
        used = {ast.unparse(it) for it in nodes if _is_load(it) and it not in sizes}
        if names & (_MOVES | {"item", "tolist"}):
            continue
        is_of_the_cpu = bool(names & (_OF_THE_CPU | FACTORIES) or used & on_cpu)
        if used & kept and is_of_the_cpu and lines.isdisjoint(checked):
            return True
        if used & kept or is_of_the_cpu:
            (kept if used & kept else on_cpu).update(stored(statement))
    return False


def stored(statement: ast.stmt) -> set[str]:
    nodes = (it for it in ast.walk(statement) if isinstance(it, ast.Name | ast.Attribute))
    return {ast.unparse(it) for it in nodes if _is_store(it)}


def _is_load(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and not _is_store(node)


def _is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


@functools.cache
def caches_filled(code: CodeType) -> frozenset[str]:
    """The attributes and globals that the function fills if it finds them empty."""
    function = function_of(code)
    if function is None or function.name == "__init__":
        return frozenset()
    nodes = list(ast.walk(function))
    local = {it.id for it in nodes if isinstance(it, ast.Name) and _is_store(it)}
    local |= {it.arg for it, _ in parameters(function)}
    local -= {name for it in nodes if isinstance(it, ast.Global) for name in it.names}
    asked, filled = set(), set()
    for node in nodes:
        if isinstance(node, ast.If | ast.ExceptHandler):
            stores = (it for it in ast.walk(node) if _is_store(it))
            targets = (it.value if isinstance(it, ast.Subscript) else it for it in stores)
            filled |= {getattr(it, "attr", None) or getattr(it, "id", "") for it in targets}
        if isinstance(node, ast.If | ast.Try):
            asked |= names_in(node.test if isinstance(node, ast.If) else node.body[0])
        elif isinstance(node, ast.Attribute) and node.attr in ("get", "setdefault"):
            asked |= names_in(node.value)
            filled |= names_in(node.value) if node.attr == "setdefault" else set()
    attributes = {it.attr for it in nodes if isinstance(it, ast.Attribute)}
    return frozenset((asked & filled) - (local - attributes))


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

    return scan(tree(file), [])


def _is_filled(value: ast.expr | None) -> bool:
    if value is None or "defaultdict" in names_in(value):
        return False
    return any(isinstance(it, ast.Call) and (it.args or it.keywords) for it in ast.walk(value))


def moves_attribute(file: str, attribute: str) -> bool:
    """Whether the file has the likes of `self.a.to(device)` or `to_device(self.a, x)`."""
    calls = (it for it in ast.walk(tree(file)) if isinstance(it, ast.Call))
    moves = (it for it in calls if re.search(r"\.(to|type_as)$|device", ast.unparse(it.func)))
    moved = (node for it in moves for node in (getattr(it.func, "value", None), *it.args[:1]))
    return any(getattr(it, "attr", "") == attribute for it in moved)


def registers(file: str, line: int) -> bool:
    """Whether the line makes a parameter, a buffer or a layer, all of which `Module.to` moves."""
    texts = map(ast.unparse, around(file, line)[-1:])
    return any(re.search(r"Parameter\(|register_|\bnn\.[A-Z]", text) for text in texts)


# What a function may do, by the names in its code.


@functools.cache
def is_risky(code: CodeType) -> bool:
    return (
        not _RISKY.isdisjoint(code.co_names)
        or "device" in code.co_varnames
        or any(type(it) is str and it.startswith(("cpu", "cuda", "mps")) for it in code.co_consts)
        or _makes_unplaced_tensor(code)
        or bool(caches_filled(code))
    )


@functools.cache
def mixes_defaults(code: CodeType) -> bool:
    names = set(code.co_names)
    return bool(names & _OF_THE_CPU and names & (FACTORIES - _OF_THE_CPU))


@functools.cache
def names_files(code: CodeType) -> bool:
    return any(map(_FILES.search, code.co_names))
