"""Making one call again on a simulated GPU. All of this runs in a fork of its own."""

import contextlib
import ctypes
import inspect
import itertools
import sys
import traceback
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from placewise._report.rows import Note
from placewise._sim.core.frames import Line, described, file_and_line, is_user_file, outwards
from placewise._sim.core.machine import current
from placewise._sim.core.placement import HOST, How, Placement, place, tag_of
from placewise._sim.core.torch_private import unseen

from . import meaning, source
from .blame import Callers, Judge, constructor_of, is_installed
from .calls import LEAVES, Call, members, tensors_of
from .history import Histories, ImportTime
from .moving import Mover, Moves, Unmovable
from .package import Packages
from .results import CALLERS_TENSOR, NOTHING_TO_MOVE, Answer
from .watcher import Sites

_ENDLESS = "it does not end"
_MOST_ITEMS = 16  # of a generator
_SETTLED = 2000  # lines that run on end without a new one, as in a training loop
_MOST_STEPS, _MOST_LIBRARY_CALLS = 40_000, 1_000_000  # of a limited replay
_LARGEST_GRADIENT = 1 << 16  # elements


@dataclass(frozen=True)
class Context:
    """What the program's process has learnt, of which each fork has a copy."""

    packages: Packages
    histories: Histories
    import_time: ImportTime


@dataclass(frozen=True)
class Way:
    """How one replay differs from the plain one."""

    on_gpu: bool = True
    moves: Moves = field(default_factory=Moves)
    after_the_cpu: bool = False  # The call is first made there, which fills its caches.
    default_device: bool = False
    is_limited: bool = False  # It is given up once it has done much work.
    # Expressions to try at some lines. The answer has the first that names the GPU.
    probes: Mapping[Line, list[str]] = field(default_factory=dict)


class Replay:
    """`enough` are the lines after which a long call may end, through `finish`."""

    def __init__(
        self,
        context: Context,
        call: Call,
        way: Way,
        finish: Callable[[Answer], object],
        enough: frozenset[Line] | None,
    ) -> None:
        self._context, self._packages = context, context.packages
        self._call, self._way, self._finish, self._enough = call, way, finish, enough
        machine = current()
        # The last GPU is not the current one, so a bare .cuda() shows.
        self._index = machine.checked(machine.count() - 1) if way.on_gpu else HOST
        self._mover = Mover(self._index, self._packages, context.histories, way.moves)
        self._callers = Callers(self._packages)
        self._judge: Judge | None = None
        self._answer = Answer()
        self._sites: Sites = {}
        self._run: set[Line] = set()  # by the call itself, and not by making its arguments
        self._last_new = self._library_calls = 0
        self._tracer = self._trace_own
        self._is_advisory = False
        self._modules_before = len(sys.modules)

    def run(self) -> Answer:
        machine, mover, way = current(), self._mover, self._way
        constants = dict(_tagged(self._context.import_time))
        sys.settrace(self._trace)
        try:
            with machine.collecting(lambda refusal: None, keep_going=True):
                before = self._run_on_the_cpu() if way.after_the_cpu else None
                call = mover.call(self._call)
        except Unmovable as error:
            return Answer(str(error))
        mover.forget_twins()
        if way.on_gpu and not (mover.moved or call.is_of_a_module or way.default_device):
            return Answer(NOTHING_TO_MOVE)
        self._is_advisory = _only_describes_a_module(call, mover.moved)
        self._answer.lines, self._run = self._run, set()
        outer = list(outwards(sys._getframe()))
        judge = Judge(self._packages, mover, self._callers, outer, constants, call.code, before)
        judge.run = self._run
        self._judge, self._last_new = judge, self._answer.steps
        machine.not_simulated.clear()
        default = mover.device if way.default_device else contextlib.nullcontext()
        with machine.collecting(judge, keep_going=True), default:
            problem = self._forward_and_backward(call, judge)
        for _, text in machine.not_simulated:  # What followed is not what a GPU would have run.
            return Answer(text.partition(". ")[0].rstrip("."))
        return self._concluded(judge, problem)

    def _run_on_the_cpu(self) -> Placement:
        mover = Mover(HOST, self._packages, self._context.histories, Moves(twins=False))
        with contextlib.suppress(Exception):
            mover.call(self._call).run()
        self._call = self._call.again()
        return mover.given

    def _forward_and_backward(self, call: Call, judge: Judge) -> str:
        mover = self._mover
        try:
            result = call.run()
            if inspect.isgenerator(result):
                result = list(itertools.islice(result, _MOST_ITEMS))
        except Exception as error:
            if judge.escaped(error) and self._way.on_gpu:
                return ""
            places = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
            own = [place for place in places if self._packages.files.get(place[0])]
            text = f"raises on {mover.device} only: {_described(error)}"
            self._answer.failure = self._note(text, own[-1]) if own else None
            return f"its replay raised {type(error).__name__}"
        if not self._way.on_gpu:
            with unseen():
                # An edit to a constructor may change how a module holds its tensors.
                weights = [] if self._way.moves.remade else mover.moved
                self._answer.result = list(_digest([result, call.arguments, weights], depth=6))
            return ""
        outputs = list(tensors_of(result))
        if not (judge.findings or judge.others or result is call.receiver):
            self._check_devices(outputs, judge)
        for module in mover.modules if not call.is_constructor else ():
            judge.check_weights(module, f"After {call.name}(), a module that was on the GPU")
            if type(result) is type(module) and result is not module:
                judge.check_weights(
                    result, f"The module that {call.name}() makes from one on the GPU"
                )
        before = dict(judge.findings)
        try:
            _backward(outputs, mover.moved)
        except Exception as error:
            if not judge.escaped(error):  # The program never ran it, and it fails on the CPU too.
                judge.findings = before
        return ""

    def _check_devices(self, outputs: list[torch.Tensor], judge: Judge) -> None:
        with unseen():
            tags = [tag for tensor in outputs if not tensor.is_meta and (tag := tag_of(tensor))]
        for tag in tags:
            site = self._callers.site_of(tag.origin)
            if tag.index == self._index or not site or not judge.is_own(site):
                continue
            where, device = "the CPU" if tag.index == HOST else tag.device, self._mover.device
            if not self._way.default_device:
                self._add_note(
                    f"returns a tensor on {where} from inputs on {device}", file_and_line(site)
                )
            elif tag.how is How.MADE and not self._mover.moved:
                self._add_note(
                    f"returns a tensor on {where} under a default device", file_and_line(site)
                )

    def _check_handed_over(self, frame: FrameType, judge: Judge) -> None:
        """The test's callback may ignore a CPU tensor that a user's model would not."""
        with unseen():
            tags = [tag_of(it) for it in tensors_of(dict(frame.f_locals), 2) if it.dim()]
        origins = [tag.origin for tag in tags if tag and not tag.guessed]
        for origin in origins if any(it.index == self._index for it in origins) else ():
            site = self._callers.site_of(origin)
            if origin.how is How.DEFAULTED and origin.index == HOST and site and judge.is_own(site):
                text = "gives its caller's code a CPU tensor beside GPU tensors"
                self._add_note(text, file_and_line(site))

    def _concluded(self, judge: Judge, problem: str) -> Answer:
        sys.settrace(None)
        answer, mover = self._answer, self._mover
        answer.findings = list(judge.findings.values())
        answer.lines |= self._run
        if answer.findings and (excuse := self._excuse()):
            for finding in answer.findings:
                self._add_note(f"fails on a GPU, but {excuse}", finding.error.cause_line)
            answer.findings = []
        for kind, error in mover.stuck:
            if (code := constructor_of(kind)) and self._packages.files.get(code.co_filename):
                line = source.around(code.co_filename, code.co_firstlineno)[-2:][0].lineno
                text = f"is of a module whose .to() raises {_described(error)}"
                self._add_note(text, (code.co_filename, line))
            else:
                problem = problem or f"a module could not be moved: {_described(error)}"
        answer.left = [line for line, origin in judge.others if origin is mover.left]
        names = {name for code in self._sites.values() for name in code.co_names}
        if unknown := ", ".join(sorted(mover.guessed & names)):
            answer.doubt = f"its object could not be made again, to tell where {unknown} would be"
        answer.doubt = CALLERS_TENSOR if judge.others else answer.doubt
        answer.problem = "" if answer.findings else problem
        for history in mover.used:
            self._sites |= history.sites
            answer.lines.update(file_and_line((c, at)) for (_, at), c in history.sites.items())
        answer.spots = {source.spot_of(code, at) for (_, at), code in self._sites.items()}
        answer.made_twins, answer.has_weights = mover.made_twins, bool(mover.modules)
        answer.has_cached = self._context.import_time.has_cached_tensors()
        with unseen():
            answer.size = sum(it.numel() for it in mover.moved if isinstance(it, torch.Tensor))
        new = itertools.islice(
            reversed(sys.modules), max(0, len(sys.modules) - self._modules_before)
        )
        answer.imported = [name for name in new if name.startswith(("torch.", "placewise."))][::-1]
        return answer

    def _excuse(self) -> str:
        """Why this call's findings are only notes."""
        code, switches = self._call.inner_code, self._mover.switches
        if self._is_advisory:
            return "only if a tensor that describes the module is there"
        if meaning.says_cpu_only(code.co_filename, code.co_firstlineno):
            return "its docstring asks for CPU tensors"
        if switches and any(meaning.branches_on(*line, switches) for line in self._answer.lines):
            return f"it has read {min(switches)}=False"
        return ""

    def _note(self, text: str, line: Line) -> Note | None:
        note = Note(*described(line), 1, f"{self._call.name} {text}")
        return None if meaning.is_ignored(*line) else note

    def _add_note(self, text: str, line: Line) -> None:
        self._answer.notes += filter(None, [self._note(text, line)])

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        """This sees every call. Asking for `f_code` runs the audit hook of `isolation`."""
        caller = frame.f_back
        is_called_by_package = caller is not None and caller.f_trace is self._tracer
        if caller and is_called_by_package:
            code = caller.f_code
            self._sites[id(code), caller.f_lasti] = code
        names = frame.f_globals
        if self._packages.has_module(names.get("__name__")) and self._packages.has_frame(frame):
            code = frame.f_code
            self._sites[id(code), 0] = code
            self._callers.entered(frame)
            return self._tracer
        file = names.get("__file__")
        if type(file) is not str or not is_user_file[file]:
            return None
        if is_installed(file):
            self._library_calls += 1
            if self._library_calls == _MOST_LIBRARY_CALLS and self._way.is_limited:
                self._finish(Answer(_ENDLESS))
            frame.f_trace_lines = False
            return self._trace_library if is_called_by_package else None
        if self._judge:
            self._check_handed_over(frame, self._judge)
        return None

    def _trace_library(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            self._callers.leaving_library(frame, result)

    def _trace_own(self, frame: FrameType, event: str, result: Any) -> Any:
        answer = self._answer
        if event == "line":
            answer.steps += 1
            line = frame.f_code.co_filename, frame.f_lineno
            if line not in self._run:
                self._run.add(line)
                self._last_new = answer.steps
                if line in self._way.probes and line not in answer.probed:
                    answer.probed[line] = self._probe(frame, self._way.probes[line])
            elif (answer.steps - self._last_new) % _SETTLED == 0 and self._judge:
                self._end_if_enough(self._judge)
        elif event == "return":
            self._callers.leaving(frame, result)
        return self._tracer

    def _end_if_enough(self, judge: Judge) -> None:
        if self._way.is_limited and self._answer.steps > _MOST_STEPS:
            self._finish(self._concluded(judge, _ENDLESS))
        if self._enough is not None and self._enough <= self._run:
            self._finish(self._concluded(judge, ""))

    def _probe(self, frame: FrameType, expressions: list[str]) -> str:
        for text in expressions:
            with contextlib.suppress(Exception):
                value = eval(text, frame.f_globals, dict(frame.f_locals))
                if type(value) in (str, torch.device) and str(value) == str(self._mover.device):
                    return text
        return ""


def _described(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip().partition("\n")[0]


def _tagged(import_time: ImportTime) -> Iterator[tuple[Placement, tuple[Line, str]]]:
    """Give the package's constants an origin."""
    with unseen():
        for tensor, line, name in import_time.constants():
            place(tensor, origin := Placement(HOST, How.MADE))
            yield origin, (line, name)


def _only_describes_a_module(call: Call, moved: list[Any]) -> bool:
    """Masks, sizes and permutations are given to a module on the CPU, which is moved afterwards."""
    if not (call.is_constructor and isinstance(call.receiver, nn.Module)):
        return False
    given = [each for each in moved if not isinstance(each, nn.Parameter)]
    return bool(given) and all(
        isinstance(each, torch.Tensor) and not (each.is_floating_point() or each.is_complex())
        for each in given
    )


def _digest(value: Any, depth: int) -> Iterator[Hashable]:
    """What tells one result from another. Modules are left out."""
    if issubclass(type(value), torch.Tensor):
        if not (nn.parameter.is_lazy(value) or value.is_meta or value.is_nested):
            dense = value.detach().to_dense().resolve_conj().contiguous()
            data = ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.numel() else b""
            yield str(value.dtype), tuple(value.shape), value.requires_grad, zlib.crc32(data)
    elif isinstance(value, int | float | str):
        yield repr(value)
    elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        yield zlib.crc32(value.tobytes())
    elif depth and not isinstance(value, (*LEAVES, nn.Module)):
        for _, item, _ in members(value):
            yield from _digest(item, depth - 1)


class _EndOfReplay(Exception):
    """Backward has come to the part of the graph that the program built."""


def _end(_: object) -> None:
    raise _EndOfReplay


def _backward(outputs: list[torch.Tensor], inputs: list[Any]) -> None:
    given = {each.grad_fn for each in inputs if isinstance(each, torch.Tensor)} - {None}
    outputs = [each for each in outputs if each.grad_fn is not None and each.grad_fn not in given]
    for node in given:  # The engine runs the newest nodes first.
        node.register_prehook(_end)  # type: ignore[union-attr]
    for each in inputs if outputs else ():
        if type(each) is nn.Parameter and each.requires_grad and each.numel() > _LARGEST_GRADIENT:
            each.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    with contextlib.suppress(_EndOfReplay), torch.enable_grad():
        torch.autograd.backward([(each * 1).real.sum() for each in outputs])  # dense gradients
