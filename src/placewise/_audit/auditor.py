"""Choosing which calls to replay, and keeping the answers. It runs in the program's process.

A call is replayed if it is the first of its function and class, has a kind of argument that none
before it had, or ran code that no replayed call has. The choice depends on the CPU's run alone and
never on the clock, so the replays can run beside the program.

Two forks cost far more than a short replay. So in a large suite a call with nothing risky in it is
copied, where it can be, and many such copies share their forks.
"""

import contextlib
import functools
import inspect
import resource
import shutil
import signal
import sys
import tempfile
import unittest
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from time import monotonic, process_time
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils.data import Dataset, Sampler

from placewise._options import Options
from placewise._sim.core.frames import Site, file_and_line, is_user_file, outwards
from placewise._sim.core.machine import state
from placewise._sim.core.torch_private import (
    C,
    dispatch_depth,
    function_depth,
    function_mode_at,
    unseen,
)

from . import meaning, source
from . import results as why
from .calls import Call, Contents
from .fork import Finish, Fork, Patience
from .history import Held, Histories, ImportTime
from .package import Packages
from .replay import Context
from .results import Answer, Results, Skipped
from .trials import Order, import_all, try_all, warm_up
from .watcher import Sites, Watcher

# Python and torch call these on their own, and a user has no arguments to move.
_PROTOCOL = frozenset(
    """
    __new__ __del__ __init_subclass__ __class_getitem__ __set_name__ __getattr__ __getattribute__
    __setattr__ __delattr__ __dir__ __hash__ __len__ __instancecheck__ __subclasscheck__
    __getstate__ __setstate__ __reduce__ __reduce_ex__ __torch_function__
    __torch_dispatch__ __tensor_flatten__ __tensor_unflatten__ __exit__ _apply setup_context
    _load_from_state_dict _save_to_state_dict <genexpr> <listcomp> <dictcomp> <setcomp>
    """.split()
)
_MOST_READ = 24  # calls of a function in a test. Later ones are replayed only if new code ran.
_MOST_RETRIES = 2  # of code whose replay did not check it in full
_MOST_SEARCHES = 3  # for the fix of one finding
# An answer is taken once so many more replays have started, or so many more calls were made.
_MOST_PENDING, _MOST_CALLS_AHEAD = 3, 500
# About so many functions with nothing risky in them are replayed, and one more for so many tests.
_FREE_FUNCTIONS, _TESTS_PER_FUNCTION = 250, 50
_BATCH = 128  # copied calls
_LARGE = (1 << 30) if sys.platform == "darwin" else (1 << 20)  # 1 GiB, in the unit of `ru_maxrss`


@dataclass
class _Running:
    call: Call
    kept: Call
    subject: Hashable  # its function and class
    reason: str = ""  # why it cannot be replayed
    caller: Site | None = None
    contents: Contents | None = None
    held: Held = field(default_factory=dict)
    forks: list[Fork] = field(default_factory=list)
    copy: Call | None = None  # in place of forks
    started: tuple[float, float] = (0, 0)


@dataclass
class _Pending:
    skipped: list[Skipped]  # for each call its gap, if the replay checks nothing
    forks: list[Fork]  # one for each machine
    number: int  # of calls so far


class Auditor:
    def __init__(
        self,
        options: Options,
        packages: Packages,
        results: Results,
        on_wait: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._on_wait = on_wait
        self._options, self._packages, self._results = options, packages, results
        self._context = Context(packages, Histories(packages), ImportTime(packages))
        self._machines = options.machines()
        self._watcher = Watcher(packages, self)
        self._test = ""
        self._share = 1.0
        self._running: _Running | None = None
        self._pending: deque[_Pending] = deque()
        self._batch: list[tuple[Call, Order, Skipped]] = []
        self._read: Counter[int] = Counter()
        self._kinds: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._covered: Sites = {}
        self._under_default: Sites = {}
        self._retries: Counter[Hashable] = Counter()
        self._longest = 0.0
        self._scratch = tempfile.mkdtemp(prefix="placewise-audit-")
        for machine in self._machines:
            warm_up(machine)

    def expect(self, tests: int) -> None:
        """Set the budget, from numbers that are the same in every worker."""
        allowed = _FREE_FUNCTIONS + tests / _TESTS_PER_FUNCTION
        if tests > allowed and not self._options.thorough:
            self._share = allowed / max(1, min(tests, self._packages.count_functions()))

    def watch(self, test: str) -> None:
        if len(self._batch) >= _BATCH and test != self._test:  # No test's patches are in place.
            self._start_batch()
        self._test = test
        self._read.clear()
        self._watcher.start()

    def pause(self) -> None:
        self._watcher.stop()

    def finish(self) -> None:
        """Wait for the replays that are still running."""
        try:
            if self._batch:
                self._start_batch()
            while self._pending:
                self._take_oldest()
        finally:
            self.close()

    def close(self) -> None:
        for fork in (fork for pending in self._pending for fork in pending.forks):
            fork.end()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def entering(self, frame: FrameType) -> bool:
        if frame.f_code.co_name not in _PROTOCOL:
            self._guarded(frame.f_code, self._enter, frame)
        return self._running is not None

    def left(self, returned: bool, result: Any, sites: Sites) -> None:
        if running := self._running:
            self._guarded(running.call.code, self._leave, running, returned, result, sites)
            self._drop()

    def _guarded(self, code: CodeType, step: Any, *arguments: Any) -> None:
        """An error here would be the program's, so it goes into the report instead."""
        try:
            step(*arguments)
        except Exception as error:
            self._results.skip(Skipped(code, code.co_qualname, Answer.fault(error).problem))
            self._drop()

    def _drop(self) -> None:
        running, self._running = self._running, None
        for fork in running.forks if running else ():
            fork.end()

    # Choosing.

    def _enter(self, frame: FrameType) -> None:
        self._read[id(frame.f_code)] += 1
        is_read = self._read[id(frame.f_code)] <= _MOST_READ
        if is_read and any(map(self._packages.has_frame, outwards(frame.f_back))):
            return  # The watcher started inside it.
        call = Call.of(frame)
        if issubclass(type(call.receiver), unittest.TestCase):
            return
        self._results.calls += 1
        if self._pending and self._results.calls - self._pending[0].number > _MOST_CALLS_AHEAD:
            self._take_oldest()
        subject = id(call.code), call.name, type(call.receiver).__qualname__
        self._running = running = _Running(call, call, subject)
        if is_read or call.is_constructor:
            self._look_at(running)
        if is_read and not running.reason:
            self._read_arguments(running, frame)
        running.started = process_time(), monotonic()

    def _look_at(self, running: _Running) -> None:
        running.reason = _obstacle(running.call)
        if not running.reason:
            with unseen():
                running.kept = self._context.histories.kept(running.call)

    def _read_arguments(self, running: _Running, frame: FrameType) -> None:
        call, histories = running.call, self._context.histories
        with unseen():
            running.contents = Contents(call)
        running.held = histories.held_by(call.receiver) if histories.of(call.receiver) else {}
        callers = (it for it in outwards(frame.f_back) if is_user_file[it.f_code.co_filename])
        running.caller = next(((it.f_code, it.f_lasti) for it in callers), None)
        if not (running.contents.is_movable or call.is_of_a_module):
            running.reason = why.NOTHING_TO_MOVE
        elif self._new_kinds(running):
            self._keep(running, [call.inner_code])

    def _new_kinds(self, running: _Running) -> set[Hashable]:
        kinds = running.contents.kinds if running.contents else set()
        all_of_them = frozenset(kinds) if self._options.thorough and running.contents else None
        return {*kinds, all_of_them} - self._kinds[running.subject]

    def _keep(self, running: _Running, codes: list[CodeType], uses_files: bool = False) -> None:
        """Keep the call as it is now in forks or as a copy, or else leave it out."""
        call = running.call
        if self._share < 1 and not self._is_risky(running.contents, codes):
            history = self._context.histories.of(call.receiver)
            # A copy has no history, and so its constructor cannot be varied.
            is_in_share = self._is_in_share(call)
            needs_history = is_in_share and history and any(history.steps[0].variants())
            with unseen():
                must_be_now = needs_history or uses_files or _has_modes()
                running.copy = None if must_be_now else running.copy or call.copied()
            if running.copy or not is_in_share:
                return
        running.forks = self._forks([call])

    def _is_in_share(self, call: Call) -> bool:
        name = f"{call.function.__module__}.{call.name}"
        return zlib.crc32(name.encode()) < self._share * 2**32

    def _is_risky(self, contents: Contents | None, codes: list[CodeType]) -> bool:
        self._context.import_time.update()
        names = self._context.import_time.names | (contents.plain if contents else set())
        return bool(contents and contents.has_other_dtypes) or any(
            meaning.is_risky(code) or not names.isdisjoint(code.co_names) for code in codes
        )

    def _forks(self, calls: list[Call]) -> list[Fork]:
        def work(machine: Options, orders: list[Order], finish: Finish) -> Answer:
            return try_all(self._context, machine, calls, orders)

        with self._waiting():
            while len(self._pending) >= _MOST_PENDING:
                self._take_oldest()
            self._context.import_time.update()
            return [Fork(functools.partial(work, machine)) for machine in self._machines]

    def _leave(self, running: _Running, returned: bool, result: Any, sites: Sites) -> None:
        if running.kept is running.call and not running.reason:  # It is in a loop of the test's.
            is_known = self._kinds[running.subject] and sites.keys() <= self._covered.keys()
            if is_known and not self._context.histories.is_followed(result):
                return self._results.skip(Skipped(running.call.code, running.call.name, why.ALIKE))
            self._look_at(running)
        call, reason = running.call, running.reason
        seconds = process_time() - running.started[0], monotonic() - running.started[1]
        self._longest = max(self._longest, *seconds)
        skipped = Skipped(
            call.code, call.name, reason or why.ALIKE, sites, running.subject, self._test
        )
        if not returned:
            return self._results.skip(skipped._replace(reason=why.FAILS_ON_CPU))
        codes = list({id(code): code for code in sites.values()}.values())
        uses_files = self._add_to_history(running, result, sites, codes)
        is_new_code = not sites.keys() <= self._covered.keys()
        mixes_defaults = not sites.keys() <= self._under_default.keys() and any(
            map(meaning.mixes_defaults, codes)
        )
        if reason == why.NOTHING_TO_MOVE:
            is_wanted = mixes_defaults
        else:
            is_wanted = not reason and (is_new_code or bool(self._new_kinds(running)))
        if is_wanted and not running.forks:
            # It is too late for the state before the call, but the call can be made again.
            running.call = call.again()
            self._keep(running, codes, uses_files)
        copy = None if running.forks else running.copy
        if not (running.forks or copy):
            return self._results.skip(
                skipped._replace(reason=why.OVER_BUDGET) if is_wanted else skipped
            )
        self._under_default |= sites if mixes_defaults else {}
        if not reason:
            self._covered |= sites
            self._kinds[running.subject] |= self._new_kinds(running)
        running.call = copy or running.call
        is_varied = is_new_code and (not copy or self._is_in_share(call))
        order = self._order(running, sites, codes, seconds[1])
        order = replace(
            order, uses_files=uses_files, is_varied=is_varied, mixes_defaults=mixes_defaults
        )
        if copy:
            return self._batch.append((copy, order, skipped))
        forks, running.forks = running.forks, []
        self._start(forks, [order], [skipped])

    def _add_to_history(
        self, running: _Running, result: Any, sites: Sites, codes: list[CodeType]
    ) -> bool:
        """Returns whether the call, or making its arguments again, may use files."""
        call, histories = running.call, self._context.histories
        if running.kept is not call:
            histories.add(call, running.kept, running.held, result, sites)
        is_own = any(map(meaning.names_files, codes)) or bool(
            running.contents and running.contents.has_paths
        )
        for history in filter(None, map(histories.of, (call.receiver, result))) if is_own else ():
            history.uses_files |= history.steps[-1] is running.kept
        given = filter(None, map(histories.of, call.named().values()))
        return is_own or any(history.uses_files for history in given)

    def _order(
        self, running: _Running, sites: Sites, codes: list[CodeType], seconds: float
    ) -> Order:
        lines = frozenset(file_and_line((code, at)) for (_, at), code in sites.items() if at)
        args, kwargs = running.call.split()
        given: dict[Any, Any] = {**dict(enumerate(args, -len(args))), **kwargs}
        left = meaning.kept_on_the_cpu(source.spot_of(*running.caller)) if running.caller else []
        errors = self._results.errors
        return Order(
            # Making an object again may take as long as any call has.
            patience=Patience(30 + 30 * self._longest, 4 + 2 * seconds),
            scratch=self._scratch,
            lines=None if self._options.thorough else lines,
            has_grad=torch.is_grad_enabled(),
            dtype=torch.get_default_dtype(),
            caches=frozenset().union(*map(meaning.caches_filled, codes)),
            left=tuple(id(given[it]) for it in left if type(given.get(it)) is torch.Tensor),
            settled=frozenset(it.cause for it in errors if it.edits or it.count >= _MOST_SEARCHES),
        )

    # Running beside the program.

    def _start_batch(self) -> None:
        calls, orders, skipped = map(list, zip(*self._batch, strict=True))
        self._batch.clear()
        self._start(self._forks(calls), orders, skipped)

    def _start(self, forks: list[Fork], orders: list[Order], skipped: list[Skipped]) -> None:
        self._pending.append(_Pending(skipped, forks, self._results.calls))
        order = orders[-1]
        # The program waits if it might remove a file that is needed, or if memory might run out.
        must_wait = order.uses_files or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _LARGE
        for fork in forks:
            fork.start(orders, Patience(20 * order.patience.busy, 30 + order.patience.asleep))
            if must_wait:
                with self._waiting():
                    fork.answer()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """A test's timeout does not run meanwhile."""
        timer = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            with self._on_wait():
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def _take_oldest(self) -> None:
        pending = self._pending[0]
        with self._waiting():
            wholes = [fork.answer() for fork in pending.forks]
            self._pending.popleft()
            import_all([name for it in wholes for name in it.imported])
        for at, skipped in enumerate(pending.skipped):
            self._take(skipped, [it.parts[at] if it.parts else it for it in wholes])

    def _take(self, skipped: Skipped, answers: list[Answer]) -> None:
        results = self._results
        for machine, answer in zip(self._machines, answers, strict=True):
            results.add(answer, machine.device, skipped)
        problems = sorted(
            (it.problem for it in answers), key=lambda it: (not why.is_fault(it), bool(it))
        )
        results.replayed += not problems[0]
        if not (reason := problems[0] or max(answer.doubt for answer in answers)):
            results.checked |= skipped.sites
            return
        results.skip(skipped._replace(reason=reason))
        # Another call may do better, with other objects.
        key = frozenset(skipped.sites)
        self._retries[key] += _MOST_RETRIES + 1 if reason == why.HUNG else 1
        if self._retries[key] <= _MOST_RETRIES and skipped.reason != why.NOTHING_TO_MOVE:
            self._kinds.pop(skipped.subject, None)
            for site in key - results.checked.keys():
                self._covered.pop(site, None)


def _has_modes() -> bool:
    return bool(
        function_depth() or torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
    )


def _obstacle(call: Call) -> str:
    """Why the call that is starting now is not one that a user would make on a GPU as it is."""
    if call.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return "it is a coroutine"
    if {Dataset, Sampler}.intersection(type(call.receiver).__mro__):
        return why.FOR_THE_CPU
    if type(torch.cuda) is not ModuleType:
        return "torch.cuda is mocked"
    if state.machine is not None:
        return why.SIMULATED
    if C._current_graph_task_id() != -1:
        return why.IN_BACKWARD
    modes = map(function_mode_at, range(function_depth()))
    if (
        dispatch_depth()
        or any(not isinstance(mode, DeviceContext) for mode in modes)
        or C._are_functorch_transforms_active()
        or C._get_tracing_state()
        or torch.compiler.is_compiling()
        or C._dynamo.eval_frame.get_eval_frame_callback()
        or _is_dynamos(call)
    ):
        return "it is being traced, compiled or transformed"
    return ""


def _is_dynamos(call: Call) -> bool:
    """Its rewritten code calls a graph that holds for the CPU alone, and has no guards itself."""
    utils = sys.modules.get("torch._dynamo.utils")
    return call.code in getattr(utils, "orig_code_map", ())
