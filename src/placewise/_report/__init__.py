"""What one run shows: placement errors, transfers, waits and memory, and their renderings.

It imports no torch, since the process that writes a report may never have loaded it.
"""

import functools
import itertools
import operator
import typing
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any, TypeVar

from . import terminal
from .rows import AUDITED, Audit, Entry, Error, Gap, Memory, Sizing, Tests, Transfer, Wait
from .step_time import StepTime
from .wording import ESTIMATE

VERSION = 1

_Entry = TypeVar("_Entry", bound=Entry)
_SUMS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("count", "bytes", "bytes_to_gpu", "bytes_to_cpu"), operator.add),
    **dict.fromkeys(("reasons", "ranks", "devices"), lambda one, other: sorted({*one, *other})),
    **dict.fromkeys(("fatal", "edits"), lambda one, other: one or other),
}
_fields_of = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class Report:
    """What a run found, and what it could not check. `str()` gives the table for a terminal."""

    model: str = ""
    recorded: bool = False
    processes: int = 0
    errors: list[Error] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    peak_memory: list[int] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    device: str = "cuda"
    values: bool = True
    unknown_reads: list[Wait] = field(default_factory=list)
    audit: Audit | None = None
    operations: int = 0
    gaps: list[Gap] = field(default_factory=list)
    tests: Tests | None = None
    choices: list[Wait] = field(default_factory=list)  # those of a strict run
    scratch: str = ""  # the folder with what a command without values wrote
    made_up_files: list[str] = field(default_factory=list)  # new ones that were left in place
    sizing: Sizing | None = None
    step_time: StepTime | None = None

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        """Fields that this release does not know are passed over."""
        if data.get("version") != VERSION:
            raise ValueError(
                f"this report has version {data.get('version')!r}, and placewise reads version "
                f"{VERSION}. Use the release of placewise that wrote it"
            )
        report: Report = _built(cls, data)
        return report

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the JSON form, and so names nothing private."""
        return Report.from_json, (self.to_json(),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pickles of 0.1 and 0.2 hold the rows themselves, with fewer fields."""
        vars(self).update(vars(_built(Report, state)))

    def __str__(self) -> str:
        return "\n".join(lines_of(self)) or "placewise: nothing to report"


Report.__module__ = "placewise"


def _built(kind: Any, value: Any) -> Any:
    """The value of the type `kind` that `asdict` turns into `value`."""
    if value is None:
        return None
    if hasattr(kind, "__dataclass_fields__"):
        given, kinds = value if isinstance(value, dict) else vars(value), _fields_of(kind)
        return kind(**{name: _built(kinds[name], given[name]) for name in kinds.keys() & given})
    inner = typing.get_args(kind)
    if not inner or not is_dataclass(inner[0]):
        return value
    if typing.get_origin(kind) is list:
        return [_built(inner[0], item) for item in value]
    return _built(inner[0], value)  # The row is optional.


def lines_of(report: Report) -> list[str]:
    """What went wrong, what was not checked, and then the top of each ranking."""
    if report.audit:
        return list(terminal.audit_lines(report.audit, report.errors, report.gaps))
    lines = terminal.error_lines(report.errors)
    if report.recorded and not report.sizing:
        lines += terminal.memory_lines(report.memory, report.device)
        lines += terminal.traffic_lines(report.waits, report.transfers)
        lines += report.step_time.details() if report.step_time else ()
        lines += [f"placewise: {ESTIMATE}"] * bool(report.memory and not report.values)
    lines += terminal.choice_lines(report.choices)
    if not report.values:
        lines += terminal.unknown_read_lines(report.unknown_reads)
        lines += terminal.file_lines(report.scratch, report.made_up_files)
    lines += terminal.remark_lines(report.gaps)
    return [*lines, *(report.sizing.details if report.sizing else ())]


def merged(reports: Sequence[Report]) -> Report:
    """Counts and bytes add up. A GPU's peak is the highest that any one process reached."""
    memory = [gpu for report in reports for gpu in report.memory]
    peaks = itertools.zip_longest(*(report.peak_memory for report in reports), fillvalue=0)
    times = (report.step_time for report in reports if report.step_time)
    audits = [report.audit for report in reports if report.audit]
    return replace(
        reports[0],
        recorded=any(report.recorded for report in reports),
        processes=sum(report.processes for report in reports),
        errors=merged_errors(report.errors for report in reports),
        transfers=ranked_transfers(entry for report in reports for entry in report.transfers),
        waits=ranked_waits(entry for report in reports for entry in report.waits),
        peak_memory=list(map(max, peaks)),
        memory=sorted(memory, key=lambda gpu: (gpu.gpu, gpu.rank or 0)),
        values=all(report.values for report in reports),
        unknown_reads=ranked_waits(entry for report in reports for entry in report.unknown_reads),
        audit=functools.reduce(_both_audits, audits) if audits else None,
        choices=ranked_waits(entry for report in reports for entry in report.choices),
        scratch=next((report.scratch for report in reports if report.scratch), ""),
        made_up_files=sorted({file for report in reports for file in report.made_up_files}),
        step_time=max(times, key=lambda time: time.seconds, default=None),
        operations=sum(report.operations for report in reports),
        gaps=_counted_gaps(gap for report in reports for gap in report.gaps),
    )


def since(now: Report, earlier: Report) -> Report:
    """The operations, gaps, errors and choices that `now` has gained. The rest is left as it is."""
    counts = {identity: error.count for identity, error in _identified(earlier.errors)}
    gains = ((e, e.count - counts.get(identity, 0)) for identity, e in _identified(now.errors))
    return replace(
        now,
        errors=[replace(error, count=gain) for error, gain in gains if gain > 0],
        choices=[entry for entry in now.choices if entry not in earlier.choices],
        operations=now.operations - earlier.operations,
        gaps=_counted_gaps([*now.gaps, *(replace(gap, count=-gap.count) for gap in earlier.gaps)]),
    )


def counts_of(report: Report) -> Report:
    """The part that every enclosing run gets: how much was checked, and what was not."""
    return Report(operations=report.operations, gaps=report.gaps)


def _both_audits(one: Audit, other: Audit) -> Audit:
    reached: dict[str, dict[str, list[int]]] = {}
    for device, files in (*one.reached.items(), *other.reached.items()):
        so_far = reached.setdefault(device, {})
        for file, lines in files.items():
            so_far[file] = sorted({*so_far.get(file, ()), *lines})
    notes = {(note.file, note.line): note for note in (*other.notes, *one.notes)}
    return replace(
        one,
        calls=one.calls + other.calls,
        replayed=one.replayed + other.replayed,
        notes=[notes[line] for line in sorted(notes)],
        sources=one.sources | other.sources,
        reached=reached,
    )


def merged_errors(lists: Iterable[Sequence[Error]]) -> list[Error]:
    return _summed(pair for errors in lists for pair in _identified(errors))


def _identified(errors: Sequence[Error]) -> Iterator[tuple[Hashable, Error]]:
    """Messages differ by rank, so they play no part. Look-alikes of one process stay apart.

    An audit lists a cause once, wherever it is met.
    """
    seen: Counter[tuple[str, str, int, str]] = Counter()
    for error in errors:
        met = ("", 0) if error.kind == AUDITED else (error.file, error.line)
        look = error.kind, *met, error.cause
        seen[look] += 1
        yield (look, seen[look]), error


def ranked_transfers(transfers: Iterable[Transfer]) -> list[Transfer]:
    """One entry a line, the most bytes first."""
    lines = _summed(((entry.file, entry.line), entry) for entry in transfers)
    return sorted(lines, key=lambda entry: (-entry.bytes, entry.file, entry.line))


def ranked_waits(waits: Iterable[_Entry]) -> list[_Entry]:
    """One entry a line, the most frequent first."""
    lines = _summed(((entry.file, entry.line), entry) for entry in waits)
    return sorted(lines, key=lambda entry: (-entry.count, entry.file, entry.line))


def _counted_gaps(gaps: Iterable[Gap]) -> list[Gap]:
    alike = _summed((replace(gap, count=0, fatal=False), gap) for gap in gaps)
    return [gap for gap in alike if gap.count > 0]


def _summed(keyed: Iterable[tuple[Hashable, _Entry]]) -> list[_Entry]:
    """One entry for each key. A field that is not in `_SUMS` is that of the first."""
    found: dict[Hashable, _Entry] = {}
    for key, entry in keyed:
        if first := found.get(key):
            old, new = vars(first), vars(entry)
            entry = replace(first, **{n: _SUMS[n](old[n], new[n]) for n in _SUMS.keys() & old})
        found[key] = entry
    return list(found.values())
