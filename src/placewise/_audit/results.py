"""What replays have found in this process, and what a whole audit makes of that."""

import contextlib
import gc
import linecache
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

from placewise._options import Options
from placewise._report import Report, merged_errors
from placewise._report.rows import (
    EXPECTED,
    FAULT,
    LIMIT,
    Audit,
    Entry,
    Error,
    Gap,
    Note,
    PassedOver,
)

from . import meaning, source
from .package import Packages
from .source import Line, Spot

# Why a call was not replayed, where that leaves nothing unchecked.
ALIKE = "it is like one that was"
FAILS_ON_CPU = "it fails on the CPU"
FOR_THE_CPU = "datasets and samplers work on the CPU"
IN_BACKWARD = "it is a part of backward, which runs with its forward"
NOTHING_TO_MOVE = "it has no tensor, module or device to move"
SIMULATED = "it runs in a simulation of the program's own"
_HARMLESS = {ALIKE, FAILS_ON_CPU, FOR_THE_CPU, IN_BACKWARD, NOTHING_TO_MOVE, SIMULATED}
# Some of the other reasons.
CALLERS_TENSOR = "it met a CPU tensor or device that may be the caller's"
CRASHED = "its replay crashed"
INTERRUPTED = "the run was interrupted"
HUNG = "its replay hung"
OVER_BUDGET = "it names nothing risky, and the suite is large: see --audit-thorough"
_FAULT = "placewise failed"


def is_fault(reason: str) -> bool:
    return reason.startswith(_FAULT)


class Finding(NamedTuple):
    """An error, with the call that must change and the expression at which it failed."""

    error: Error
    made: Spot | None
    met: Spot | None


@dataclass
class Answer:
    """That of one replay. `problem` says why it checked nothing, and `doubt` why only a part."""

    problem: str = ""
    doubt: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    lines: set[Line] = field(default_factory=set)  # those that ran
    spots: set[Spot] = field(default_factory=set)  # the calls that ran
    imported: list[str] = field(default_factory=list)  # modules of torch and placewise
    # The rest tells what else to try.
    failure: Note | None = None  # an error of the package's own, which may be the replay's fault
    steps: int = 0  # how often a line ran
    size: int = 0  # the elements in the tensors that were moved
    made_twins: bool = False
    has_weights: bool = False
    has_cached: bool = False
    left: list[Line] = field(default_factory=list)  # where a tensor that was left unmoved failed
    parts: list["Answer"] = field(default_factory=list)  # of a fork that made several calls
    probed: dict[Line, str] = field(default_factory=dict)
    result: list[Hashable] = field(default_factory=list)  # on the CPU

    @property
    def is_sound(self) -> bool:
        return not (self.findings or self.problem or self.doubt)

    @classmethod
    def fault(cls, error: BaseException) -> "Answer":
        return cls(f"{_FAULT} ({type(error).__name__}: {error})")


class Skipped(NamedTuple):
    """A call that was not checked in full. `sites` are those that it ran on the CPU."""

    code: CodeType
    name: str
    reason: str
    sites: Mapping[Any, CodeType] = {}
    subject: Hashable = None
    test: str = ""


class Results:
    def __init__(self) -> None:
        self.calls = self.replayed = 0
        self.errors: list[Error] = []
        self.checked: dict[Any, CodeType] = {}  # the sites of calls that were checked in full
        self._skipped: Counter[tuple[str, int, str, str]] = Counter()
        self._unchecked: dict[tuple[str, int, str, str], dict[Any, CodeType]] = {}
        self._notes: dict[Line, Note] = {}
        self._lines: dict[str, set[Line]] = {}  # by device type
        self._spots: set[Spot] = set()

    def skip(self, call: Skipped) -> None:
        key = call.code.co_filename, call.code.co_firstlineno, call.name, call.reason
        self._skipped[key] += 1
        if call.reason not in _HARMLESS:
            self._unchecked.setdefault(key, {}).update(call.sites)

    def add(self, answer: Answer, device: str, call: Skipped) -> None:
        if not answer.problem:
            self._lines.setdefault(device, set()).update(answer.lines)
            self._spots |= answer.spots
        for note in answer.notes:
            self._notes.setdefault((note.file, note.line), note)
        for error, *_ in answer.findings:
            way = f"  Reached through {call.name}" + (f", by {call.test}" if call.test else "")
            text = f"{error.explanation}\n{way}".lstrip("\n")
            error = replace(error, explanation=text, test=call.test)
            self.errors = merged_errors([self.errors, [error]])

    def report(self, options: Options, packages: Packages) -> Report:
        audit = Audit(list(options.audit), list(options.devices), self.calls, self.replayed)
        audit.notes.extend(self._notes[line] for line in sorted(self._notes))
        audit.sources.update(packages.sources())
        for device, lines in self._lines.items():
            files = audit.reached[device] = {}
            for file, line in sorted(lines - set(self._lines_run_in_part(lines))):
                files.setdefault(os.path.realpath(file), []).append(line)
        return Report(errors=self.errors, gaps=list(self._gaps()), audit=audit)

    def _lines_run_in_part(self, lines: set[Line]) -> Iterator[Line]:
        """Such as `x = torch.zeros(n) if x is None else x`."""
        for file in {file for file, _ in lines}:
            calls = (
                it for it in meaning.factories(file) if source.end_of(file, it) not in self._spots
            )
            yield from ((file, call.lineno) for call in calls)

    def _gaps(self) -> Iterator[Gap]:
        for key, count in self._skipped.items():
            file, line, name, reason = key
            kind = FAULT if is_fault(reason) else EXPECTED if reason in _HARMLESS else LIMIT
            if kind == LIMIT and self._unchecked[key].keys() <= self.checked.keys():
                kind, reason = EXPECTED, ALIKE  # Other calls have checked the same code.
            yield Gap(*_entry(file, line), count, kind, reason, name)


def _entry(file: str, line: int) -> tuple[str, int, str]:
    return file, line, linecache.getline(file, line).strip()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Parsing a large package would make Python search all of its memory for garbage many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def concluded(report: Report) -> Report:
    """The merged report of all processes, with what can be told only from the whole."""
    audit = report.audit
    assert audit is not None
    makers = {(file, it.lineno): it for file in audit.sources for it in meaning.factories(file)}
    reached = {(f, n) for files in audit.reached.values() for f in files for n in files[f]}
    unreached = {it: meaning.suspicion(it[0], makers[it]) for it in sorted(makers.keys() - reached)}
    text = "was never reached, and seems to mix a CPU tensor with an argument that may be on a GPU"
    likely = (it for it, rank in unreached.items() if rank == 2 and not meaning.is_ignored(*it))
    notes = [
        Note(*_entry(*it), 1, f"This line {text}")
        for it in likely
        if not meaning.says_cpu_only(*it)
    ]
    causes = {(os.path.realpath(it.cause_line[0]), it.cause_line[1]) for it in report.errors}
    reasons: dict[str, PassedOver] = {}
    for gap in (gap for gap in report.gaps if gap.kind == EXPECTED):
        first = reasons.get(gap.text, PassedOver(gap.text, 0, gap.function))
        reasons[gap.text] = replace(first, count=first.count + gap.count)
    by_line = {(os.path.realpath(it.file), it.line): it for it in (*notes, *audit.notes)}
    audit = replace(
        audit,
        not_replayed=sorted(reasons.values(), key=lambda each: -each.count),
        notes=[by_line[line] for line in sorted(by_line.keys() - causes)],
        lines=len(makers),
        unreached=[
            Entry(*_entry(*it), 0) for it in sorted(unreached, key=lambda it: -unreached[it])
        ],
    )
    errors = sorted(report.errors, key=lambda error: error.cause_line)
    return replace(report, errors=errors, gaps=[*report.gaps, *_faults(report, audit)], audit=audit)


def _faults(report: Report, audit: Audit) -> Iterator[Gap]:
    files = {os.path.realpath(gap.file) for gap in report.gaps}.union(*audit.reached.values())
    called = [audit.sources[file] for file in files & audit.sources.keys()]
    is_full = audit.calls and not (report.tests and report.tests.partial)
    for name in audit.packages:
        if not has_files(audit, name):
            yield Gap.fault(Packages([name]).complaint() or f"{name} has no Python files")
        elif is_full and not any(is_file_of(name, file) for file in called):
            yield Gap.fault(f"{name} was never called")


def has_files(audit: Audit, package: str) -> bool:
    return any(is_file_of(package, file) for file in audit.sources.values())


def is_file_of(package: str, short_path: str) -> bool:
    return f"{short_path.removesuffix('.py')}/".startswith(f"{package.replace('.', '/')}/")
