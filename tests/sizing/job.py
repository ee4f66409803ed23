"""Two steps of a distributed job, for each way named. Rank 0 prints its peaks as JSON."""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def network():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(3))
    )


def ddp():
    return nn.parallel.DistributedDataParallel(network().cuda())


def fsdp(mesh=None, model=None):
    model = model or network()
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def tensor_parallel(mesh=None):
    mesh, model = mesh or init_device_mesh("cuda", (dist.get_world_size(),)), network()
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def both():
    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp(mesh["dp"], tensor_parallel(mesh["tp"]))


def peak_of(make):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = make()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        loss = model(torch.randn(512, 512, device="cuda")).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    peaks = {name: peak_of(globals()[name]) for name in sys.argv[1:]}
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps(peaks))
    dist.destroy_process_group()
