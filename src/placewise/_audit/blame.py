"""Which of the simulator's errors are the package's fault, at which line, and how to mend them."""

import functools
import inspect
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from placewise._report import wording
from placewise._report.rows import AUDITED, Entry, Error, Fix, FixKind
from placewise._sim.analysis.mistakes import suspects
from placewise._sim.core.call import Operand, Refusal, operands_of
from placewise._sim.core.frames import (
    Line,
    Site,
    described,
    file_and_line,
    is_user_file,
    outwards,
    user_frames,
)
from placewise._sim.core.owners import Holding, Role, holding_of, holdings
from placewise._sim.core.placement import HOST, How, Placement, tag_of
from placewise._sim.core.refusal import error_of, fix_for, headline, refusal_behind
from placewise._sim.core.torch_private import unseen

from . import meaning, source
from .calls import is_device, tensors_of, weights_of
from .moving import Mover
from .package import Packages
from .results import Finding

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_UNPLACED = (How.DEFAULTED, How.WRAPPED)


@functools.cache
def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "-packages" in file


class Callers:
    """A helper that is asked for a CPU tensor is right to make one. Its caller is to blame."""

    def __init__(self, packages: Packages) -> None:
        self._packages = packages
        self._asked: dict[FrameType, str] = {}  # the running helpers, and their parameter
        self._free: set[FrameType] = set()  # those of them that were given `None`
        self._sites: dict[Placement, Site] = {}

    def entered(self, frame: FrameType) -> None:
        for name in _device_parameters(frame.f_code):
            if is_device("device", frame.f_locals.get(name, 0)):
                self._asked[frame] = name
                self._free |= {frame} if frame.f_locals[name] is None else set()

    def leaving(self, frame: FrameType, result: Any) -> None:
        if frame in self._asked:
            for origin in _origins_of_result(frame, result):
                self._pass_on(frame, origin)
            del self._asked[frame]
            self._free.discard(frame)

    def leaving_library(self, frame: FrameType, result: Any) -> None:
        """The package answers for a CPU tensor or a layer that it gets from another library."""
        for origin in _origins_of_result(frame, result):
            file = origin.site[0].co_filename if origin.site and origin.how in _UNPLACED else ""
            if is_installed(file) and not self._packages.files.get(file) and frame.f_back:
                self._sites.setdefault(origin, (frame.f_back.f_code, frame.f_back.f_lasti))

    def site_of(self, origin: Placement) -> Site | None:
        """A helper that still runs has met the GPU itself, and so is to blame if it was free."""
        for frame in (it for it in reversed(self._asked) if it not in self._free):
            self._pass_on(frame, origin)
        return self._sites.get(origin, origin.site)

    def _pass_on(self, frame: FrameType, origin: Placement) -> None:
        site, code = self._sites.get(origin, origin.site), frame.f_code
        if origin.index != HOST or not site or not (site[0] is code or site[0] in code.co_consts):
            return
        # A decorator's wrapper passes on whatever it is given.
        callers = (it for it in outwards(frame.f_back) if is_user_file[it.f_code.co_filename])
        caller = next((it for it in callers if not _is_wrapper(it.f_code)), None)
        call = source.call_at(source.spot_of(*site))
        is_passed = call and (
            self._asked[frame] in source.names_in(call) or any(not it.arg for it in call.keywords)
        )
        if is_passed and caller and self._packages.has_frame(caller):
            self._sites[origin] = caller.f_code, caller.f_lasti


def _origins_of_result(frame: FrameType, result: Any) -> list[Placement]:
    """Of a layer only the weights count, and none if it is for a model that is yet to be moved."""
    made = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else result
    is_for_a_model = frame.f_back is not None and frame.f_back.f_code.co_name == "__init__"
    with unseen():
        tensors = list(tensors_of(made))
        if isinstance(made, nn.Module) and "_modules" in vars(made) and not is_for_a_model:
            tensors = list(weights_of(made).values())
        tags = (tag_of(it) for it in tensors if not nn.parameter.is_lazy(it))
        return [tag.origin for tag in tags if tag]


@functools.cache
def _device_parameters(code: CodeType) -> list[str]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [name for name in names if name.strip("_") == "device"]


def _is_wrapper(code: CodeType) -> bool:
    return "<locals>" in code.co_qualname and bool(code.co_flags & inspect.CO_VARKEYWORDS)


class _Cause(NamedTuple):
    key: object  # the same for all tensors that one change would mend
    line: Line
    evidence: list[str]
    fix: Fix | None
    site: Site | None = None  # the call that must change
    made: Site | None = None  # the one that made the tensor, if that is in a helper


@dataclass
class Judge:
    """The sink for one replay's placement errors. `outer` are the frames of the program itself."""

    packages: Packages
    mover: Mover
    callers: Callers
    outer: list[FrameType]
    constants: dict[Placement, tuple[Line, str]]  # those made at import, with their names
    entry: CodeType  # of the function that is replayed
    on_cpu_before: Placement | None = None  # the origin of the arguments in an earlier call there
    run: set[Line] = field(default_factory=set)  # the lines that the call has run so far
    findings: dict[Any, Finding] = field(default_factory=dict)
    # Where the package met a misplaced tensor that is not its own, and that tensor's origin.
    others: list[tuple[Line, Placement]] = field(default_factory=list)

    def __call__(self, refusal: Refusal) -> None:
        stack = [(it.f_code, it.f_lasti) for it in user_frames() if it not in self.outer]
        found = dict(self._judge(refusal, stack))
        if found and any(meaning.may_be_caught(*file_and_line(site)) for site in stack):
            # Whether it is a bug depends on the handler, so the error has to be a real one.
            error = error_of(refusal, "placewise: raised by a simulated GPU.")
            vars(error)["_placewise_findings"] = found
            raise error
        self.findings = found | self.findings

    def escaped(self, error: BaseException) -> bool:
        """Take an error that has ended the call. Returns whether the simulator is behind it."""
        link: BaseException | None = error
        while link is not None and not refusal_behind(link):
            link = link.__cause__ or link.__context__
        if link is None or not (refusal := refusal_behind(link)):
            return False
        found = vars(link).get("_placewise_findings")
        if found is None:  # No move would mend it, so it did not come to the sink.
            frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
            sites = [(frame.f_code, frame.f_lasti) for frame in reversed(frames)]
            if not any(self.is_own(site) for site in sites):  # It is in backward.
                sites = [(self.entry, 0)]
            sites = [site for site in sites if is_user_file[site[0].co_filename]]
            found = dict(self._judge(replace(refusal, misplaced=False), sites))
        self.findings = found | self.findings
        return True

    def is_own(self, site: Site | None) -> bool:
        return bool(site and self.packages.files.get(site[0].co_filename))

    def check_weights(self, module: nn.Module, what: str) -> None:
        """Find those that the package has put on the CPU without asking for it."""
        refusal = Refusal(f"{what} has weights on the CPU, so its next use may fail")
        with unseen():
            operands = [
                operand
                for name, weight in weights_of(module).items()
                if not (nn.parameter.is_lazy(weight) or weight.is_meta) and weight.dim()
                for operand in operands_of(f"{type(module).__name__}.{name}", weight)
                if not operand.on_gpu and operand.placement.origin.how in _UNPLACED
            ]
            for operand in operands:
                origin = operand.placement.origin
                site, name = self.callers.site_of(origin), operand.name.rpartition(".")[2]
                if not (site and self.is_own(site)):
                    continue
                if not meaning.moves_attribute(site[0].co_filename, name):  # before each use
                    fix = Fix(FixKind.PASS_DEVICE, "give it the device of the other weights")
                    made = origin.site if site != origin.site else None
                    line = file_and_line(site)
                    cause = _Cause(line, line, [headline(operand, None)], fix, site, made)
                    self.findings = dict(self._entries(refusal, [cause], [site])) | self.findings

    def _judge(self, refusal: Refusal, stack: list[Site]) -> Iterator[tuple[Any, Finding]]:
        """`stack` has the innermost frame first. Yields each root cause with its finding."""
        # A tensor subclass only passes on the call that the package's other code has made.
        outer = [site for site in stack if site[0].co_name != "__torch_function__"]
        stack = outer if any(map(self.is_own, outer)) else stack
        own = next(filter(self.is_own, stack), None)
        strays = [o for o in suspects(refusal.operands) if o.index != self.mover.given.index]
        if not strays and len(refusal.operands) == 1 and not refusal.operands[0].on_gpu:
            strays = list(refusal.operands)
        causes = [found for operand in strays if (found := self._stray(refusal, operand))]
        if not strays and own and self._answers_for(refusal, stack[0][0].co_filename):
            text = refusal.fix or ("call .cpu() first" if refusal.misplaced else "")
            evidence = [headline(o, None) for o in refusal.operands[:1]]
            fix = Fix(FixKind.OTHER, text) if text else None
            causes = [_Cause(file_and_line(own), file_and_line(own), evidence, fix, own)]
        if strays and not causes:
            met = file_and_line(own or (self.entry, 0))
            self.others += ((met, operand.placement.origin) for operand in strays)
        return self._entries(refusal, causes, stack)

    def _entries(
        self, refusal: Refusal, causes: Iterable[_Cause], stack: list[Site]
    ) -> Iterator[tuple[Any, Finding]]:
        own = list(filter(self.is_own, stack))
        for key, cause, lines, fix, site, made in causes:
            involved = map(file_and_line, [*own, made] if made else own)
            if any(meaning.is_ignored(*line) for line in (cause, *involved)):
                continue
            lines += [f"Likely fix: {wording.inert(fix.text)}."] if fix else []
            error = Error(
                *described(file_and_line(own[0]) if own else cause),
                count=1,
                kind=AUDITED,
                type=refusal.error.__name__,
                message=refusal.message,
                explanation="\n".join(f"  {line}" for line in lines),
                cause="{}:{}".format(*cause),
                stack=["{}:{} in {}".format(*file_and_line(s), s[0].co_name) for s in stack[7::-1]],
                devices=[self.mover.device.type],
                rule=refusal.rule,
                fix=fix,
                made_at="{}:{}".format(*file_and_line(made)) if made else "",
            )
            spots = (each and source.spot_of(*each) for each in (site, own[0] if own else None))
            yield key, Finding(error, *spots)

    def _answers_for(self, refusal: Refusal, file: str) -> bool:
        """For a call that fails with all of its tensors on the GPU."""
        if not (self.packages.files.get(file) or is_installed(file)):
            return False  # It is in a callback of the test's.
        if refusal.misplaced and not (refusal.operands or refusal.fix):
            return False  # Its tensor's device is a guess.
        if refusal.rule == "generator":
            return not self.mover.met_generator
        # torch wants some arguments on the CPU, such as lengths, and so users leave them there.
        given = [o.tensor for o in refusal.operands if o.placement is self.mover.given]
        return refusal.rule == "numpy" or not given or any(it.is_floating_point() for it in given)

    def _stray(self, refusal: Refusal, operand: Operand) -> _Cause | None:
        """What is known of a misplaced tensor, if the package is to blame for it."""
        origin = operand.placement.origin
        found = holding_of(operand, [_by_class(each) for each in holdings()])
        site = self.callers.site_of(origin)
        line, fix = self._kept_since(operand.placement)
        if not fix:
            line = site and file_and_line(site)
        if not line or not self.packages.files.get(line[0]):
            return None
        if found and found[0].role is Role.ATTRIBUTE and line in self.run:
            found = None  # This very call has made it, so `.to()` could not have helped.
        is_indirect = (
            site and not fix and meaning.takes_device_from_elsewhere(source.spot_of(*site))
        )
        is_chosen = operand.index == HOST and origin.how in (How.MADE, How.MOVED)
        if is_chosen and is_indirect and not self.mover.stale:
            return None  # It may be a setting, which a user with a GPU would have changed.
        if is_chosen and not fix and self.mover.has_loose_layers:
            return None  # A user who moves only the whole model has those layers on the CPU too.
        key: object = line
        kept = []
        if found and not fix and (holding := found[0]).role is not Role.REGISTERED:
            key = holding.culprit  # A list is one mistake.
            number = source.assignment_of(*line, holding.culprit.rpartition(".")[2])
            if number and meaning.is_ignored(line[0], number):
                return None
            if holding.role is Role.ATTRIBUTE and meaning.registers(*line):
                # It is computed from a tensor that does move.
                tag = tag_of(holding.tensor)
                if number:
                    line = line[0], number
                elif tag and tag.site and self.is_own(tag.site):
                    line = file_and_line(tag.site)
            elif number and number != line[1]:
                kept = [f"  and is kept at {_quoted((line[0], number))}"]
        made = origin.site if site != origin.site else None
        if made and not (found or fix or self.is_own(made)):
            fix = Fix(
                FixKind.MOVE_RESULT, "that call gives a CPU tensor. Follow it with .to(device)"
            )
        elif made and not (found or fix):
            fix = Fix(FixKind.PASS_DEVICE, "pass the device on in that call")
        elif is_indirect and not found and origin.how is How.DEFAULTED:
            text = "the device there is None, which means the CPU. Take it from the inputs"
            fix = Fix(FixKind.PASS_DEVICE, text)
        place = "the CPU" if operand.index == HOST else operand.device
        fix = fix or fix_for(operand, found and found[0], refusal.operands)
        text = f"that line puts it on {place}. Use the device of the tensor that it must meet"
        fix = fix or Fix(FixKind.OTHER, refusal.fix or text)
        fix = replace(fix, text=fix.text.replace(f"'{self.mover.device}'", "other.device"))
        evidence = [headline(operand, found), f"  comes from {_quoted(line)}", *kept]
        return _Cause(key, line, evidence, fix, site, made)

    def _kept_since(self, tag: Placement) -> tuple[Line | None, Fix | None]:
        """The line and the fix, for a tensor whose device was decided too early."""
        origin = tag.origin
        if origin is self.on_cpu_before and tag.site:
            text = "an earlier call on the CPU has cached it. Make the device a part of the key"
            return file_and_line(tag.site), Fix(FixKind.OTHER, text)
        if origin in self.constants:
            line, name = self.constants[origin]
            text = f"{name} is made once, at import. Use {name}.to(other.device) in its place"
            return line, Fix(FixKind.OTHER, text, name)
        if origin not in self.mover.stale:
            return None, None
        owner, name = self.mover.stale[origin]
        text = (
            f"{type(owner).__name__}.{name} is set once, and does not follow .to(). Use the device "
            "of an input or of a parameter"
        )
        codes = (constructor_of(kind) for kind in type(owner).__mro__)
        for code in filter(None, codes):
            if number := source.assignment_of(code.co_filename, code.co_firstlineno, name):
                return (code.co_filename, number), Fix(FixKind.OTHER, text)
        return None, Fix(FixKind.OTHER, text)


def constructor_of(kind: type) -> CodeType | None:
    return getattr(inspect.unwrap(vars(kind).get("__init__", len)), "__code__", None)


def _by_class(holding: Holding) -> Holding:
    """The package's authors know `Layer.mean`, and not a test's `model.0.mean`."""
    if holding.role is not Role.ATTRIBUTE:
        return holding
    owner, new = holding.culprit.rpartition(".")[0], type(holding.owner).__name__
    path, culprit = (new + text.removeprefix(owner) for text in (holding.path, holding.culprit))
    return holding._replace(path=path, culprit=culprit)


def _quoted(line: Line) -> str:
    return wording.quoted(Entry(*described(line), 1))
