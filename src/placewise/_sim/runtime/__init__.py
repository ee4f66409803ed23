"""Stand-ins for the parts of torch that need a GPU, a module each.

A module registers handlers for calls that reach the function mode when it is imported, and
patches what bypasses the mode in its `install`.
"""

from .. import autocast, descent, distributed, intercept
from ..patches import Patches
from . import (
    attention,
    autograd,
    build,
    compilers,
    cuda_api,
    custom_operators,
    exchange,
    factories,
    fourier,
    generators,
    legacy_types,
    memory,
    optimizers,
    profiler,
    sequences,
    storages,
    streams,
    tensors,
    threads,
    transfers,
    unsupported,
    warning_lines,
)

# Importing these is all that they need.
__all__ = ["custom_operators", "fourier", "install", "intercept", "transfers"]

_INSTALLED = (
    unsupported,  # first, since the others replace what they do support
    *(storages, tensors, factories, legacy_types, exchange, descent, threads, warning_lines),
    *(build, cuda_api, streams, generators, memory),
    *(autograd, autocast, optimizers, attention, sequences, compilers, profiler, distributed),
)


def install(patches: Patches) -> None:
    for module in _INSTALLED:
        module.install(patches)
