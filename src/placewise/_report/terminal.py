"""A report as lines for a terminal, or for the log of a CI job."""

import os
from collections.abc import Iterator, Sequence

from . import wording
from .rows import EXPECTED, Allocation, Audit, Entry, Error, Gap, Memory, Transfer, Wait
from .wording import counted, inert, size

_MOST_ROWS, _MOST_LINES = 5, 10
_WIDEST_SOURCE = 60

Row = tuple[Entry, str, str]  # with its figure and its remark


def traffic_lines(waits: list[Wait], transfers: list[Transfer]) -> Iterator[str]:
    yield f"placewise: {counted(sum(entry.count for entry in waits), 'wait')} for a GPU"
    yield from table(by_count(waits))
    yield (
        f"placewise: {counted(sum(entry.count for entry in transfers), 'transfer')}, "
        f"{size(sum(entry.bytes_to_gpu for entry in transfers))} to a GPU and "
        f"{size(sum(entry.bytes_to_cpu for entry in transfers))} to the CPU"
    )
    yield from table(by_bytes(transfers, "transfer"))


def unknown_read_lines(reads: list[Wait]) -> Iterator[str]:
    """Every line that needed values is listed, since each may have changed the run's course."""
    yield f"placewise: large tensors had no values; {counted(len(reads), 'line')} needed some"
    yield from table(by_count(reads), len(reads))


def file_lines(scratch: str, files: list[str]) -> Iterator[str]:
    """What became of the files that a run without values wrote."""
    if scratch:
        yield f"placewise: the run's own versions of files are in {inert(scratch)}"
    if files:
        yield f"placewise: these new files may hold made-up values: {inert(', '.join(files))}"


def choice_lines(choices: list[Wait]) -> Iterator[str]:
    if choices:
        yield f"placewise: a GPU is free to choose at {counted(len(choices), 'line')}"
        yield from table(by_count(choices), _MOST_LINES)


def remark_lines(gaps: list[Gap]) -> Iterator[str]:
    return (f"placewise: {inert(gap.text)}" for gap in gaps if gap.kind == EXPECTED)


def by_count(entries: Sequence[Wait]) -> list[Row]:
    return [(entry, f"{entry.count:,}", ", ".join(entry.reasons)) for entry in entries]


def by_bytes(entries: Sequence[Transfer | Allocation], noun: str) -> list[Row]:
    return [(entry, size(entry.bytes), counted(entry.count, noun)) for entry in entries]


def error_lines(errors: list[Error]) -> list[str]:
    lines = [f"placewise: {wording.headline(errors)}"] if errors else []
    for number, error in enumerate(errors, 1):
        lines.append(f"  {number}. {wording.quoted(error)}  ({wording.frequency(error)})")
        details = f"{error.type}: {error.message}\n{error.explanation}".rstrip().split("\n")
        lines += (f"     {inert(line)}" for line in details)
        lines += (f"     {inert(line)}" for line in wording.diff(error.edits))
    return lines


def audit_lines(audit: Audit, errors: list[Error], gaps: list[Gap]) -> Iterator[str]:
    """The findings come last, where they stay on the screen."""
    for heading, items, most in audit_sections(audit, gaps):
        yield f"placewise: {heading}"
        yield from (f"  {line}" for item in items[:most] for line in item.split("\n"))
        if len(items) > most:
            yield f"  and {len(items) - most:,} more, which a report file lists"
    yield from error_lines(errors)
    yield from (f"placewise: {inert(line)}" for line in audit.fixed)
    if (diffs := sum(bool(error.edits) for error in errors)) and not audit.fixed:
        yield f"placewise: --audit-fix applies the {counted(diffs, 'diff')}"


def audit_sections(audit: Audit, gaps: list[Gap]) -> Iterator[tuple[str, list[str], int]]:
    """What was checked: each heading, its items, and how many of them a terminal shows."""
    calls = f"{audit.replayed:,} of {counted(audit.calls, 'call')} into {', '.join(audit.packages)}"
    skips = [
        inert(f"{each.count:>7,} not replayed: {each.reason} (as {each.example})")
        for each in audit.not_replayed
    ]
    yield f"replayed {calls} on {' and '.join(audit.devices)}", skips, len(skips)
    if functions := wording.unchecked_functions(gaps):
        named = [inert(f"{wording.place(gap)}: {gap.function}: {gap.text}") for gap in functions]
        yield f"{counted(len(named), 'function')} not checked in full", named, 2 * _MOST_LINES
    if audit.lines:
        lines = f"{audit.lines - len(audit.unreached):,} of the {counted(audit.lines, 'line')}"
        heading = f"replays reached {lines} where tensors are made"
        unreached = list(map(wording.quoted, audit.unreached))
        yield f"{heading}. The others:" if unreached else heading, unreached, _MOST_LINES
    if audit.gpu_tests:
        which = "skipped for want of a GPU, or with a device option"
        yield f"--simulate-gpus=2 would run {counted(audit.gpu_tests, 'test')} {which}", [], 0
    if audit.baseline_size is not None:
        yield f"the baseline now has {counted(audit.baseline_size, 'finding')}", [], 0
    elif audit.mended:
        mended = f"the baseline has {counted(audit.mended, 'finding')} that no longer fails"
        yield f"{mended}; --audit-update-baseline removes such entries", [], 0
    if notes := [f"{wording.quoted(note)}\n  {inert(note.text)}" for note in audit.notes]:
        yield f"{counted(len(notes), 'note')}, which will not fail the run", notes, 2 * _MOST_LINES


def memory_lines(gpus: list[Memory], device: str) -> Iterator[str]:
    fullest = max(gpus, key=lambda memory: memory.peak_allocated, default=None)
    for memory in gpus:
        name = wording.gpu_name(memory, device)
        yield f"placewise: estimated peak of {name}: {wording.peak_summary(memory)}"
        if memory is fullest:  # Ranks are usually alike.
            if memory.by_use:
                yield f"  {', '.join(f'{use} {size(n)}' for use, n in memory.by_use.items())}"
            yield from table(by_bytes(memory.at_peak, "tensor"))


def table(rows: Sequence[Row], most: int = _MOST_ROWS) -> Iterator[str]:
    """The first rows, each with its figure, its remark, its place and its source line."""
    cells = [(figure, inert(remark), wording.place(entry)) for entry, figure, remark in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for (figure, remark, place), (entry, *_) in zip(cells, rows, strict=False):
        source = inert(entry.source)
        if len(source) > _WIDEST_SOURCE:
            source = f"{source[: _WIDEST_SOURCE - 3]}..."
        line = f"  {figure:>{widths[0]}}  {remark:<{widths[1]}}  {place:<{widths[2]}}  {source}"
        yield line.rstrip()
    if len(rows) > most:
        yield f"  and {counted(len(rows) - most, 'more line')}"


def annotations(errors: list[Error], workspace: str) -> list[str]:
    """GitHub's workflow commands, which show each error beside the line that caused it."""
    lines = []
    for error in errors:
        file, line = error.cause_line
        file = os.path.relpath(os.path.realpath(file), os.path.realpath(workspace))
        file = _escaped(file).replace(":", "%3A").replace(",", "%2C")
        text = f"{wording.place(error)}: {error.type}: {error.message}\n{error.explanation}"
        title = f"Fails on {' and '.join(error.devices)}"
        lines.append(f"::error file={file},line={line},title={title}::{_escaped(text)}")
    return lines


def _escaped(text: str) -> str:
    return "%0A".join(inert(line).replace("%", "%25") for line in text.split("\n"))
