"""Stand-ins for the parts of torch that need a GPU, a module each.

A module registers handlers for calls that reach the function mode when it is imported, and
patches what bypasses the mode in its `install`.
"""

from .backends.cuda import (
    attention,
    build,
    driver,
    memory,
    nccl,
    profiler,
    rnn,
    streams,
    unsupported,
)
from .dispatch import autocast, python_functions
from .patches import Patches
from .torch_api import (
    autograd,
    compilers,
    custom_operators,
    factories,
    generators,
    interop,
    legacy_types,
    optimizers,
    storages,
    tensors,
    threads,
    transfers,
    warning_lines,
)

# Importing these is all that they need.
__all__ = ["custom_operators", "fft", "function_mode", "install", "transfers"]

_INSTALLED = (
    unsupported,  # first, since the others replace what they do support
    *(
        storages,
        tensors,
        factories,
        legacy_types,
        interop,
        python_functions,
        threads,
        warning_lines,
    ),
    *(build, driver, streams, generators, memory),
    *(autograd, autocast, optimizers, attention, rnn, compilers, profiler, nccl),
)


def install(patches: Patches) -> None:
    for module in _INSTALLED:
        module.install(patches)
