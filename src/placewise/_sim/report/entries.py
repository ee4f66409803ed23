"""A report and its entries: plain values, which docs/report-format.md describes field by field."""

from dataclasses import asdict, dataclass, field
from typing import Any

VERSION = 1

# The kinds of error.
COLLECTED = "collected"  # a placement error that `keep_going` spared the program
RAISED = "raised"  # one that the program got, and may have caught
STALE_READ = "stale read"  # a read that CUDA allows, of values that may not have arrived


@dataclass(frozen=True)
class Entry:
    """Something that happened `count` times at one line of the program, whose text is `source`."""

    file: str
    line: int
    source: str
    count: int


@dataclass(frozen=True)
class Error(Entry):
    """One root cause, at its first failing call. `cause` is where the tensor at fault was made."""

    kind: str
    type: str
    message: str
    explanation: str
    cause: str
    stack: list[str]
    ranks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Transfer(Entry):
    bytes: int
    bytes_to_gpu: int
    bytes_to_cpu: int


@dataclass(frozen=True)
class Wait(Entry):
    reasons: list[str]


@dataclass(frozen=True)
class Allocation(Entry):
    """The `count` tensors from one line that were alive together."""

    bytes: int


@dataclass(frozen=True)
class Memory:
    """One GPU as one process used it. A point of a curve is the most in `stride` allocations."""

    gpu: int
    rank: int | None
    capacity: int
    peak_allocated: int
    peak_reserved: int
    out_of_memory: int
    at_peak: list[Allocation]
    stride: int
    allocated: list[int]
    reserved: list[int]


@dataclass(frozen=True)
class Report:
    """What a simulation found. `str()` gives the table for a terminal."""

    model: str
    recorded: bool
    processes: int
    errors: list[Error]
    transfers: list[Transfer]
    waits: list[Wait]
    peak_memory: list[int]
    memory: list[Memory]

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        if data.get("version") != VERSION:
            raise ValueError(
                f"this report has version {data.get('version')!r}, and placewise reads version "
                f"{VERSION}. Use the release of placewise that wrote it"
            )
        return cls(
            data["model"],
            data["recorded"],
            data["processes"],
            [Error(**entry) for entry in data["errors"]],
            [Transfer(**entry) for entry in data["transfers"]],
            [Wait(**entry) for entry in data["waits"]],
            data["peak_memory"],
            [
                Memory(**{**gpu, "at_peak": [Allocation(**entry) for entry in gpu["at_peak"]]})
                for gpu in data["memory"]
            ],
        )

    def __str__(self) -> str:
        from .terminal import lines_of

        return "\n".join(lines_of(self)) or "placewise: nothing to report"
