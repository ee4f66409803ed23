"""Mistakes that raise nothing on any hardware. Each gives one `MistakeWarning` for its line."""

import functools
import gc
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from placewise._errors import MistakeWarning
from placewise._sim.core.call import by_name
from placewise._sim.core.frames import is_user_file, outwards
from placewise._sim.core.machine import Machine, current, state
from placewise._sim.core.placement import home_of
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, undispatched, unseen

from .saved_tensors import accumulator_of

_HOOKED = "placewise.ddp"
# A limit of at least this share of the loss scale is taken to allow for the scale.
_SMALLEST_MEANT_LIMIT = 0.01


class _Line(NamedTuple):
    """The arguments of `warnings.warn_explicit` that say where."""

    filename: str
    lineno: int
    module: str


@dataclass
class _Wrapper:
    """What has happened to a `DistributedDataParallel` since its last optimizer step."""

    parameters: list[torch.Tensor]  # those that its reducer has hooks for
    was_called: bool = False
    # By the id of each parameter that got a gradient with no call of it: the line of the backward.
    bypassed: dict[int, _Line] = field(default_factory=dict)


class _Evidence:
    """A part of the machine."""

    def __init__(self, machine: Machine) -> None:
        self.judged: set[tuple[str, _Line]] = set()
        self.wrappers = weakref.WeakKeyDictionary[Any, _Wrapper]()
        # By the id of each parameter that was clipped since a loss was scaled: limit and line.
        self.clipped: dict[int, tuple[float, _Line]] | None = None


def _evidence() -> _Evidence:
    return current().part(_Evidence)


def _user_line() -> _Line:
    frames = list(outwards(sys._getframe(1)))
    frame = next((f for f in frames if is_user_file[f.f_code.co_filename]), frames[0])
    return _Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_globals.get("__name__", ""))


def _is_new(kind: str, line: _Line) -> bool:
    judged = _evidence().judged
    is_new = (kind, line) not in judged
    judged.add((kind, line))
    return is_new


def _warn(line: _Line, text: str) -> None:
    warnings.warn_explicit(f"placewise: {text}", MistakeWarning, *line)


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


# A parameter that is moved after it was made.


def _set_attribute(original: Any, module: nn.Module, name: str, value: Any) -> None:
    original(module, name, value)
    if type(value) is not torch.Tensor or torch.compiler.is_compiling():
        return
    with unseen():
        node: Any = None if value._is_view() else value.grad_fn  # A stale view's would raise.
    while node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    parameter = getattr(node, "variable", None)
    if not isinstance(parameter, nn.Parameter) or not _is_new("parameter", line := _user_line()):
        return
    # A module or an optimizer that holds the parameter itself does so in a dict or a list.
    if not any(isinstance(holder, dict | list) for holder in gc.get_referrers(parameter)):
        _warn(
            line,
            f"{type(module).__name__}.{name} is a copy of an nn.Parameter and not one itself, so "
            "it will be neither trained nor saved. Move or cast the tensor first, as in "
            "nn.Parameter(tensor.to(device)).",
        )


# Gradients that are clipped before they are unscaled.


def _scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        _evidence().clipped = {}
    return original(scaler, *args, **kwargs)


def _clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (clipped := _evidence().clipped) is not None:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = by_name(["max_norm"], args, kwargs).get("max_norm", kwargs.get("clip_value"))
        if isinstance(limit, int | float):
            clipped |= dict.fromkeys(map(id, parameters), (limit, _user_line()))
    return original(parameters, *args, **kwargs)


def _unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only now is it certain that the gradients were still scaled when they were clipped."""
    if not torch.compiler.is_compiling() and (clipped := _evidence().clipped):
        found = [clipped.pop(id(p)) for p in _parameters_of(optimizer) if id(p) in clipped]
        if found and (scale := _scale_of_gradients(scaler, optimizer)) > 1:
            limit, line = found[0]
            if limit < _SMALLEST_MEANT_LIMIT * scale and _is_new("clip", line):
                _warn(
                    line,
                    f"these gradients are clipped to {limit:g} while they are still scaled by "
                    f"{scale:g}, so the real limit is {limit / scale:.2g}. Call "
                    "scaler.unscale_(optimizer) before clipping.",
                )
    return original(scaler, optimizer, *args, **kwargs)


def _scale_of_gradients(scaler: Any, optimizer: Any) -> float:
    if not scaler.is_enabled() or scaler._scale is None:
        return 1
    progress = scaler._per_optimizer_states.get(id(optimizer))
    with unseen(), undispatched():  # The program does not wait for its GPU here.
        return 1 if progress and progress["stage"].name != "READY" else float(scaler._scale)


# Gradients that `DistributedDataParallel` does not average.


def _follow(ddp: Any, parameters: list[torch.Tensor]) -> None:
    wrapper = _evidence().wrappers[ddp] = _Wrapper([p for p in parameters if not p.is_inference()])
    owner = weakref.ref(ddp)

    def accumulated(key: int, *_: Any) -> None:
        if (ddp := owner()) and ddp.require_backward_grad_sync and not wrapper.was_called:
            wrapper.bypassed[key] = _user_line()

    for parameter in wrapper.parameters:
        accumulator = accumulator_of(parameter)
        accumulator.metadata[_HOOKED] = True
        accumulator.register_hook(functools.partial(accumulated, id(parameter)))


def _before_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and (wrapper := _evidence().wrappers.get(ddp)):
        wrapper.was_called = True
        trained = (p for p in wrapper.parameters if p.requires_grad)
        if lost := {id(p) for p in trained if _HOOKED not in accumulator_of(p).metadata}:
            del _evidence().wrappers[ddp]
            _warn(
                _user_line(),
                f"DistributedDataParallel no longer averages the gradients of {_names(ddp, lost)}, "
                "so the ranks will drift apart, as they would on real GPUs. A change of device or "
                "dtype after wrapping, such as model.cpu() and then model.cuda(), gives a "
                "parameter a new gradient accumulator, and DDP's hooks stay on the old one. Make "
                "the trip with placewise.Stage.using(model), or wrap the model again after it.",
            )
    return original(ddp, *args, **kwargs)


def _names(ddp: Any, keys: set[int]) -> str:
    names = [name for name, parameter in ddp.module.named_parameters() if id(parameter) in keys]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def reduced_by_hand(tensors: list[torch.Tensor]) -> None:
    """An all-reduce of a gradient, or of a tensor that could hold them all, does DDP's work."""
    for wrapper in _evidence().wrappers.values():
        gradients = [p.grad for p in wrapper.parameters if id(p) in wrapper.bypassed]
        sizes = {id(home_of(g)): g.numel() for g in gradients if g is not None}
        if any(id(home_of(t)) in sizes or t.numel() >= sum(sizes.values()) for t in tensors):
            wrapper.bypassed.clear()


def _after_step(optimizer: Any, *_: Any) -> None:
    """Gradients that no optimizer uses do no harm, as a critic's in the step of its generator."""
    if torch.compiler.is_compiling() or state.machine is None:
        return
    if C._current_autograd_node() is not None:  # It steps in backward, as DDP hands it gradients.
        return
    with unseen():
        stepped = {id(p) for p in _parameters_of(optimizer) if p.grad is not None}
    wrappers = _evidence().wrappers
    for owner, wrapper in [(weakref.ref(ddp), wrapper) for ddp, wrapper in wrappers.items()]:
        if stepped.isdisjoint(map(id, wrapper.parameters)):
            continue
        strays = set() if wrapper.was_called else stepped & wrapper.bypassed.keys()
        lines = [wrapper.bypassed[key] for key in strays]
        wrapper.was_called, wrapper.bypassed = False, {}
        if lines and torch.distributed.is_initialized() and _is_new("bypass", lines[0]):
            gc.collect()  # The program may have dropped the wrapper, to go on alone.
            if ddp := owner():
                _warn(
                    lines[0],
                    f"the gradients of {_names(ddp, strays)} come from no call of their "
                    "DistributedDataParallel wrapper, so they are not averaged and the ranks will "
                    "drift apart. Compute the loss through model(...), and not model.module.",
                )


def install(patches: TorchPatches) -> None:
    step_hooks: list[Any] = []

    def build_reducer(original: Any, ddp: Any, parameters: list[torch.Tensor], *rest: Any) -> None:
        original(ddp, parameters, *rest)
        if ddp.mixed_precision is not None or ddp._use_python_reducer:
            return  # These hook the parameters in ways of their own.
        _follow(ddp, parameters)
        if not step_hooks:  # It is left until now, since every optimizer step pays for it.
            step_hooks.append(register_optimizer_step_post_hook(_after_step))
            patches.on_undo(step_hooks[0].remove)

    patches.wrap(DistributedDataParallel, "_ddp_init_helper", build_reducer)
    patches.wrap(DistributedDataParallel, "_pre_forward", _before_forward)
    patches.wrap(nn.Module, "__setattr__", _set_attribute)
    patches.wrap(torch.amp.GradScaler, "scale", _scale)
    for name in ("unscale_", "step"):
        patches.wrap(torch.amp.GradScaler, name, _unscale)
    # `clip_grad_norm_` calls the first, so it is seen even if it was imported earlier.
    patches.wrap(nn.utils.clip_grad, "_clip_grads_with_norm_", _clip)
    for name in ("clip_grads_with_norm_", "clip_grad_value_"):
        patches.wrap(nn.utils, name, _clip)
