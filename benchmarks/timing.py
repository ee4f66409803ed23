"""Ratios measured side by side: interleaved, best of several rounds, on one thread."""

import gc
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Work = Callable[[], object]
Timer = Callable[[int], float]  # From a number of calls to the seconds that they took.


@dataclass(frozen=True)
class Row:
    """One line of the table. `ratio` is held to `at_least` or `at_most`, if either is given."""

    work: str
    against: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def cells(self) -> tuple[str, ...]:
        if self.at_least is not None:
            target, met = f">= {self.at_least:g}", self.ratio >= self.at_least
        elif self.at_most is not None:
            target, met = f"<= {self.at_most:g}", self.ratio <= self.at_most
        else:
            return self.work, self.against, f"{self.ratio:.2f}", "", "", self.detail
        verdict = "met" if met else "MISSED"
        return self.work, self.against, f"{self.ratio:.2f}", target, verdict, self.detail


def timer(work: Work) -> Timer:
    """Times calls of `work` with the garbage collector off, as `timeit` does."""

    def run(calls: int) -> float:
        gc.disable()
        try:
            start = time.perf_counter()
            for _ in range(calls):
                work()
            return time.perf_counter() - start
        finally:
            gc.enable()

    return run


def best_of(
    timers: Mapping[str, Timer], rounds: int = 15, seconds: float = 0.01
) -> dict[str, float]:
    """The least seconds per call of each timer, over rounds in which each runs for `seconds`.

    A timer may set things up outside the time that it reports, such as a simulation.
    """
    calls = {}
    for name, run in timers.items():
        run(1)  # Warms caches and imports.
        calls[name] = max(1, round(seconds / run(1)))
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(rounds):
        for name, run in timers.items():
            best[name] = min(best[name], run(calls[name]) / calls[name])
    return best


def best_times(works: Mapping[str, Work], rounds: int = 15) -> dict[str, float]:
    """`best_of` for plain callables."""
    return best_of({name: timer(work) for name, work in works.items()}, rounds)


def duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def table(rows: Iterable[Row]) -> str:
    """The rows as a Markdown table."""
    lines = [("Work", "Against", "Ratio", "Target", "", "Time"), *(row.cells for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
