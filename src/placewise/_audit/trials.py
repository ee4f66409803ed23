"""All that is tried with a call: its replay, its variants, and a fix for each finding.

This runs in a fork that starts a simulation and then stays as it is. Each trial is a fork of that.
"""

import contextlib
import functools
import gc
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from placewise._options import Options
from placewise._report.rows import Edit, FixKind, Note
from placewise._sim.core.frames import Line, described
from placewise._sim.lifetime import Lifetime

from . import fixes, isolation, meaning, source
from .calls import Call
from .fork import Finish, Fork, Patience
from .moving import Moves
from .package import Packages
from .replay import Context, Replay, Way
from .results import CRASHED, HUNG, NOTHING_TO_MOVE, Answer, Finding

_MOST_VARIANTS = 12
# Only a call of fewer lines, and whose tensors have fewer elements, is varied.
_LONGEST_VARIED, _LARGEST_VARIED = 20_000, 2_000_000
_MOST_GROWTH = 1 << 30  # bytes, for a variant
_MOST_FIXES, _MOST_EDITS = 6, 3  # for one call, and for one finding
_STRUCTURAL = (FixKind.REGISTER_BUFFER, FixKind.MODULE_LIST, FixKind.PARAMETER_LIST)
_imported: list[str] = []  # by the trials of this fork


@dataclass(frozen=True)
class Order:
    """What the CPU's run of the call has shown."""

    patience: Patience
    scratch: str
    lines: frozenset[Line] | None  # those that ran, unless the replay is to run to its end
    has_grad: bool
    dtype: torch.dtype  # the default one
    caches: frozenset[str]  # the names of those that it fills
    left: tuple[int, ...]  # the ids of the arguments that the test itself keeps on the CPU
    settled: frozenset[str]  # the causes that need no further search for a fix
    uses_files: bool = False
    is_varied: bool = False
    # It makes tensors on the default device, and needs some on the CPU.
    mixes_defaults: bool = False


@dataclass(frozen=True)
class _Trial:
    call: Call
    way: Way
    label: str = ""  # how a variant differs


def try_all(context: Context, options: Options, calls: list[Call], orders: list[Order]) -> Answer:
    """Several calls share a fork at first. One that is not sound there is replayed on its own."""
    warnings.resetwarnings()
    torch.set_num_threads(1)  # The others are gone.
    Lifetime(options, of_run=True).start()
    every = [_Trials(context, *each) for each in zip(calls, orders, strict=True)]
    firsts = every[0].in_turn([(it, it.plain) for it in every]) if every[1:] else [Answer(CRASHED)]
    parts = [it.run(first) for it, first in zip(every, firsts, strict=True)]
    return Answer(parts=parts, imported=_imported)


class _Trials:
    def __init__(self, context: Context, call: Call, order: Order) -> None:
        self._context, self._call, self._order = context, call, order
        self._uses_files = order.uses_files
        self.plain = _Trial(call, Way())
        self._has_shared_cache = context.import_time.empty_caches(order.caches)

    def run(self, first: Answer) -> Answer:
        answer = first if first.is_sound else self._plain_replay()
        trials = dict.fromkeys((it.error.cause for it in answer.findings), self.plain)
        is_sound = answer.is_sound
        if self._order.mixes_defaults and (is_sound or answer.problem == NOTHING_TO_MOVE):
            self._under_a_default_device(answer)
        if is_sound:
            self._as_some_users_would(answer)
        is_short = answer.steps < _LONGEST_VARIED and answer.size < _LARGEST_VARIED
        if self._order.is_varied and is_short and not answer.problem:
            for trial, finding in self._findings_of_variants(answer):
                trials[finding.error.cause] = trial
                answer.findings.append(finding)
        for at, finding in enumerate(answer.findings[:_MOST_FIXES]):
            cause = finding.error.cause
            if cause in trials and cause not in self._order.settled:
                edits = self._fix(trials[cause], finding, set(trials))
                answer.findings[at] = finding._replace(error=replace(finding.error, edits=edits))
        return answer

    def _plain_replay(self) -> Answer:
        answer = self._try(self.plain)
        may_need_files = answer.problem not in (HUNG, NOTHING_TO_MOVE) and not self._uses_files
        if (answer.problem or answer.doubt) and may_need_files:
            self._uses_files = True
            answer = self._try(self.plain)
        if answer.failure and answer.made_twins:  # Making them may have changed what they share.
            trial = _Trial(self._call, Way(moves=Moves(twins=False)))
            if not (second := self._try(trial)).problem:
                self.plain, answer = trial, second
        if answer.failure and not self._on_the_cpu(self.plain).problem:
            answer.notes.append(answer.failure)
        return answer

    # Looking further than the test did.

    def _under_a_default_device(self, answer: Answer) -> None:
        tried = self._try(_Trial(self._call, Way(default_device=True)))
        answer.notes += tried.notes
        for error in (it.error for it in tried.findings):
            # A tensor that was made before the call would have been on the default device too.
            is_older = error.fix and (error.fix.subject or error.fix.kind == FixKind.PASS_DEVICE)
            if not is_older:
                text = f"fails under torch.set_default_device: {error.message}"
                answer.notes += self._notes(text, [(error.file, error.line)])

    def _as_some_users_would(self, answer: Answer) -> None:
        call, order = self._call, self._order
        is_shared = self._has_shared_cache or answer.has_cached
        if is_shared or (order.caches and call.is_of_a_module):
            found = self._try(_Trial(call, Way(after_the_cpu=True))).findings
            if is_shared and not any("held as" in it.error.explanation for it in found):
                answer.findings += found
            else:
                text = "fails on a GPU if it was called on the CPU before it was moved"
                answer.notes += self._notes(text, [it.error.cause_line for it in found])
        if call.is_of_a_module and not answer.has_weights and _moves_itself(call.receiver):
            tried = self._try(_Trial(call, Way(moves=Moves(left=(id(call.receiver),)))))
            text = "fails unless its module is moved, which has no weights to suggest that"
            answer.notes += self._notes(
                text, [(it.error.file, it.error.line) for it in tried.findings]
            )
        if order.left:
            tried = self._try(_Trial(call, Way(moves=Moves(left=order.left))))
            text = "fails with the arguments on the CPU that the test makes with no device"
            answer.notes += self._notes(text, tried.left)

    def _notes(self, text: str, lines: list[Line]) -> list[Note]:
        lines = [line for line in lines if not meaning.is_ignored(*line)]
        return [Note(*described(line), 1, f"{self._call.name} {text}") for line in lines]

    def _variants(self) -> Iterator[_Trial]:
        call, way = self._call, replace(self.plain.way, is_limited=True)
        for name, value in call.variants():
            yield _Trial(call.changed(name, value), way, f"{name}={value!r}")
        history = None if call.is_constructor else self._context.histories.of(call.receiver)
        if history and way.moves.twins and (calls := history.calls()):
            for name, value in calls[0].variants():
                moves = Moves(remade=True, constructor=(name, value))
                yield _Trial(
                    call, replace(way, moves=moves), f"{name}={value!r} for {calls[0].name}"
                )

    def _findings_of_variants(self, answer: Answer) -> Iterator[tuple[_Trial, Finding]]:
        """One fork tries them all in turn. Each that finds something is then tried on its own."""
        variants = list(self._variants())[:_MOST_VARIANTS]
        known = {finding.error.cause for finding in answer.findings}
        in_turn = self.in_turn([(self, it) for it in variants]) if variants else []
        for trial, tried in zip(variants, in_turn, strict=True):
            if tried.problem != CRASHED and all(it.error.cause in known for it in tried.findings):
                if not tried.problem:
                    answer.lines |= tried.lines
                    answer.spots |= tried.spots
                continue
            tried = self._try(trial)
            new = [finding for finding in tried.findings if finding.error.cause not in known]
            if new and not self._on_the_cpu(trial).problem:
                answer.lines |= tried.lines
                answer.spots |= tried.spots
                for finding in new:
                    known.add(finding.error.cause)
                    text = (
                        f"{finding.error.explanation}\n  It takes {trial.label}, unlike the test."
                    )
                    yield trial, finding._replace(error=replace(finding.error, explanation=text))

    # Writing the fix.

    def _fix(self, trial: _Trial, finding: Finding, known: set[str]) -> list[Edit]:
        """Edits with which the replay passes the finding, and the CPU's result is as before."""
        if finding.error.fix and finding.error.fix.kind in _STRUCTURAL:
            moves = replace(trial.way.moves, remade=True)
            trial = replace(trial, way=replace(trial.way, moves=moves))
        before = functools.cache(lambda: self._on_the_cpu(trial))
        others = known - {finding.error.cause}
        for edits in self._edits_that_pass(trial, finding, others, [], _MOST_EDITS):
            # A GPU's `.cpu()` copies, so what is written to the array no longer reaches the tensor.
            copying = [replace(it, new=it.new.replace(".cpu()", ".cpu().clone()")) for it in edits]
            after = self._on_the_cpu(trial, copying if finding.error.rule == "numpy" else edits)
            if not (after.problem or before().problem) and after.result == before().result:
                return edits
        return []

    def _edits_that_pass(
        self, trial: _Trial, finding: Finding, others: set[str], edits: list[Edit], left: int
    ) -> Iterator[list[Edit]]:
        """One edit may bring out the next tensor that is misplaced, which then needs its own."""
        with fixes.pretending(edits):
            probes = fixes.probes(finding)
        probing = replace(trial, way=replace(trial.way, probes=probes))
        probed = self._try(probing, edits).probed if probes else {}
        with fixes.pretending(edits):
            proposals = [fixes.joined(edits, it) for it in fixes.proposals(finding, probed)]
        for proposal in (it for at, it in enumerate(proposals) if it not in proposals[:at]):
            tried = self._try(trial, proposal)
            rest = [each for each in tried.findings if each.error.cause not in others]
            if not (rest or tried.problem or tried.doubt or tried.failure):
                yield from [proposal] if fixes.is_safe(proposal, finding, tried.lines) else ()
            elif rest and left > 1 and rest[0].made != finding.made:
                yield from self._edits_that_pass(trial, rest[0], others, proposal, left - 1)
                return

    # Running one trial.

    def _on_the_cpu(self, trial: _Trial, edits: list[Edit] | None = None) -> Answer:
        moves = replace(trial.way.moves, twins=trial.way.moves.remade)
        return self._try(replace(trial, way=replace(trial.way, on_gpu=False, moves=moves)), edits)

    def _try(self, trial: _Trial, edits: list[Edit] | None = None) -> Answer:
        functions = [
            it for edit in edits or () for it in _functions(edit.file, self._context.packages)
        ]

        def work(finish: Finish) -> Answer:
            _use(edits or [], functions)
            enough = self._order.lines if trial.way.on_gpu and not trial.label else None
            return self._replay(trial.call, trial.way, finish, enough)

        return self._in_a_fork(work, trial.way.is_limited)

    def in_turn(self, trials: list[tuple["_Trials", _Trial]]) -> list[Answer]:
        """All in one fork. If that does not get to its end, each counts as crashed."""

        def work(finish: Finish) -> Answer:
            again = ((of, it.call.again(), replace(it.way, is_limited=True)) for of, it in trials)
            return Answer(parts=[of._replay(call, way, _stop, None) for of, call, way in again])

        return self._in_a_fork(work, is_limited=True).parts or [Answer(CRASHED)] * len(trials)

    def _replay(
        self,
        call: Call,
        way: Way,
        finish: Callable[[Answer], object],
        enough: frozenset[Line] | None,
    ) -> Answer:
        torch.set_grad_enabled(self._order.has_grad)
        torch.set_default_dtype(self._order.dtype)
        return Replay(self._context, call, way, finish, enough).run()

    def _in_a_fork(self, work: Callable[[Finish], Answer], is_limited: bool) -> Answer:
        scratch = os.path.join(self._order.scratch, str(os.getpid())) if self._uses_files else ""

        def isolated(_: object, finish: Finish) -> Answer:
            if is_limited:
                isolation.limit_growth(_MOST_GROWTH)
            isolation.Isolation(lambda reason: finish(Answer(reason)), scratch)
            return work(finish)

        import_all(_imported)
        fork = Fork(isolated)
        fork.start(None, self._order.patience)
        answer = fork.answer()
        _imported.extend(name for it in (answer, *answer.parts) for name in it.imported)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        return answer


def _stop(answer: Answer) -> None:
    """End a variant that loops, as if it had failed."""
    raise TimeoutError


def _moves_itself(model: nn.Module) -> bool:
    kinds = {type(module) for module in (model.modules() if "_modules" in vars(model) else ())}
    return any(it.to is not nn.Module.to or it._apply is not nn.Module._apply for it in kinds)


@functools.cache
def _functions(file: str, packages: Packages) -> list[FunctionType]:
    """All that were made from the file's code, wherever they are kept."""
    spaces = [vars(it) for it in packages.modules() if vars(it).get("__file__") == file]
    functions = (it for it in gc.get_referrers(*spaces) if type(it) is FunctionType)
    return [it for it in functions if it.__code__.co_filename == file]


def _use(edits: list[Edit], functions: list[FunctionType]) -> None:
    """Give the functions the code that they would have after the edits."""
    codes: dict[Any, CodeType] = {}
    for file, lines in fixes.edited(edits).items():
        source.pretend(file, lines)
        module = compile("".join(lines), file, "exec", dont_inherit=True)
        codes |= {_key(code): code for code in _codes(module)}
    for function in functions:
        function.__code__ = codes.get(_key(function.__code__), function.__code__)


def _key(code: CodeType) -> Any:
    return code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars


def _codes(code: CodeType) -> Iterator[CodeType]:
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        yield inner
        yield from _codes(inner)


def import_all(modules: list[str]) -> None:
    """torch loads some of its parts on first use, which would take seconds in every fork."""
    for name in modules:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ImportError):
            import_module(name)


def warm_up(options: Options) -> None:
    """Load, once, what each fork would have to. It leaves torch as it was."""
    simulation = Lifetime(options, of_run=True)
    with torch.inference_mode(False), torch.enable_grad():
        simulation.start()
        try:
            weight = torch.ones(2, 2, dtype=torch.float32, device=options.device)
            (weight.requires_grad_() @ weight).to(options.device).sum()
        finally:
            simulation.stop()
