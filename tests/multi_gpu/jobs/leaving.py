"""Three ranks reduce a tensor for each batch, and the rank that the argument names has fewer."""

import sys
import time

import torch
import torch.distributed as dist


def main(rank, leaver):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=3)
    for _ in range(2 if rank == leaver else 3):
        dist.all_reduce(torch.ones(1).cuda())
    time.sleep(0.2)  # The others are waiting by now.
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (int(sys.argv[1]),), 3, start_method="fork")
