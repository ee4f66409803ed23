"""Edits that would mend a finding, and `--audit-fix`, which applies those that passed a replay.

An edit adds to a line or replaces a part of one. So no line moves, and the rest keeps its format.
"""

import ast
import contextlib
import io
import linecache
import os
import re
import tokenize
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from placewise._report import Report
from placewise._report.output import write_atomically
from placewise._report.rows import Edit, Entry, FixKind, Gap
from placewise._report.wording import counted, place

from . import meaning, source
from .results import Finding
from .source import Line, Spot

# The line, the columns from and to in bytes as `ast` counts them, and the text that goes there.
_Change = tuple[int, int, int, str]
_OPERATIONS = ast.BinOp | ast.Call | ast.Subscript | ast.Compare
_CONTAINERS = {FixKind.MODULE_LIST: "Module", FixKind.PARAMETER_LIST: "Parameter"}

# Naming the device.


def probes(finding: Finding) -> dict[Line, list[str]]:
    """For the lines that an edit may change, the ways to name a device there, the safest first."""
    found: dict[Line, list[str]] = {}
    failing = source.around(finding.met.file, finding.met.line)[-1:] if finding.met else []
    for spot in filter(None, (finding.made, finding.met)) if not finding.error.rule else ():
        if function := source.function_at(spot.file, spot.line):
            statements = source.around(spot.file, spot.line)
            names = list(dict.fromkeys(_devices(function, statements, failing)))
            found |= {(spot.file, line): names for line in source.head(statements[-1])}
    return found


def _devices(
    function: source.Function, statements: list[ast.stmt], failing: list[ast.stmt]
) -> Iterator[str]:
    """A name must hold in every call, so it is never optional, nor bound in only one branch."""
    statement, inside = statements[-1], statements[statements.index(function) :]
    blocks = [getattr(it, key, []) for it in inside for key in ("body", "orelse")]
    earlier = [it for block in blocks if set(block) & set(inside) for it in block]
    earlier = [it for it in earlier if it.lineno < statement.lineno and not hasattr(it, "body")]
    before = [node for it in earlier for node in _always_run(it)]
    own = [
        it for it in _always_run(statement) if getattr(it, "lineno", 0) in source.head(statement)
    ]
    parameters, annotated = source.parameters(function), source.tensor_parameters(function)
    names = [it.arg for it, _ in parameters]
    if "device" in names or any(getattr(it, "id", "") == "device" for it in before):
        yield "device"
    seen = _tensors_among(before)
    # An array has a shape too.
    arrays = {it.arg for it, _ in parameters if "array" in ast.unparse(it).lower()[len(it.arg) :]}
    doubtful = {it.arg for it, default in parameters if default or it.annotation}
    doubtful -= {*annotated, *seen}
    reads = (it for it in own if isinstance(it, ast.Name | ast.Attribute))
    operands = [ast.unparse(it) for it in reads if isinstance(it.ctx, ast.Load)]
    lists = [f"{ast.unparse(it.value)}[0]" for it in own if isinstance(it, ast.Starred)]
    bound = {it.id for it in before if isinstance(it, ast.Name)}
    partners = sorted(
        bound & {getattr(node, "id", "") for it in failing for node in _always_run(it)}
    )
    first = [it for it in names if it not in ("self", "cls")][:1]  # A later one may be None.
    likely = [*annotated, *sorted(operands, key=len), *partners, *seen, "self", *first, *lists]
    tensors = [*_tensors_among(own), *(it for it in likely if it not in doubtful)]
    tensors = [it for it in tensors if it not in arrays and "(" not in it]
    yield from (f"{it}.device" for it in (*tensors, *_weights(statements)))


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, without the branches of `a if b else c`."""
    pending = [node]
    for it in pending:
        yield it
        pending += [it.test] if isinstance(it, ast.IfExp) else ast.iter_child_nodes(it)


def _tensors_among(nodes: list[ast.AST]) -> list[str]:
    uses = (it for it in nodes if isinstance(it, ast.Attribute) and it.attr in meaning.OF_TENSORS)
    return [ast.unparse(it.value) for it in uses]


def _weights(statements: list[ast.stmt]) -> Iterator[str]:
    """Those that the class's constructor always makes."""
    methods = (it for kind in statements if isinstance(kind, ast.ClassDef) for it in kind.body)
    made = (it for m in methods if getattr(m, "name", "") == "__init__" for it in m.body)  # type: ignore[attr-defined]
    for text in map(ast.unparse, made):
        if found := re.match(
            r"(self\.\w+) = [\w.]*nn\.(Parameter|Linear|Conv\dd|Embedding)\(", text
        ):
            yield found[1] if found[2] == "Parameter" else f"{found[1]}.weight"
        elif found := re.match(r"self\.register_buffer\('(\w+)', torch\.", text):
            yield f"self.{found[1]}"


# Proposing edits.


def proposals(finding: Finding, probed: Mapping[Line, str]) -> Iterator[list[Edit]]:
    """The plainest first. `probed` has the name of the GPU at each line that has one."""

    def device_at(spot: Spot) -> str:
        lines = source.head(source.around(spot.file, spot.line)[-1])
        return next(filter(None, (probed.get((spot.file, line)) for line in lines)), "")

    error, made, met = finding
    kind, subject = (error.fix.kind, error.fix.subject) if error.fix else ("", "")
    attribute = subject.rpartition(".")[2]
    if made and error.rule == "numpy":
        yield from _edits(made.file, _copied_to_the_cpu(made))
    elif kind == FixKind.REGISTER_BUFFER or kind in _CONTAINERS:
        yield from _edits(error.cause_line[0], _registered(error.cause_line, attribute, kind))
    call = made and not (subject or error.rule) and source.call_at(made)
    if made and call and (device := device_at(made)):
        yield from _edits(made.file, _placed(made.file, call, device, kind))
    if met and not error.rule and kind != FixKind.NAME_GPU and (device := device_at(met)):
        for name in [attribute] if attribute else ["", *_variables(made, met)]:
            yield from _edits(met.file, _moved_where_met(met, name, device))


def _variables(made: Spot | None, met: Spot) -> list[str]:
    """Those of the failing statement that may hold the misplaced tensor."""
    function = source.function_at(met.file, met.line)
    if made and function is source.function_at(made.file, made.line):
        return sorted(meaning.stored(source.around(made.file, made.line)[-1]))
    # It came from another function.
    assignments = (it for it in ast.walk(function or ast.Pass()) if isinstance(it, ast.Assign))
    results = (it for it in assignments if isinstance(it.value, ast.Call) and it.lineno < met.line)
    used = source.names_in(source.around(met.file, met.line)[-1])
    return sorted(used & {name for it in results for name in meaning.stored(it)})


def is_safe(edits: list[Edit], finding: Finding, checked: set[Line]) -> bool:
    """A tensor that is now made on the GPU may break a line that the replay did not run."""
    error, made, met = finding
    if error.rule or not (made and met) or made[:2] == met[:2]:
        return True
    if error.fix and error.fix.kind == FixKind.REGISTER_BUFFER:
        made = Spot(*error.cause_line, 0)
    lines = [line for it in source.around(*made[:2])[-1:] for line in source.head(it)]
    is_moved = any(edit.file == made.file and edit.line in lines for edit in edits)
    return not (is_moved and meaning.may_need_on_cpu(made, met, checked))


def _moved_where_met(met: Spot, name: str, device: str) -> Iterator[list[_Change]]:
    """Move the attribute or variable of this name, or else a call's result that is an operand."""
    nodes = list(ast.walk(source.around(met.file, met.line)[-1]))
    failing = [
        it for it in nodes if isinstance(it, _OPERATIONS) and source.end_of(met.file, it) == met
    ]
    for scope in dict.fromkeys([*failing[-1:], nodes[0]]) if name else ():
        reads = (it for it in ast.walk(scope) if isinstance(it, ast.Name | ast.Attribute))
        uses = [it for it in reads if ast.unparse(it).rpartition(".")[2] == name]
        if not any(_writes_to(node, uses) for node in nodes):
            yield [_after(it, f".to({device})") for it in uses if isinstance(it.ctx, ast.Load)]
    for node in (it for it in nodes if isinstance(it, ast.BinOp) and not name):
        for side in (node.right, node.left) if source.end_of(met.file, node) == met else ():
            yield [_after(side, f".to({device})")] if isinstance(side, ast.Call) else []


def _writes_to(node: ast.AST, uses: Collection[ast.expr]) -> bool:
    """On a GPU `.to()` makes a copy, and what is written to that is lost."""
    is_in_place = isinstance(node, ast.Attribute) and node.attr.endswith("_")
    is_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    is_out = isinstance(node, ast.keyword) and node.arg == "out"
    target = node.value if is_in_place or is_item or is_out else ast.Pass()  # type: ignore[attr-defined]
    return any(it in uses for it in ast.walk(target))


def _placed(file: str, call: ast.Call, device: str, kind: str) -> Iterator[list[_Change]]:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    last = max(arguments, key=_end, default=None)
    line, column = _end(call)
    if kind == FixKind.NAME_GPU:
        if getattr(call.func, "attr", "") == "cuda" and last is None:
            yield [(line, column - len("cuda()"), column, f"to({device})")]
        return
    # A generator that the caller gives may be the CPU's.
    if kind == FixKind.PASS_DEVICE and not keywords.keys() & {"generator", None}:
        named = (it for it in call.args if "'cpu'" in ast.unparse(it))
        if old := keywords.get("device") or next(named, None):
            if old.lineno == old.end_lineno:
                yield [(old.lineno, old.col_offset, _end(old)[1], device)]
        elif last is None:
            yield [(line, column - 1, column - 1, f"device={device}")]
        elif re.fullmatch(r"[ )]*\) *\)", _text(file, _end(last)[0])[_end(last)[1] : column]):
            # The last argument is in brackets of its own.
            yield [(line, column - 1, column - 1, f", device={device}")]
        else:
            yield [_after(last, f", device={device}")]
    if kind in (FixKind.PASS_DEVICE, FixKind.MOVE_RESULT):
        yield [_after(call, f".to({device})")]


def _copied_to_the_cpu(spot: Spot) -> Iterator[list[_Change]]:
    if (call := source.call_at(spot)) is None:
        return
    if isinstance(call.func, ast.Attribute) and call.func.attr == "numpy":
        line, column = _end(call.func)
        yield [(line, column - len("numpy"), column - len("numpy"), "cpu().")]
    else:
        tensors = source.tensor_parameters(source.function_at(spot.file, spot.line))
        texts = {it: ast.unparse(it) for it in call.args}
        given = [it for it, text in texts.items() if text in tensors or text.endswith(".detach()")]
        yield [_after(it, ".cpu()") for it in given]


def _registered(cause: Line, attribute: str, kind: str) -> Iterator[list[_Change]]:
    """Only a constructor's one assignment is changed: a later call would register a CPU tensor."""
    function, found = source.function_at(*cause), source.assignments(*cause, attribute)
    if not (function and function.name == "__init__" and found and (value := found[0].value)):
        return
    node = found[0]
    start, (line, column) = (node.lineno, node.col_offset), _end(node)
    text = _text(cause[0], node.lineno)
    equals = text.find("=", node.col_offset) + 1
    right = len(text) - len(text[equals:].lstrip())
    is_alone = len(getattr(node, "targets", [node])) == 1 and text[node.col_offset :].startswith(
        "self."
    )
    if not (is_alone and equals) or isinstance(value, ast.Tuple):
        return
    if kind == FixKind.REGISTER_BUFFER:
        if any(map(_is_no_tensor, _values_of(cause[0], attribute))):
            return
        quote = max("\"'", key="".join(linecache.getlines(cause[0])).count)
        opening = f"self.register_buffer({quote}{attribute}{quote}, "
        yield [(*start, right, opening), (line, column, column, ", persistent=False)")]
        return
    shape = "Dict" if isinstance(value, ast.Dict | ast.DictComp) else "List"
    if name := source.local_name(cause[0], f"torch.nn.{_CONTAINERS[FixKind(kind)]}{shape}"):
        if isinstance(value, ast.List) and not value.elts and value.lineno == line:
            yield [(line, right, column, f"{name}()")]
        else:
            yield [(node.lineno, right, right, f"{name}("), (line, column, column, ")")]


def _values_of(file: str, attribute: str) -> list[ast.expr]:
    """All that the file assigns to an attribute of this name."""
    nodes = (it for it in ast.walk(source.tree(file)) if isinstance(it, ast.Assign))
    return [it.value for it in nodes if getattr(it.targets[0], "attr", "") == attribute]


def _is_no_tensor(value: ast.expr) -> bool:
    """A buffer would refuse a number or a list."""
    plain = ast.Constant | ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp
    is_repeated = isinstance(getattr(value, "left", None), ast.List)
    return is_repeated or (isinstance(value, plain) and ast.unparse(value) != "None")


def _end(node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _after(node: ast.expr | ast.keyword, text: str) -> _Change:
    return *_end(node), _end(node)[1], text


def _text(file: str, line: int) -> str:
    """With one character for each byte, so that the columns of `ast` hold."""
    return linecache.getline(file, line).removesuffix("\n").encode().decode("latin-1")


def _edits(file: str, ways: Iterator[list[_Change]]) -> Iterator[list[Edit]]:
    for changes in filter(None, ways):
        new = {line: _text(file, line).encode("latin-1") for line, *_ in changes}
        for line, start, end, text in sorted(changes, reverse=True):
            new[line] = new[line][:start] + text.encode() + new[line][end:]
        old = {line: linecache.getline(file, line).removesuffix("\n") for line in sorted(new)}
        edits = [Edit(file, line, old[line], new[line].decode()) for line in old]
        if source.parsed("".join(edited(edits)[file])).body:
            yield edits


def joined(first: list[Edit], later: list[Edit]) -> list[Edit]:
    edits = {(edit.file, edit.line): edit for edit in first}
    for edit in later:
        key = edit.file, edit.line
        edits[key] = replace(edits.get(key, edit), new=edit.new)
    return [edits[key] for key in sorted(edits)]


def edited(edits: list[Edit]) -> dict[str, list[str]]:
    """The lines of each file that they change."""
    files = {edit.file: list(linecache.getlines(edit.file)) for edit in edits}
    for edit in edits:
        files[edit.file][edit.line - 1] = f"{edit.new}\n"
    return files


@contextlib.contextmanager
def pretending(edits: list[Edit]) -> Iterator[None]:
    before = {edit.file: linecache.getlines(edit.file) for edit in edits}
    for file, lines in edited(edits).items():
        source.pretend(file, lines)
    yield
    for file, lines in before.items():
        source.pretend(file, lines)


# Applying them.


def applied(report: Report, started_ns: int) -> Report:
    """Change the files. One that was changed after `started_ns` is left alone."""
    assert report.audit is not None
    taken: dict[Line, Edit] = {}
    lines, faults = [], []
    for error in report.errors:  # Two fixes of one line were each tried without the other.
        if all(taken.get((it.file, it.line), it) == it for it in error.edits):
            taken |= {(it.file, it.line): it for it in error.edits}
        else:
            where = place(Entry(*error.cause_line, "", 0))
            lines.append(f"the diff for {where} changes the same line as another; run again for it")
    for file in sorted({file for file, _ in taken}):
        edits = [edit for edit in taken.values() if edit.file == file]
        name = place(Entry(file, 0, "", 0))
        try:
            _rewrite(Path(os.path.realpath(file)), edits, started_ns)
            lines.append(f"fixed {counted(len(edits), 'line')} in {name}")
        except (OSError, ValueError) as error:
            faults.append(Gap.fault(f"{name} was left as it is: {error}"))
    audit = replace(report.audit, fixed=lines)
    return replace(report, gaps=[*report.gaps, *faults], audit=audit)


def _rewrite(path: Path, edits: list[Edit], started_ns: int) -> None:
    if not os.access(path, os.W_OK):
        raise ValueError("it is read-only")
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        raise ValueError("it is an installed copy; install the package with pip install -e")
    data = path.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines = list(io.StringIO(data.decode(encoding), newline=""))
    olds = (lines[edit.line - 1 : edit.line] for edit in edits)
    is_as_read = [it.rstrip("\r\n") for old in olds for it in old] == [edit.old for edit in edits]
    if path.stat().st_mtime_ns > started_ns or not is_as_read:
        raise ValueError("it changed during the run; run the audit again")
    for edit in edits:
        lines[edit.line - 1] = edit.new + lines[edit.line - 1].removeprefix(edit.old)
    write_atomically(path, "".join(lines).encode(encoding))
