"""Several GPUs at work together: in one process, and in a process for each rank.

A call to NCCL passes through these modules in turn: `groups` (torch's `ProcessGroup`),
`operators` (the dispatcher), `collectives` (who sends what to whom), `communicator` (in which
order) and `wire` (over gloo). `rules` holds what NCCL refuses.
"""

import torch.distributed

from ..patches import Patches
from . import batch_norm, one_process


def install(patches: Patches) -> None:
    batch_norm.install(patches)
    one_process.install(patches)
    if torch.distributed.is_available() and torch.distributed.is_gloo_available():
        # Importing `sharded_attention` is all that it needs.
        from . import backend, ddp, dtensor, groups, sharded_attention  # noqa: F401

        for module in (backend, groups, ddp, dtensor):
            module.install(patches)
