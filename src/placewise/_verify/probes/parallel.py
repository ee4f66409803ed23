"""What one process can ask of several GPUs: NCCL in a world of one, and `DataParallel`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import comm

from . import Inapplicable, Probes
from ._operands import cpu, gpu, gpu1, second_gpu


def _all_reduce(tensor: Tensor, op: str = "SUM", **options: Any) -> Tensor:
    if not (dist.is_available() and dist.is_nccl_available()):
        raise Inapplicable("needs NCCL")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, **options)
    try:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    finally:
        dist.destroy_process_group()
    return tensor


def _data_parallel(home: int) -> object:
    model = nn.DataParallel(nn.Linear(2, 2).cuda(second_gpu()).cuda(home), [0, 1], output_device=1)
    return model(cpu(4, 2))


PROBES: Probes = {
    "nccl_all_reduce": lambda: _all_reduce(gpu(2)),
    "nccl_average": lambda: _all_reduce(gpu(2), "AVG"),
    "nccl_bool": lambda: _all_reduce(gpu(2).bool()),
    "nccl_channels_last": lambda: _all_reduce(gpu(2, 2, 2, 2).permute(0, 3, 1, 2)),
    "nccl_cpu_tensor": lambda: _all_reduce(cpu(2)),
    "nccl_transposed": lambda: _all_reduce(gpu(2, 2).T),
    "nccl_strided": lambda: _all_reduce(gpu(4)[::2]),
    "nccl_int16": lambda: _all_reduce(gpu(2).short()),
    "nccl_bitwise": lambda: _all_reduce(gpu(2).int(), "BOR"),
    "nccl_bool_average": lambda: _all_reduce(gpu(2).bool(), "AVG"),
    "nccl_sparse": lambda: _all_reduce(gpu(2).to_sparse()),
    "nccl_unbound_gpu": lambda: _all_reduce(gpu1(2), device_id=0),
    "data_parallel": lambda: _data_parallel(home=0),
    "data_parallel_on_second_gpu": lambda: _data_parallel(home=1),
    "scatter": lambda: comm.scatter(cpu(2), [0, second_gpu()]),
    "broadcast": lambda: comm.broadcast(gpu(2), [0, second_gpu()]),
    "gather_cpu_tensor": lambda: comm.gather([gpu(2), cpu(2)]),
    "batch_norm_stats": lambda: torch.batch_norm_stats(gpu(2, 2).half(), 1e-5),
}
