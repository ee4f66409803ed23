"""Several GPUs at work together: in one process, and in a process for each rank.

A call to NCCL passes through these modules in turn: `groups` (torch's `ProcessGroup`),
`operators` (the dispatcher), `collectives` (who sends what to whom), `communicator` (in which
order) and `wire` (over gloo). `rules` holds what NCCL refuses.
"""

import torch.distributed

from placewise._sim.patches import Patches

from . import comm, sync_batch_norm


def install(patches: Patches) -> None:
    sync_batch_norm.install(patches)
    comm.install(patches)
    if torch.distributed.is_available() and torch.distributed.is_gloo_available():
        # Importing `sharded_attention` is all that it needs.
        from . import ddp, dtensor, groups, process_group, sharded_attention  # noqa: F401

        for module in (process_group, groups, ddp, dtensor):
            module.install(patches)
