"""A Mac has no CUDA. Any build of torch says so here as a Mac's build does."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C

_NOT_COMPILED = "Torch not compiled with CUDA enabled"


def install(patches: TorchPatches) -> None:
    patches.set(torch.version, "cuda", None)
    patches.set(C, "_has_cuda", False)
    patches.set(C, "_has_cudnn", False)
    patches.provide(torch.cuda, "_is_compiled", lambda: False)
    patches.provide(torch.cuda, "_lazy_init", _raising(AssertionError, _NOT_COMPILED))
    absent = _raising(AttributeError, "module 'torch._C' has no attribute '_cuda_setDevice'")
    patches.provide(C, "_cuda_setDevice", absent)
    dummy = _raising(RuntimeError, "Tried to instantiate dummy base class Event")
    patches.set(torch.cuda.Event, "__new__", dummy)
    patches.wrap(C, "_set_default_tensor_type", _set_default_tensor_type)
    if dist.is_available():
        patches.set(dist.distributed_c10d, "_NCCL_AVAILABLE", False)


def _raising(kind: type[Exception], message: str) -> Callable[..., NoReturn]:
    def stand_in(*_: Any, **__: Any) -> NoReturn:
        error = kind(message)
        error.add_note(
            "placewise: raised by a simulated Mac, which has no CUDA.\n"
            "  Likely fix: take the device from a tensor or the model, or from placewise.resolve()."
        )
        raise error

    return stand_in


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    """torch/csrc/tensor/python_tensor.cpp."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    if name.startswith("torch.cuda."):
        _raising(TypeError, f"type {name} not available. {_NOT_COMPILED}.")()
    original(kind)
