"""`torch.profiler` accepts the CUDA activity, and records the CPU work that stands in for it."""

from typing import Any

import torch

from placewise._sim.core.stand_ins import TorchPatches


def install(patches: TorchPatches) -> None:
    patches.wrap(torch.autograd.profiler.profile, "__init__", _on_cpu)
    patches.provide(torch.autograd.profiler.emit_nvtx, "__enter__", lambda ranges: ranges)
    patches.provide(torch.autograd.profiler.emit_nvtx, "__exit__", lambda *_: False)


def _on_cpu(original: Any, profile: Any, /, *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        kwargs.update(use_device=None, use_cpu=True)
    original(profile, *args, **kwargs)
