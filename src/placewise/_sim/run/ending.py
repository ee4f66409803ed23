"""What becomes of a run's report: its files, its table, and whether the run has failed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from placewise._sim.report import output, terminal
from placewise._sim.report.entries import COLLECTED, STALE_READ, Report
from placewise._sim.report.wording import inert


class Ending(NamedTuple):
    lines: list[str]
    failed: bool


def publish(
    report: Report, files: Sequence[str], kinds: Collection[str] = (COLLECTED, STALE_READ)
) -> Ending:
    """Write the files. The table lists errors of these `kinds`, since the others were shown."""
    errors = [error for error in report.errors if error.kind in kinds]
    lines = terminal.lines_of(replace(report, errors=errors))
    failed = any(error.kind == COLLECTED for error in errors)
    for file in files:
        try:
            output.write(report, file)
            lines.append(f"placewise: the report is in {inert(file)}")
        except OSError as error:
            lines.append(f"placewise: cannot write the report to {inert(file)}: {error.strerror}")
            failed = True
    return Ending(lines, failed)
