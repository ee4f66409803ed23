"""torch describes itself as a CUDA build, since libraries ask before they look for a GPU."""

from typing import Any

import torch

from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C

_CUDA = (12, 8)
CUDNN = (9, 19, 0) if torch.__version__ >= "2.11" else (9, 10, 2)
_NCCL = (2, 27, 5)
_ARCHITECTURES = "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


def install(patches: TorchPatches) -> None:
    patches.set(torch.version, "cuda", torch.version.cuda or "{}.{}".format(*_CUDA))
    major, minor = map(int, str(torch.version.cuda).split(".")[:2])
    patches.set(C, "_has_cuda", True)
    patches.provide(C, "_cuda_getCompiledVersion", lambda: major * 1000 + minor * 10)
    patches.provide(C, "_cuda_getArchFlags", lambda: _ARCHITECTURES)
    patches.provide(C, "_nccl_version", lambda: _NCCL[0] << 32 | _NCCL[1] << 16 | _NCCL[2])
    patches.provide(C, "_nccl_version_suffix", lambda: b"")

    # `torch.backends.cudnn` is an object that forwards to its real module.
    cudnn = getattr(torch.backends.cudnn, "m", torch.backends.cudnn)
    patches.set(C, "_has_cudnn", True)
    patches.provide(cudnn, "_init", lambda: True)
    patches.set(cudnn, "__cudnn_version", CUDNN[0] * 10000 + CUDNN[1] * 100 + CUDNN[2])

    _keep(patches, "_cuda_{}_cudnn_benchmark_limit", 10)
    _keep(patches, "_{}_linalg_preferred_backend", C._LinalgBackend.Default)
    _keep(patches, "_{}_blas_preferred_backend", C._BlasBackend.Cublas)
    patches.set(torch.backends.cuda.cuFFTPlanCache, "size", 0)
    patches.set(torch.backends.cuda.cuFFTPlanCache, "max_size", 4096)
    patches.provide(torch, "_cufft_clear_plan_cache", lambda index: None)


def _keep(patches: TorchPatches, name: str, initial: Any) -> None:
    """A tuning knob of a CUDA library: it reads back as it was set, and changes nothing."""
    value = [initial]
    patches.provide(C, name.format("get"), lambda *_: value[0])
    patches.provide(C, name.format("set"), lambda *args: value.__setitem__(0, args[-1]))
