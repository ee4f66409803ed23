"""Calls whose outcome on MPS is not that of the CPU's kernel."""

import re
from typing import Any

import torch

from placewise._sim.core.backend import Failure
from placewise._sim.core.call import Call
from placewise._sim.core.dtypes import HALVES
from placewise._sim.core.placement import tensors_in
from placewise._sim.core.refusal import refuse
from placewise._sim.dispatch.cpu_kernels import recast

from .limits import check_size

# Functions whose OpInfos have half precision on MPS and not on the CPU, by how their names start.
_TAKE_HALVES = ("avg_pool3d", "cdist", "fft_", "polar", "special_", "stft")
_CPU_LACKS_HALVES = re.compile(r"(implemented for '|Unsupported dtype |of type: )(Half|BFloat16)")
_CPU_OUT_OF_MEMORY = re.compile(r"you tried to allocate (\d+) bytes")


def bincount(call: Call) -> Any:
    """The CPU would sum any weights but float32 ones in float64."""
    return call["self"].bincount(call["weights"].float(), call["minlength"])


def after_failure(failure: Failure) -> Any:
    error, name, args, kwargs, retry = failure
    if request := _CPU_OUT_OF_MEMORY.search(str(error)):
        refuse(check_size(int(request[1])))
    half = next((t.dtype for t in tensors_in(args) if t.dtype in HALVES), None)
    lacking = name.startswith(_TAKE_HALVES) and _CPU_LACKS_HALVES.search(str(error))
    if half is None or not lacking or "out" in kwargs:
        return NotImplemented
    wide_args, wide_kwargs = recast((args, kwargs), half, torch.float32)
    result = recast(retry(*wide_args, **wide_kwargs), torch.float32, half)
    return recast(result, torch.complex64, torch.complex32) if half == torch.float16 else result
