"""`Stage`: a device and a precision for one phase of a run."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import torch

from placewise._devices.parse import DeviceLike, parse
from placewise._devices.precision import (
    PRECISION_NAMES,
    choose_precision,
    grad_scaler,
    parse_precision,
)
from placewise._devices.resolve import DEVICE_VARIABLE, choose, locate_outside_stages, made_current
from placewise._move.to_device import to_device
from placewise._tree.module_state import ModuleOrOptimizer

from .round_trip import moved_temporarily
from .step import StepResult, step

_Batch = TypeVar("_Batch")


class Stage:
    """A phase of a run, such as training or testing, with its own device and precision.

    If `device` is "auto", `PLACEWISE_<NAME>_DEVICE` chooses it, else `PLACEWISE_DEVICE`, else the
    current accelerator, else the CPU. `precision` is "fp32", mixed "fp16" or "bf16", or "auto" for
    the device's best. `scaler_options`, such as `init_scale`, go to the gradient scaler.
    """

    __module__ = "placewise"

    def __init__(
        self,
        name: str,
        device: DeviceLike = "auto",
        precision: torch.dtype | str | int = "fp32",
        *,
        scaler_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A stage's first argument is a name such as 'train', not {name!r}.")
        if not name.strip():
            raise ValueError("A stage needs a name, such as 'train'.")
        self.name = name
        self._request = parse(device)
        self._precision = parse_precision(precision)
        self._scaler_options = dict(scaler_options or {})

    @cached_property
    def device(self) -> torch.device:
        """Chosen on first use, so a stage made before `init_distributed` gets its rank's GPU."""
        if self._request is not None:
            return locate_outside_stages(self._request)
        variable = f"PLACEWISE_{re.sub(r'[^A-Z0-9]', '_', self.name.strip().upper())}_DEVICE"
        return locate_outside_stages(*choose(variable, DEVICE_VARIABLE))

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type in which `autocast` computes. Weights stay as they are."""
        return choose_precision(self._precision, self.device)

    @cached_property
    def scaler(self) -> torch.amp.GradScaler:
        """The gradient scaler, which is enabled only for fp16."""
        return grad_scaler(self.device, self.dtype, **self._scaler_options)

    @contextmanager
    def using(self, *modules_and_optimizers: ModuleOrOptimizer) -> Iterator[Self]:
        """Move these to the stage's device, and make it current and the meaning of "auto".

        On exit or error each tensor goes back to where it was, with its new values.
        """
        for owner in modules_and_optimizers:
            if not isinstance(owner, ModuleOrOptimizer):
                raise TypeError(
                    f"using takes modules and optimizers, one to an argument, not "
                    f"{type(owner).__name__}. Move data with batches or to_device."
                )
        with made_current(self.device), moved_temporarily(modules_and_optimizers, self.device):
            yield self

    def batches(self, loader: Iterable[_Batch], *, non_blocking: bool = True) -> Iterable[_Batch]:
        """The batches of `loader` on the stage's device. It has a `len` if `loader` has."""
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches takes an iterable of batches, not {type(loader).__name__}.")
        cls = _SizedBatches if isinstance(loader, Sized) else _Batches
        return cls(loader, lambda batch: to_device(batch, self.device, non_blocking=non_blocking))

    def autocast(self) -> AbstractContextManager[Any]:
        """Autocast for the stage's device and precision. For fp32 it turns autocast off."""
        if self.dtype is not torch.float32:
            return torch.autocast(self.device.type, self.dtype)
        if torch.amp.is_autocast_available(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return nullcontext()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Scale `loss` and accumulate its gradients. `options` go to `Tensor.backward`."""
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"backward takes the loss as a tensor, not {type(loss).__name__}.")
        self.scaler.scale(loss).backward(**options)

    def step(
        self,
        *optimizers: torch.optim.Optimizer,
        max_norm: float | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> StepResult:
        """Unscale, clip, step each optimizer, update the scaler once and clear the gradients.

        `max_norm` limits the joint norm of all the optimizers' gradients. The result has that norm
        as `grad_norm`, and is false if fp16 overflow skipped the step.
        """
        return step(self.scaler, optimizers, max_norm, closure)

    def state_dict(self) -> dict[str, Any]:
        """The scaler's state, as plain numbers. It is empty unless the precision is fp16."""
        return self.scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the state of a stage on any device and in any precision."""
        if not isinstance(state, Mapping):
            raise TypeError(f"Expected the result of Stage.state_dict, not {type(state).__name__}.")
        if not state or not self.scaler.is_enabled():
            return
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"This is not the state of a stage: it lacks {', '.join(missing)}.")
        self.scaler.load_state_dict(dict(state))

    def __repr__(self) -> str:
        # Printing a stage must not choose its device.
        device = vars(self).get("device") or self._request or "auto"
        dtype = vars(self).get("dtype") or self._precision
        precision = "auto" if dtype is None else PRECISION_NAMES[dtype]
        return f"Stage({self.name!r}, device='{device}', precision={precision!r})"


class _Batches(Generic[_Batch]):
    """Can be iterated as often as its loader can."""

    def __init__(self, loader: Any, move: Callable[[_Batch], _Batch]) -> None:
        self._loader = loader
        self._move = move

    def __iter__(self) -> Iterator[_Batch]:
        return map(self._move, self._loader)


class _SizedBatches(_Batches[_Batch]):
    def __len__(self) -> int:
        return len(self._loader)
