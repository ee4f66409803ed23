"""A DDP step on a bare `.cuda()`, which is right only in a rank that is bound to its GPU.

The argument says how the group starts: with `init_distributed`, or `forgetting` to bind.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import placewise as pw

if sys.argv[1] == "forgetting":
    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("nccl", rank=rank, world_size=2)
else:
    real_start = dist.init_process_group

    def start(*args, **kwargs):
        sys.stdout.write(f"rank {kwargs['rank']} starts on cuda:{torch.cuda.current_device()}\n")
        real_start(*args, **kwargs)

    dist.init_process_group = start
    world = pw.init_distributed()
    rank = world.rank

try:
    model = DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
except dist.DistBackendError as error:
    fix = error.__notes__[0].splitlines()[-1]
    sys.stdout.write(f"rank {rank} is told: {fix.strip()}\n")
    sys.stdout.flush()
    dist.barrier(dist.new_group(backend="gloo"))  # or the launcher would stop the slower rank
    raise
model(torch.full((1, 1), rank + 1.0).cuda()).sum().backward()
gradient = model.module.weight.grad
sys.stdout.write(
    f"rank {rank} has {gradient.item()} on {gradient.device} by {dist.get_backend()}\n"
)
dist.destroy_process_group()
