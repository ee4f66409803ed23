"""Floating-point types, mixed precision and gradient scalers."""

import inspect
from typing import Any

import torch

from .accelerator import UNINDEXED, backend
from .parse import DeviceLike
from .resolve import resolve

PRECISION_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_SHORT_NAMES = {name: dtype for dtype, name in PRECISION_NAMES.items()} | {"fp64": torch.float64}
_LIGHTNING = {
    "16": "fp16",
    "16-mixed": "fp16",
    "bf16-mixed": "bf16",
    "32": "fp32",
    "32-true": "fp32",
}


def grad_scaler(
    device: DeviceLike = "auto", dtype: torch.dtype | str = torch.float16, **options: Any
) -> torch.amp.GradScaler:
    """The gradient scaler for the type of `device`, enabled only if `dtype` is float16.

    `options`, such as `init_scale`, go to the scaler.
    """
    options["enabled"] = floating_dtype(dtype) is torch.float16 and options.get("enabled", True)
    type = resolve(device).type
    own = getattr(getattr(backend(type), "amp", None), "GradScaler", None)
    if own is None or type in ("cpu", "cuda"):  # Those two are deprecated.
        return torch.amp.GradScaler(type, **options)
    # A back end that inherits torch's constructor inherits its default, "cuda".
    if "device" in inspect.signature(own).parameters:
        options["device"] = type
    scaler: torch.amp.GradScaler = own(**options)
    return scaler


def floating_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """A floating-point dtype, from itself or its name."""
    if not isinstance(dtype, torch.dtype | str):
        raise TypeError(f"dtype must be a torch.dtype or its name, not {dtype!r}.")
    found = _named_dtype(dtype) if isinstance(dtype, str) else dtype
    if found is None or not found.is_floating_point:
        raise ValueError(
            f"dtype must be a floating-point type such as torch.float16 or 'bfloat16', "
            f"not {dtype!r}."
        )
    return found


def parse_precision(precision: torch.dtype | str | int) -> torch.dtype | None:
    """The dtype in which a stage computes, or None for "auto"."""
    if isinstance(precision, bool) or not isinstance(precision, torch.dtype | str | int):
        raise TypeError(f"precision must be a string or a torch.dtype, not {precision!r}.")
    name = str(precision).strip().lower()
    if name == "auto":
        return None
    dtype = _named_dtype(_LIGHTNING.get(name, name))
    if dtype not in PRECISION_NAMES:
        raise ValueError(
            f"The precision {precision!r} is not supported. Use 'fp32', 'auto', or mixed 'fp16' "
            "or 'bf16'. To cast the weights themselves, use to_device(model, device, dtype)."
        )
    return dtype


def choose_precision(asked: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype that was asked for if `device` supports it; for None, its best."""
    supported = _autocast_dtypes(device.type)
    if asked is None:
        if device.type in UNINDEXED:
            return torch.float32
        if torch.bfloat16 in supported and _has_native_bfloat16(device):
            return torch.bfloat16
        return torch.float16 if torch.float16 in supported else torch.float32
    if asked is not torch.float32 and asked not in supported:
        choices = [name for dtype, name in PRECISION_NAMES.items() if dtype in supported]
        raise ValueError(
            f"The precision {PRECISION_NAMES[asked]!r} is not supported on {device}. "
            f"Use one of: {', '.join(dict.fromkeys([*choices, 'fp32', 'auto']))}."
        )
    return asked


def _named_dtype(name: str) -> torch.dtype | None:
    name = name.strip().lower().removeprefix("torch.")
    found = _SHORT_NAMES.get(name) or vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def _autocast_dtypes(type: str) -> list[torch.dtype]:
    if not torch.amp.is_autocast_available(type):
        return []
    if hasattr(backend(type), "get_amp_supported_dtype"):
        return list(backend(type).get_amp_supported_dtype())
    return [torch.float16, torch.bfloat16]


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        # `is_bf16_supported` counts emulation, and asks about the current device only.
        return torch.cuda.get_device_capability(device.index)[0] >= 8
    ask = getattr(backend(device.type), "is_bf16_supported", None)
    if ask is None:
        return False
    counts_emulation = "including_emulation" in inspect.signature(ask).parameters
    return bool(ask(including_emulation=False) if counts_emulation else ask())
