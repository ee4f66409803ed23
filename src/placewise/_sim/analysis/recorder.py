"""All that one simulation finds out in one process."""

import os
from dataclasses import replace
from typing import Any

import torch

from placewise._report import Report
from placewise._report.rows import EXPECTED, LIMIT, Gap
from placewise._sim.core.frames import described
from placewise._sim.core.machine import Machine
from placewise._sim.core.stand_ins import TorchPatches

from .memory import MemoryCounter
from .mistakes import Mistakes
from .step_time import Clock
from .transfers import Choices, TransferCounter
from .unknown_reads import UnknownReads

_ANSWERED_LOW = (
    "memory is a lower bound up to the program's first question about it; record the run to count "
    "it all"
)


class Recorder:
    """A part of the machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.mistakes = Mistakes(machine.options.keep_going)
        self._choices = Choices()
        self._rank: int | None = None

    def start(self, patches: TorchPatches) -> None:
        machine = self._machine
        if machine.options.keep_going or machine.options.record:
            machine.sink = lambda refusal: self.mistakes.collect(refusal)  # A fork replaces them.
        machine.keep_going = machine.options.keep_going
        if machine.options.strict:
            machine.watch(self._choices)
        machine.part(MemoryCounter).start(patches)
        if machine.options.record:
            machine.watch(machine.part(TransferCounter))
        if not machine.options.values:
            machine.part(Clock).start(patches)
        if torch.distributed.is_available():
            patches.wrap(torch.distributed.distributed_c10d, "_update_default_pg", self._joined)

    def _joined(self, original: Any, group: Any) -> None:
        """The report is made after the group is destroyed, and `spawn` sets no variable."""
        if group is not None:
            self._rank = group.rank()
        original(group)

    def forked(self) -> None:
        """The parent reports its own past, and one of its threads may hold a lock for good."""
        machine = self._machine
        self.mistakes = Mistakes(machine.options.keep_going)
        self._choices.clear()
        if machine.options.record:
            machine.part(TransferCounter).clear()
            machine.part(UnknownReads).clear()
            machine.part(Clock).clear()

    @property
    def rank(self) -> int | None:
        variable = os.environ.get("RANK", "")
        return int(variable) if self._rank is None and variable.isdecimal() else self._rank

    def brief_report(self) -> Report:
        """The errors, gaps and choices, which are cheap to collect."""
        errors = self.mistakes.errors()
        if self.rank is not None:
            errors = [replace(error, ranks=[self.rank]) for error in errors]
        return Report(errors=errors, gaps=self._gaps(), choices=self._choices.rows())

    def _gaps(self) -> list[Gap]:
        gaps = [
            Gap(*described(line), count, LIMIT, text)
            for (line, text), count in list(self._machine.not_simulated.items())
        ]
        remarks = sorted(self._machine.stand_ins)
        remarks += [_ANSWERED_LOW] * self._machine.part(MemoryCounter).answered_low
        return gaps + [Gap("", 0, "", 1, EXPECTED, text) for text in remarks]

    def report(self) -> Report:
        machine, options = self._machine, self._machine.options
        transfers = machine.part(TransferCounter)
        memory = machine.part(MemoryCounter).rows(self.rank)
        peaks = {gpu.gpu: gpu.peak_allocated for gpu in memory}
        scratch, made_up_files = machine.part(UnknownReads).files()
        return replace(
            self.brief_report(),
            model=options.model,
            recorded=options.record,
            processes=int(machine.started and not machine.forked),
            transfers=transfers.transfers(),
            waits=transfers.waits.rows(),
            peak_memory=[peaks.get(index, 0) for index in range(options.gpus)],
            memory=memory,
            device=options.device,
            values=options.values,
            unknown_reads=machine.part(UnknownReads).rows(),
            scratch=scratch,
            made_up_files=made_up_files,
            step_time=machine.part(Clock).step_time(),
        )
