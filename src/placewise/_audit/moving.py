"""Putting a call's arguments on a GPU, as a user would. It runs in a fork, and works in place.

Tensors are moved, `device` arguments changed, and `.to()` is called on what has it. That leaves
the tensors in plain attributes, whose values do not say where they would be. So their object is
made a second time, on the GPU, from its history, and each takes the device and the origin of its
counterpart in that twin. Where there is none, the tensor is *guessed* to be on the GPU, and a guess
is never the ground for a finding.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    How,
    Placement,
    device_at,
    place,
    tag_of,
)
from placewise._sim.core.refusal import refusal_behind, remember_source
from placewise._sim.core.torch_private import unseen

from . import meaning
from .calls import (
    LEAVES,
    SEQUENCES,
    Call,
    blank,
    fields,
    is_device,
    members,
    pretends,
    tensors_of,
    weights_of,
)
from .history import Histories, History
from .package import Packages

_DEEPEST = 24
_LARGEST_COPY = 1 << 16  # elements
_PLAIN_CONTAINERS = (dict, OrderedDict, *SEQUENCES)
_RECORDS = (types.SimpleNamespace, torch.distributions.Distribution)
_SWITCH = re.compile(r"_?((use|with|enable|on)_)?(cuda|gpu)(_enabled)?", re.IGNORECASE)
Twin = Callable[[], Any]  # It is made only if it is needed.


class Unmovable(Exception):
    """The arguments cannot be on this GPU. The text says why."""


@dataclasses.dataclass(frozen=True)
class Moves:
    """How a replay's arguments differ from those that a user with a GPU would most likely have."""

    twins: bool = True  # Without them, every plain attribute is a guess.
    remade: bool = False  # Each twin takes the place of its object.
    constructor: tuple[str, Any] | None = None  # another argument for the receiver's twin
    left: tuple[int, ...] = ()  # the ids of tensors and modules that stay on the CPU


class Mover:
    """With `HOST` for an index it moves nothing, and can still make objects again."""

    def __init__(self, index: int, packages: Packages, histories: Histories, moves: Moves) -> None:
        self.device = device_at(index)
        self.given = Placement(index, How.MOVED)  # that of the tensors which a user would move
        self.left = Placement(HOST, How.MADE)  # that of the tensors in `moves.left`
        self.moved: list[Any] = []  # the given tensors, and the modules and devices
        self.modules: list[nn.Module] = []  # on which `.to()` was called
        self.stuck: list[tuple[type, Exception]] = []  # the classes for which that raised
        self.used: list[History] = []
        self.met_generator = self.made_twins = False
        self.has_loose_layers = False  # A module was made from layers that its `.to()` leaves.
        self.switches: set[str] = set()  # such as `use_cuda`, where it is off
        self.guessed: set[str] = set()  # the plain attributes of which no twin told
        # Attributes that still say "cpu" after the move, by the origin of what is made with them.
        self.stale: dict[Placement, tuple[Any, Any]] = {}
        self._moves = moves
        self._receiver: Any = None
        self._not_given: set[int] = set()
        self._foreign: set[Hashable] = set()
        self._replaced_none = False
        # A module's constructor may be given its tensors on either device, before `.to()`.
        self._either = Placement(index, How.MOVED, guessed=True)
        self._guess = Placement(index, How.MOVED, guessed=True)
        self._packages, self._histories = packages, histories
        # By an object's id and whether it came as an argument: itself, what takes its place, and
        # whether that moved anything.
        self._done: dict[tuple[int, bool], tuple[Any, Any, bool]] = {}

    def call(self, call: Call, tag: Placement | None = None) -> Call:
        arguments = dict(call.arguments)
        if self._receiver is None:
            self._receiver = call.receiver
        if call.is_constructor:  # It has no state yet.
            self._leave_alone(call.receiver)
        # A tensor that stands in for a list or an array may be one that belongs on the CPU.
        code, named = call.inner_code, call.named()
        for name in meaning.takes_no_tensor(code):
            if isinstance(value := named.get(name), torch.Tensor) and not pretends(value):
                self._tensor(value, self._guess, _no_twin)
                self._not_given.add(id(value))
        self._fill(arguments, tag or self.given, _no_twin, 0)
        self._fill(call.function, self._guess, _no_twin, 0)
        return Call(call.function, arguments)

    def _leave_alone(self, value: Any) -> None:
        for is_argument in (False, True):
            self._done.setdefault((id(value), is_argument), (value, value, False))

    def _move(self, value: Any, tag: Placement, twin: Twin, depth: int) -> Any:
        """`tag` is for the tensors in `value` of which `twin` says nothing."""
        if issubclass(type(value), LEAVES) or depth > _DEEPEST:
            return value
        if type(value) in _PLAIN_CONTAINERS and not value:  # Each module has a dozen, for hooks.
            return value
        is_real = not pretends(value)
        key = id(value), tag is not self._guess
        if is_real and isinstance(value, torch.Tensor) and tag is self.given:
            if id(value) not in self._not_given:
                self._tensor(value, self.left if id(value) in self._moves.left else tag, twin)
            return value
        if done := self._done.get((id(value), True)) or self._done.get(key):
            self.moved += [self.device] * done[2]
            return done[1]
        self._done[key] = value, value, False
        moved, moved_before = value, len(self.moved)
        if not is_real:
            self._fill(value, self._guess, _no_twin, depth)
        elif isinstance(value, torch.Tensor):
            self._tensor(value, tag, twin)
        elif isinstance(value, torch.Generator):
            self.met_generator = True
        elif isinstance(value, PackedSequence):  # Its batch sizes stay on the CPU.
            self._fill([value.data, *value[2:]], tag, _no_twin, depth)
        elif type(value) is tuple:
            self._fill(items := list(value), tag, twin, depth)
            moved = tuple(items)
        elif isinstance(value, (dict, *SEQUENCES)) and not self._packages.has_type(type(value)):
            self._fill(value, tag, twin, depth)
        else:
            moved = self._object(value, tag, twin, depth)
        self._done[key] = value, moved, len(self.moved) > moved_before
        return moved

    def _tensor(self, tensor: torch.Tensor, tag: Placement, twin: Twin) -> None:
        with unseen():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                return
            before = tag_of(tensor)
        if tag is not self.given and tag is not self.left:
            if _is_known(before):
                return
            other: Any = None if id(tensor) in self._foreign else twin()
            with unseen():
                alike = isinstance(other, torch.Tensor) and other.size() == tensor.size()
                found, is_scalar = tag_of(other) if alike else None, not tensor.dim()
            if found and (_is_known(found) or found.guessed):
                tag = found
            elif not (alike or is_scalar) and isinstance(twin, _Member) and twin.is_lost():
                self.guessed.add(twin.attribute)
        if tag.index != HOST and not tag.guessed:
            self.moved.append(tensor)
        if tag is self.given:
            try:
                torch.empty(0, dtype=tensor.dtype, device=self.device)
            except Exception:
                raise Unmovable(
                    f"{self.device.type} has no {tensor.dtype} for an argument"
                ) from None
        with unseen():
            place(tensor, tag)
            if tensor.is_leaf and tensor.grad is not None:
                place(tensor.grad, tag)
        self._attached(tensor, tag)

    def _attached(self, tensor: torch.Tensor, tag: Placement) -> None:
        """What is kept on a tensor, such as a gradient for each sample, is on its device."""
        for value in fields(tensor).values() if tag is self.given else ():
            with unseen():
                if type(value) is torch.Tensor and value.shape[-tensor.dim() :] == tensor.shape:
                    place(value, tag)
        self._fill(tensor, self._guess, _no_twin, _DEEPEST - 2)

    def _object(self, value: Any, tag: Placement, twin: Twin, depth: int) -> Any:
        is_argument = tag is not self._guess
        history = self._histories.of(value)
        if history:
            self.used.append(history)
            held = self._histories.held_by(value).keys()
            self._foreign |= history.foreign | (held - history.held)
        # The test may have put a layer of its own making into a model.
        is_layer = isinstance(value, nn.Module) and history and history.steps[0].is_constructor
        if history and (is_argument or is_layer):
            twin = functools.cache(lambda: self._twin(history))
        elif is_argument and isinstance(value, nn.Module):
            twin = functools.cache(lambda: self._twin_in_model(value))
        moved = self._to(value) if is_argument else value
        if is_argument and history and (calls := history.calls()):
            before = len(self.modules)
            self._first_step(calls[0], value)  # It may hold what it was made from.
            if isinstance(value, nn.Module) and self.modules[before:] and not self.stuck:
                layers = set(map(id, nn.Module.modules(value)))
                self.has_loose_layers |= not layers.issuperset(map(id, self.modules[before:]))
        if self._moves.remade and history and (is_argument or is_layer):
            if (other := twin()) is None:
                raise Unmovable("its object could not be made again")
            object.__setattr__(moved, "__dict__", fields(other))
            self.moved += weights_of(moved).values() if isinstance(moved, nn.Module) else ()
            return moved
        if is_argument and isinstance(value, torch.optim.Optimizer):
            self._fill([group["params"] for group in value.param_groups], self.given, _no_twin, 0)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, _RECORDS)
        if history or isinstance(value, nn.Module) or not is_record:
            tag = self._guess
        if tag is self._guess and self._packages.has_type(type(value)):
            twin = _Member(twin, None, value)
        self._fill(moved, tag, twin, depth)
        return moved

    def _first_step(self, call: Call, made: Any) -> Call:
        return self.call(call, self._either if isinstance(made, nn.Module) else self.given)

    def _to(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            self._module_to(value)
        elif _has_to(value):
            with contextlib.suppress(Exception):  # It may mean something else.
                result = value.to(self.device)
                self.moved.append(value)
                return result if type(result) is type(value) else value
        return value

    def _module_to(self, module: nn.Module) -> None:
        try:
            with unseen():
                weights = weights_of(module)
                for tensor in weights.values():  # To copy a large one would double the memory.
                    if type(tensor) in PLAIN_TYPES and tensor.numel() > _LARGEST_COPY:
                        place(tensor, self.given)
            if weights or id(self._receiver) not in self._moves.left:
                module.to(self.device)
            self.moved += weights_of(module).values()
            self.modules += [module] if weights else []
        except Exception as error:
            if refusal_behind(error):
                raise Unmovable(f"a module could not be moved to {self.device.type}") from error
            self.stuck.append((type(module), error))

    def _fill(self, holder: Any, tag: Placement, twin: Twin, depth: int) -> None:
        for key, value, store in members(holder):
            inner = twin if twin is _no_twin else _Member(twin, key, holder)
            if value is False and isinstance(key, str) and _SWITCH.fullmatch(key):
                self.switches.add(key)
            if is_device(key, value) and self.given.index != HOST:
                moved = self._device(value, tag, inner, (holder, key))
            elif value is None and self._replaced_none:  # It may be that device, by another name.
                moved = other if isinstance(other := inner(), torch.device) else None
            else:
                moved = self._move(value, tag, inner, depth + 1)
            if moved is not value and store:
                store(moved)

    def _device(self, value: Any, tag: Placement, twin: Twin, attribute: tuple[Any, Any]) -> Any:
        if tag is not self._guess:
            self.moved.append(self.device)
            self._replaced_none |= value is None
        elif isinstance(other := twin(), str | torch.device):
            if not is_device("", other):
                self.moved.append(other)
                return other
            self.stale[origin := Placement(HOST, How.MADE)] = attribute
            return other if isinstance(other, str) else remember_source(torch.device("cpu"), origin)
        return str(self.device) if isinstance(value, str) else self.device

    def _twin(self, history: History) -> Any:
        """The object as a user with a GPU would have it, or `None` if that is not known."""
        original = history.owner()
        if not self._moves.twins or (calls := history.calls()) is None:
            return None
        first, *later = calls
        if self._moves.constructor and original is self._receiver:
            first = first.changed(*self._moves.constructor)
        self.made_twins = True
        moved_before, modules_before = len(self.moved), len(self.modules)
        try:
            with torch.random.fork_rng([]):
                if first.is_constructor:
                    twin = blank(type(original))
                    self._first_step(first.with_receiver(twin), original).run()
                else:
                    twin = self._first_step(first, original).run()
                if twin is original or type(twin) is not type(original):
                    return None
                twin = self._to(twin)
                if len(self.moved) == moved_before and not isinstance(twin, nn.Module):
                    # Its user has no way to ask for a GPU, so the CPU is no mistake.
                    self._give_benefit_of_doubt(twin)
                elif isinstance(twin, nn.Module) and not self.stuck:
                    nn.Module.train(twin, original.training)  # type: ignore[union-attr]
                self._leave_alone(twin)
                for call in later:
                    self.call(call.with_receiver(twin)).run()
        except Exception:
            return None
        finally:
            del self.moved[moved_before:], self.modules[modules_before:]
        return twin

    def forget_twins(self) -> None:
        """They may be large."""
        self._done.clear()

    def _give_benefit_of_doubt(self, twin: Any) -> None:
        with unseen():
            for tensor in tensors_of(twin, depth=8):
                if (tag := tag_of(tensor)) is None or tag.index == HOST:
                    place(tensor, self._guess)
        self._fill(twin, self._guess, _no_twin, 0)

    def _twin_in_model(self, layer: nn.Module) -> Any:
        for history in self._histories:
            model = history.owner()
            for name, other in model.named_modules() if isinstance(model, nn.Module) else ():
                if other is layer and (twin := self._twin(history)) is not None:
                    return dict(twin.named_modules()).get(name)
        return None


def _no_twin() -> None:
    return None


class _Member:
    """The twin of what `holder` has under `key`. With no key, it is the twin of the object."""

    def __init__(self, whole: Twin, key: Any, holder: Any) -> None:
        self._whole, self._key, self._holder = whole, key, holder

    def __call__(self) -> Any:
        whole, key = self._whole(), self._key
        if key is None or whole is None:
            return whole
        # An optimizer's state has tensors for keys, which its twin has in the same order.
        if isinstance(key, torch.Tensor):
            at = [id(each) for each in self._holder].index(id(key))
            return next(itertools.islice((it for _, it, _ in members(whole)), at, None), None)
        alike = (
            value for name, value, _ in members(whole) if type(name) is type(key) and name == key
        )
        return next(alike, None)

    def is_lost(self) -> bool:
        """Whether it is in an object of the package that has no twin."""
        if self._key is None:
            return self._whole() is None
        is_weight = self._key in ("_parameters", "_buffers") if type(self._key) is str else False
        return not is_weight and isinstance(self._whole, _Member) and self._whole.is_lost()

    @property
    def attribute(self) -> str:
        is_of_object = not isinstance(self._whole, _Member) or self._whole._key is None
        return str(self._key) if is_of_object else self._whole.attribute  # type: ignore[attr-defined]


def _is_known(tag: Placement | None) -> bool:
    return tag is not None and not tag.guessed and tag.origin.how is not How.UNKNOWN


def _has_to(value: Any) -> bool:
    method = inspect.getattr_static(type(value), "to", None)
    if not isinstance(method, types.FunctionType):
        return False
    parameters = inspect.signature(method).parameters.values()
    return any("dev" in each.name or each.kind is each.VAR_POSITIONAL for each in parameters)
