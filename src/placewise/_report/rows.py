"""The rows of a report: plain values, which docs/reference.md describes field by field."""

import enum
from dataclasses import dataclass, field

# The kinds of error.
COLLECTED = "collected"  # a placement error that `keep_going` spared the program
RAISED = "raised"  # one that the program got, and may have caught
AUDITED = "audit"  # one that the replay of a call met
STALE_READ = "stale read"  # in reports of version 0.1, for what is now a race

# The kinds of gap.
EXPECTED = "expected"  # There was nothing to check, or a stand-in was used.
LIMIT = "limit"  # placewise cannot check it.
FAULT = "fault"  # placewise should have checked it and could not, which fails the run.

RACE = "race"  # the `rule` of an error that is one


@dataclass(frozen=True)
class Entry:
    """Something that happened `count` times at one line of the program, whose text is `source`."""

    file: str
    line: int
    source: str
    count: int


class FixKind(enum.StrEnum):
    PASS_DEVICE = "pass device"  # to the call that makes the tensor
    MOVE_RESULT = "move result"  # of a call that always gives a CPU tensor
    ASSIGN_RESULT = "assign result"  # of a move
    NAME_GPU = "name gpu"  # where a bare `.cuda()` means the current one
    MOVE_MODULE = "move module"
    REGISTER_BUFFER = "register buffer"
    MODULE_LIST = "module list"
    PARAMETER_LIST = "parameter list"
    OTHER = "other"


@dataclass(frozen=True)
class Fix:
    """The likely way out of an error. `subject` is the attribute or module that it is about."""

    kind: str
    text: str
    subject: str = ""


@dataclass(frozen=True)
class Edit:
    """One whole line of a file, without its end, before and after a fix."""

    file: str
    line: int
    old: str
    new: str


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
    devices: list[str] = field(default_factory=list)  # the types on which an audit met it
    test: str = ""  # one through which it did
    rule: str = ""  # what was broken, for the few rules that other code must tell apart
    fix: Fix | None = None
    edits: list[Edit] = field(default_factory=list)  # with which an audit's replay passed
    made_at: str = ""  # the helper's line that made the tensor, where `cause` is its caller's

    @property
    def cause_line(self) -> tuple[str, int]:
        file, _, number = self.cause.rpartition(":")
        return (file, int(number)) if self.cause else (self.file, self.line)


@dataclass(frozen=True)
class Gap(Entry):
    """Something that was not checked, and why. The file is empty where no line is to blame."""

    kind: str
    text: str
    function: str = ""  # the one that an audit did not replay
    fatal: bool = False  # The program ended here.

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]

    @classmethod
    def fault(cls, text: str) -> "Gap":
        return cls("", 0, "", 1, FAULT, text)


@dataclass(frozen=True)
class Tests:
    """What pytest ran. `unfinished` names the tests and files that failed or were skipped."""

    ran: int
    used_gpu: int
    partial: bool  # Only some of the project's tests were chosen, or the run was cut short.
    unfinished: list[str]


@dataclass(frozen=True)
class Transfer(Entry):
    bytes: int
    bytes_to_gpu: int
    bytes_to_cpu: int


@dataclass(frozen=True)
class Wait(Entry):
    """A line that waited for a GPU. One that needed values or made a choice has the same form."""

    reasons: list[str]


UnknownRead = Wait  # Pickles of 0.2 name it.


class Use(enum.StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    OTHER = "other"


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
    by_use: dict[str, int] = field(default_factory=dict)  # `peak_allocated`, by each `Use`
    exact: bool = True  # A count that was not recorded is a lower bound.
    outside: int = 0  # the CUDA context and NCCL's buffers, which the allocator does not hold
    limit: int = 0  # the most that the allocator may reserve
    needed: int = 0  # the peak of reserved memory that emptying the cache could not give back
    workspace: list[int] = field(default_factory=list)  # the least and most that cuDNN may add


@dataclass(frozen=True)
class Sizing:
    """The answer of `placewise size`: its exit status, its last line, and the lines above that."""

    status: int
    verdict: str
    details: list[str]


@dataclass(frozen=True)
class Note(Entry):
    text: str


@dataclass(frozen=True)
class PassedOver:
    """The calls that an audit did not replay for one reason, and the function of one of them."""

    reason: str
    count: int
    example: str


@dataclass(frozen=True)
class Audit:
    """What an audit checked. `unreached` are those of the `lines` that make tensors."""

    packages: list[str]
    devices: list[str]
    calls: int = 0
    replayed: int = 0
    not_replayed: list[PassedOver] = field(default_factory=list)  # the harmless skips, by reason
    notes: list[Note] = field(default_factory=list)
    lines: int = 0
    unreached: list[Entry] = field(default_factory=list)
    known: int = 0  # findings that the baseline has
    mended: int = 0  # entries of the baseline that no longer fail
    baseline_size: int | None = None  # after an update
    gpu_tests: int = 0  # those that were skipped for want of a GPU, or that take a device
    fixed: list[str] = field(default_factory=list)  # what `--audit-fix` did, a line for each file
    # The real path of each of the packages' files, and its path from the folder that holds them.
    sources: dict[str, str] = field(default_factory=dict)
    reached: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by device and file
