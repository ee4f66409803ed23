"""Words and numbers that the terminal, the page and exceptions share."""

import os
import re
from collections import Counter

from .rows import AUDITED, LIMIT, RACE, RAISED, STALE_READ, Edit, Entry, Error, Gap, Memory

ESTIMATE = (
    "Memory is an estimate. It leaves out cuDNN's workspace and some kernels' temporaries, and a "
    "GPU's kernels may save other tensors than the CPU's."
)


def size(count: int) -> str:
    """`format_size` in c10/core/CachingDeviceAllocator.h."""
    if count <= 1024:
        return f"{count} bytes"
    power = 1 if count <= 1 << 20 else 2 if count <= 1 << 30 else 3
    return f"{count / 1024**power:.2f} {' KMG'[power]}iB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """One line of `text`, with its control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def inert(text: str) -> str:
    """One line of `text` that neither a terminal nor GitHub's runner obeys.

    The runner takes a command from a line that starts with `::`, and from `##[` anywhere in one.
    """
    return re.sub(r"^\s*:(?=:)|##(?=\[)", r"\g<0>\\", printable(text))


def place(entry: Entry) -> str:
    """`file:line`, short where the file is under the working folder or in a package."""
    file = entry.file.rpartition(f"-packages{os.sep}")[2]
    try:
        file = file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The program has deleted its working folder.
        file = entry.file
    return f"{inert(file)}:{entry.line}" if entry.line else inert(file)


def quoted(entry: Entry) -> str:
    """`file:line: source`."""
    return f"{place(entry)}: {inert(entry.source)}" if entry.source else place(entry)


def diff(edits: list[Edit]) -> list[str]:
    lines: list[str] = []
    for edit in edits:
        lines += (f"@@ {place(Entry(edit.file, edit.line, '', 1))}", f"-{edit.old}")
        lines += (f"+{line}" for line in edit.new.split("\n"))
    return lines


def frequency(error: Error) -> str:
    """How often an error came, and to whom."""
    if error.kind == AUDITED:
        return f"on {' and '.join(error.devices)}"
    text = "once" if error.count == 1 else f"{error.count:,} times"
    if error.ranks:
        text += f", on rank{'s' * (len(error.ranks) > 1)} {', '.join(map(str, error.ranks))}"
    return f"raised {text}" if error.kind == RAISED else text


def headline(errors: list[Error]) -> str:
    """`2 placement errors and 1 race`."""
    nouns = Counter(map(_noun, errors))
    return " and ".join(counted(number, noun) for noun, number in sorted(nouns.items()))


def _noun(error: Error) -> str:
    if error.kind in (STALE_READ, AUDITED):
        return "device bug" if error.kind == AUDITED else "stale read"
    return "race" if error.rule == RACE else "placement error"


def unchecked_functions(gaps: list[Gap]) -> list[Gap]:
    """The first limit that an audit met in each function."""
    limits = sorted(
        (gap for gap in gaps if gap.kind == LIMIT), key=lambda g: (g.file, g.line, g.text)
    )
    return list({(gap.file, gap.function): gap for gap in reversed(limits)}.values())[::-1]


def gpu_name(memory: Memory, device: str) -> str:
    return f"{device}:{memory.gpu}" + ("" if memory.rank is None else f" (rank {memory.rank})")


def peak_summary(memory: Memory) -> str:
    text = (
        f"{size(memory.peak_allocated)} allocated and {size(memory.peak_reserved)} reserved, "
        f"of {size(memory.capacity)}"
    )
    if memory.out_of_memory:
        text += f"; out of memory {counted(memory.out_of_memory, 'time')}"
    else:
        left = (memory.limit or memory.capacity) - (memory.needed or memory.peak_reserved)
        text += f"; {size(left)} left"
    return text
