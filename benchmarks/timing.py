"""Ratios measured side by side: interleaved, best of several rounds, on one thread."""

import gc
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

Work = Callable[[], object]
Timer = Callable[[int], float]  # From a number of calls to the seconds that they took.


class Row(NamedTuple):
    """One line of the table. `ratio` is placewise's cost over the other's, so lower is better."""

    work: str
    compared_with: str
    ratio: float
    seconds: float | None = None  # placewise's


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
        if float(f"{seconds:.3g}") >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def table(rows: Iterable[Row]) -> str:
    """The rows as the Markdown table of docs/benchmarks.md."""
    lines = ["| Work | Compared with | Ratio | placewise's time |", "|---|---|---:|---:|"]
    for work, other, ratio, seconds in rows:
        time = "" if seconds is None else duration(seconds)
        lines.append(f"| {work} | {other} | {ratio:.2f} | {time} |")
    return "\n".join(lines)
