"""`torch.distributed` has no operator for MPS tensors: torch/csrc/distributed/c10d/Ops.cpp.

With the fallback, a Mac runs a collective on copies and drops what they receive. That is not
simulated: it then works as on the CPU.
"""

import functools
from typing import Any

import torch.distributed as dist

from placewise._sim.core.call import operands_of
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import unseen

from . import fallback

# The methods of `ProcessGroup` whose operator is not their name and an underscore.
_OPERATORS = {
    "send": "send",
    "recv_anysource": "recv_any_source_",
    "all_gather_single": "_allgather_base_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "all_to_all_single": "alltoall_base_",
}
_METHODS = """
    allreduce allreduce_coalesced allgather _allgather_base allgather_coalesced alltoall
    alltoall_base broadcast gather recv reduce reduce_scatter _reduce_scatter_base scatter
""".split()
# What DistributedDataParallel calls first, in C++.
_FUNCTIONS = {"_verify_params_across_processes": "allgather_", "_broadcast_coalesced": "broadcast_"}


def install(patches: TorchPatches) -> None:
    if not dist.is_available() or fallback.is_enabled():
        return
    methods = {name: f"{name}_" for name in _METHODS} | _OPERATORS
    for owner, operators in ((dist.ProcessGroup, methods), (dist, _FUNCTIONS)):
        for name, operator in operators.items():
            if hasattr(owner, name):
                patches.wrap(owner, name, functools.partial(_collective, operator))


def _collective(operator: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    with unseen():
        operands = [o for o in operands_of("tensors", [*args, *kwargs.values()]) if o.on_gpu]
    if operands:
        fix = "keep the tensors that ranks exchange, and a model under DDP, on the CPU"
        refuse(fallback.not_implemented(f"c10d::{operator}", operands, fix))
    return original(*args, **kwargs)
