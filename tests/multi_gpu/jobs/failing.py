"""Two ranks reduce a tensor, and then rank 1 makes a placement error. By default it spawns them."""

import os
import sys

import torch
import torch.distributed as dist


def main(rank, arrangement):
    if arrangement == "masked":
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    elif arrangement == "two-machines":
        os.environ["NODE_RANK"] = str(rank)
    else:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=2)
    try:
        total = torch.ones(2).cuda()
        dist.all_reduce(total)
        sys.stdout.write(f"rank {rank} has {total.tolist()} on {total.device}\n")
        sys.stdout.flush()
        dist.barrier(device_ids=[total.device.index])
        if rank == 1:
            forgotten = torch.zeros(2)
            total += forgotten
        dist.all_reduce(total)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) > 2:  # One rank, with no launcher to stop it.
        main(int(sys.argv[2]), sys.argv[1])
    elif "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
