"""A report as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from . import Report, wording
from .rows import EXPECTED, Audit, Entry, Error, Memory
from .step_time import StepTime, duration
from .terminal import Row, audit_sections, by_bytes, by_count, file_lines, remark_lines
from .verdict import Verdict
from .wording import counted, size

_OPEN_ROWS = 8
_NO_VALUES = "Large tensors held no values"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page_of(report: Report, verdict: Verdict) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    machine = counted(len(report.peak_memory), f"simulated {report.model} GPU")
    if report.audit:
        machine = f"An audit on simulated {' and '.join(report.audit.devices)}"
    processes = f", used by {report.processes} processes" if report.processes > 1 else ""
    gaps = [(gap, f"{gap.count:,}", gap.text) for gap in report.gaps if gap.kind != EXPECTED]
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>placewise report</title><style>\n{style}</style></head><body>",
        f"<h1{' class=alarm' * bool(verdict.status)}>{_text(verdict.lines[-1])}</h1>"
        f"<p class=aside>{_text(machine)}{processes}. "
        f"{'Everything was computed on the CPU' if report.values else _NO_VALUES}.</p>",
        *(_audit(report, report.audit) if report.audit else _recording(report)),
        *(["<h2>Not checked</h2>", *_ranking(("Times", "Why"), gaps)] if gaps else ()),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _recording(report: Report) -> Iterator[str]:
    """Errors come first if there are any, and memory if that is what the run is about."""
    waits = sum(entry.count for entry in report.waits)
    transferred = size(sum(entry.bytes for entry in report.transfers))
    ran_out = any(gpu.out_of_memory for gpu in report.memory)
    peak = "peak, and out of memory" if ran_out else "estimated peak"
    by_waits = _ranking(("Waits", "Why"), by_count(report.waits))
    sections = [
        ("waits", f"{waits:,}", "waits for a GPU", False, by_waits),
        ("transfers", transferred, "transferred", False, _transfers(report)),
    ]
    memory = _memory(report.memory, report.device)
    place = 0 if ran_out or not report.values else len(sections)
    sections.insert(place, ("memory", size(max(report.peak_memory)), peak, ran_out, memory))
    if time := report.step_time:
        label = "a step, estimated" if time.steps else "the run, estimated"
        sections.insert(place + 1, ("time", time.range(), label, False, _time(time)))
    if count := len(report.errors):
        label = f"error{'s' * (count != 1)}"
        sections.insert(0, ("errors", f"{count:,}", label, True, _errors(report.errors)))
    if report.sizing:
        yield _pre(report.sizing.details)
    yield "<nav>"
    for name, figure, label, is_alarm, _ in sections:
        yield f'<a href="#{name}"{" class=alarm" * is_alarm}><b>{figure}</b>{label}</a>'
    yield "</nav>"
    for name, *_, content in sections:
        yield from (f"<h2 id={name}>{name.title()}</h2>", *content)
    if report.choices:
        yield "<h2>Lines where a GPU is free to choose</h2>"
        yield from _ranking(("Times", "What was chosen"), by_count(report.choices))
    if not report.values:
        yield "<h2>Lines that needed values</h2>"
        yield from _ranking(("Times", "What happened"), by_count(report.unknown_reads))
    yield _pre([*remark_lines(report.gaps), *file_lines(report.scratch, report.made_up_files)])


def _audit(report: Report, audit: Audit) -> Iterator[str]:
    """The heading has the counts. Here every item is listed, which a terminal cuts short."""
    yield from _errors(report.errors)
    for heading, items, _ in audit_sections(audit, report.gaps):
        yield f"<h3>{_text(heading[0].upper() + heading[1:])}</h3>{_pre(items)}"


def _pre(lines: Iterable[str]) -> str:
    text = _text("\n".join(lines))
    return text and f"<pre>{text}</pre>"


def _text(text: str) -> str:
    """Every string that comes from the program passes through here."""
    return html.escape("\n".join(map(wording.printable, text.split("\n"))))


def _errors(errors: list[Error]) -> Iterator[str]:
    for error in errors:
        yield (
            f"<article><h3>{_place(error)}"
            f"<span class=aside>{_text(wording.frequency(error))}</span></h3>"
            f"<code>{_text(error.source)}</code>"
            f"<p><b>{_text(error.type)}:</b> {_text(error.message)}</p>"
        )
        yield _pre(line.removeprefix("  ") for line in error.explanation.split("\n"))
        yield _pre(wording.diff(error.edits))
        if len(error.stack) > 1:
            yield f"<details><summary>Calls that led here</summary>{_pre(error.stack)}</details>"
        yield "</article>"


def _transfers(report: Report) -> Iterator[str]:
    rows = []
    for entry in report.transfers:
        way = "to a GPU" if entry.bytes_to_gpu else "to the CPU"
        way = "both ways" if entry.bytes_to_gpu and entry.bytes_to_cpu else way
        rows.append((entry, size(entry.bytes), f"{entry.count:,} {way}"))
    return _ranking(("Bytes", "Copies"), rows, "bytes")


def _memory(gpus: list[Memory], device: str) -> Iterator[str]:
    yield f"<p class=aside>{wording.ESTIMATE if gpus else 'None.'}</p>"
    for memory in gpus:
        yield (
            f"<h3>{_text(wording.gpu_name(memory, device))}"
            f"<span class=aside>peak of {wording.peak_summary(memory)}</span></h3>"
            f"{_chart(memory)}<p class=legend><i class=allocated></i>allocated"
            "<i class=reserved></i>reserved</p>"
        )
        if memory.outside:
            beside = f"The context and NCCL's buffers take {size(memory.outside)} beside this."
            yield f"<p class=aside>{beside}</p>"
        if peak := memory.peak_allocated:
            uses = [(size(count), count / peak, use) for use, count in memory.by_use.items()]
            yield from _shares(("At the peak", "Use"), uses)
        yield from _ranking(("At the peak", "Count"), by_bytes(memory.at_peak, "tensor"), "bytes")


def _time(time: StepTime) -> Iterator[str]:
    yield f"<p>On this GPU {_text(time.summary())}.</p>"
    yield f"<p class=aside>{_text(' '.join(time.caveats()))}</p>"
    shares = [(duration(time.kinds[kind]), share, kind) for kind, share in time.shares.items()]
    yield from _shares(("Time", "Kind"), shares)
    yield from _ranking(("Time", "Mostly"), time.rows(), "seconds")


def _shares(titles: tuple[str, str], rows: list[tuple[str, float, str]]) -> Iterator[str]:
    yield f"<table><tr><th>{titles[0]}</th><th>Share</th><th>{titles[1]}</th></tr>"
    for figure, share, name in rows:
        yield (
            f'<tr><td class=bar style="--share:{share:.1%}">{figure}</td>'
            f"<td>{share:.0%}</td><td>{_text(name)}</td></tr>"
        )
    yield "</table>"


def _ranking(titles: tuple[str, str], rows: Sequence[Row], amount: str = "count") -> Iterator[str]:
    """Each bar shows the field `amount` of its entry."""
    if not rows:
        yield "<p class=aside>None.</p>"
        return
    most = max(getattr(entry, amount) for entry, *_ in rows) or 1
    cells = [
        f'<tr><td class=bar style="--share:{getattr(entry, amount) / most:.1%}">{figure}</td>'
        f"<td>{_text(remark)}</td><td>{_place(entry)}</td>"
        f"<td><code>{_text(entry.source)}</code></td></tr>\n"
        for entry, figure, remark in rows
    ]
    heads = "".join(f"<th>{title}</th>" for title in (*titles, "Line", "Source"))
    yield f"<table><tr>{heads}</tr>{''.join(cells[:_OPEN_ROWS])}</table>"
    if rest := cells[_OPEN_ROWS:]:
        summary = f"<summary>{counted(len(rest), 'more line')}</summary>"
        yield f"<details>{summary}<table>{''.join(rest)}</table></details>"


def _place(entry: Entry) -> str:
    return f'<span title="{_text(entry.file)}">{_text(wording.place(entry))}</span>'


# One GPU's memory over time, as inline SVG. It holds no text of the program's.


_WIDTH, _HEIGHT = 920, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 910, 26, 220


def _chart(memory: Memory) -> str:
    highest = max(memory.peak_reserved, 1)
    if memory.out_of_memory or memory.capacity <= 1.5 * highest:
        highest = memory.capacity
    step = 1 << max(highest.bit_length() - 3, 0)  # for four to eight round ticks

    def y(amount: int) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * amount / highest, 1)

    parts = [
        f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{_tick(tick)}</text>'
        for tick in range(0, highest + 1, step)
    ]
    for name, curve in (("reserved", memory.reserved), ("allocated", memory.allocated)):
        points = " ".join(_steps([y(amount) for amount in curve]))
        parts.append(f'<polygon class="{name}" points="{points}"/>')
    if highest == memory.capacity:
        parts.append(f'<line class="limit" x1="{_LEFT}" x2="{_RIGHT}" y1="{_TOP}" y2="{_TOP}"/>')
    if memory.peak_allocated in memory.allocated:
        position = memory.allocated.index(memory.peak_allocated) + 0.5
        parts.append(_peak(_x(position, len(memory.allocated)), y(memory.peak_allocated), memory))
    parts.append(
        f'<text x="{_LEFT}" y="{_HEIGHT - 10}">start</text>'
        f'<text x="{_RIGHT}" y="{_HEIGHT - 10}" text-anchor="end">'
        f"{'about ' * (memory.stride > 1)}{len(memory.allocated) * memory.stride:,} allocations"
        "</text>"
    )
    label = f"Memory over time, with a peak of {size(memory.peak_allocated)}"
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
        f"{''.join(parts)}</svg>"
    )


def _tick(amount: int) -> str:
    return size(amount).replace(".00", "") if amount else "0"


def _x(position: float, count: int) -> float:
    return round(_LEFT + (_RIGHT - _LEFT) * position / count, 1)


def _steps(heights: list[float]) -> Iterator[str]:
    yield f"{_LEFT},{_BOTTOM}"
    for position, height in enumerate(heights):
        yield f"{_x(position, len(heights))},{height} {_x(position + 1, len(heights))},{height}"
    yield f"{_RIGHT},{_BOTTOM}"


def _peak(x: float, y: float, memory: Memory) -> str:
    anchor = "start" if x < _LEFT + 60 else "end" if x > _RIGHT - 60 else "middle"
    return (
        f'<circle class="peak" cx="{x}" cy="{y}" r="4.5"/>'
        f'<text class="peak" x="{x}" y="{y - 10}" text-anchor="{anchor}">'
        f"peak {size(memory.peak_allocated)}</text>"
    )
