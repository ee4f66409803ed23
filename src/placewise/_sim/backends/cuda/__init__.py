"""NVIDIA's GPUs."""

from placewise._sim.core.stand_ins import TorchPatches

from . import (
    attention,
    build,
    cuda_only,
    driver,
    extensions,
    fft,
    fused_kernels,
    graph_trees,
    memory,
    nccl,
    profiler,
    rnn,
    streams,
    tensors,
    triton,
    unsupported,
)
from .backend import Cuda

BACKEND = Cuda()

_MODULES = (
    unsupported,  # first, since the others replace what they do support
    *(build, driver, streams, memory, tensors, profiler),
    *(attention, cuda_only, fft, fused_kernels, rnn, nccl),
    *(extensions, graph_trees, triton),
)


def install(patches: TorchPatches) -> None:
    for module in _MODULES:
        module.install(patches)
