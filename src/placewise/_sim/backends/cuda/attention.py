"""`scaled_dot_product_attention` under `sdpa_kernel`: choosing among CUDA's back ends."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.core.call import Refusal, by_name, operands_of
from placewise._sim.core.machine import current
from placewise._sim.core.placement import HOST, placement_of
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import autocast
from placewise._sim.dispatch.calls import run

from .rules import attention as rules

_Objection = Callable[[rules.Attention], str]
# In CUDA's order of preference: the `SDPBackend`, torch's switch, and what it would say against.
_FUSED: dict[str, tuple[str, _Objection]] = {
    "FLASH_ATTENTION": ("_get_flash_sdp_enabled", rules.against_flash),
    "EFFICIENT_ATTENTION": ("_get_mem_efficient_sdp_enabled", rules.against_efficient),
    "CUDNN_ATTENTION": ("_get_cudnn_sdp_enabled", rules.against_cudnn),
}
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_switching = threading.RLock()

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    patches.provide(C, "_is_flash_attention_available", lambda: True)
    names = ("flash", "mem_efficient", "cudnn")
    for name, backend in zip(names, _FUSED, strict=True):
        patches.provide(C, f"_can_use_{name}_attention", functools.partial(_can_use, backend))


def described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> rules.Attention | None:
    """The call, if it is well formed and on a GPU."""
    given = by_name(_PARAMETERS, args, kwargs)
    inputs = [given.get(name) for name in _PARAMETERS[:3]]
    if not all(isinstance(t, torch.Tensor) and placement_of(t).index != HOST for t in inputs):
        return None
    dtype = given["query"].dtype
    if autocast.is_on() and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    return rules.Attention(
        given["query"],
        given["key"],
        given["value"],
        given.get("attn_mask"),
        bool(given.get("is_causal")),
        bool(given.get("enable_gqa")),
        dtype,
        current().model.capability,
    )


def _objection(backend: str, call: rules.Attention) -> str:
    switch, against = _FUSED[backend]
    return against(call) if getattr(C, switch)() else "it has been runtime disabled"


def fused_backend(call: rules.Attention) -> str | None:
    """The name of the fused back end that CUDA would run, if any can."""
    return next((backend for backend in _FUSED if not _objection(backend, call)), None)


def _can_use(backend: str, params: Any, debug: bool = False) -> bool:
    given = {name: getattr(params, name) for name in (*_PARAMETERS[:4], "is_causal", "enable_gqa")}
    with unseen():
        call = described((), given)
        return call is not None and not _objection(backend, call)


def _require_backend(call: rules.Attention) -> None:
    if not (C._get_math_sdp_enabled() or fused_backend(call)):
        reasons = "; ".join(f"{backend}: {_objection(backend, call)}" for backend in _FUSED)
        fix = f"allow SDPBackend.MATH too, or meet a back end's needs ({reasons})"
        operands = [o for name in _PARAMETERS[:4] for o in operands_of(name, getattr(call, name))]
        message = "No available kernel. Aborting execution."
        refuse(Refusal(message, operands, fix=fix, misplaced=False))


@handles("_fused_sdp_choice")
def _choice(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = described(args, kwargs)
    if call is None:
        return run(func, args, kwargs)
    _require_backend(call)
    return int(getattr(C._SDPBackend, fused_backend(call) or "MATH"))


def attend(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = None if C._get_math_sdp_enabled() else described(args, kwargs)
    if call is None:
        return run(func, args, kwargs)
    _require_backend(call)
    with _switching:  # The CPU has fewer back ends, and may need the one that is switched off.
        try:
            C._set_sdp_use_math(True)
            return run(func, args, kwargs)
        finally:
            C._set_sdp_use_math(False)
