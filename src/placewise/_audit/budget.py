"""How much time replays may take, and which code is worth a replay whatever it costs."""

from os import times
from time import thread_time
from types import CodeType

from .source import FACTORIES

_FREE_SECONDS, _SHARE = 3.0, 0.25  # The share is of the program's own time.
# Calls that choose a device, leave torch, or ask for what some GPUs lack.
_RISKY = FACTORIES | frozenset(
    "cpu cuda mps is_cuda type numpy np array double float64 Generator sample rsample".split()
)


def clock() -> float:
    """CPU seconds of this thread and of finished forks, which a busy machine hardly changes."""
    return thread_time() + sum(times()[2:4])


class Budget:
    def __init__(self, unlimited: bool) -> None:
        self.spent = 0.0
        self.risky_names = set(_RISKY)  # Those of plain attributes and constants are added.
        self._unlimited, self._start = unlimited, clock()

    def has_left(self, share: float = 0.0) -> bool:
        """Whether more than this share of it is left."""
        allowed = _FREE_SECONDS + _SHARE * (clock() - self._start - self.spent)
        return self._unlimited or self.spent < (1 - share) * allowed

    def is_risky(self, code: CodeType) -> bool:
        return not self.risky_names.isdisjoint(code.co_names)

    def limit(self, seconds: float) -> float:
        """The CPU time for the replay of a call that took so long."""
        return 10 + 10 * seconds if self._unlimited else 2 + 2 * seconds

    def is_long(self, seconds: float) -> bool:
        """Whether the replay of such a call should stop once it has run each line, as in a loop."""
        return not self._unlimited and seconds > (0.25 if self.has_left(0.5) else 0.05)
