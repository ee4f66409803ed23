"""The machine as torch shows it: device names, generators, saving, sharing and the lack of CUDA."""

import io
from multiprocessing.reduction import ForkingPickler

import torch
import torch.distributed as dist
import torch.multiprocessing  # It teaches the pickler to share tensors.

from placewise._verify.probes import Inapplicable, Probes
from placewise._verify.probes._operands import cpu, gpu


def _reloaded(tensor: torch.Tensor, location: str | None = None) -> object:
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), location)


def _all_reduce() -> None:
    if not dist.is_available():
        raise Inapplicable("needs torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(gpu(2))
    finally:
        dist.destroy_process_group()


PROBES: Probes = {
    "accelerator": lambda: (torch.accelerator.current_accelerator(), torch.mps.device_count()),
    "device_without_index": lambda: cpu(2).to("mps"),
    "type_name": lambda: gpu(2).type(),
    "cast_by_type_name": lambda: gpu(2).type(gpu(2).type()),
    "storage_device": lambda: gpu(2).untyped_storage().device,
    "generator_on_mps": lambda: torch.rand(2, device="mps", generator=torch.Generator("mps")),
    "generator_on_cpu": lambda: torch.rand(2, device="mps", generator=torch.Generator()),
    "reloaded": lambda: _reloaded(gpu(2)),
    "float64_loaded_onto_mps": lambda: _reloaded(cpu(2).double(), "mps"),
    "sent_to_a_process": lambda: len(ForkingPickler.dumps(gpu(2))) > 0,
    "all_reduce": _all_reduce,
    "cuda_method": lambda: cpu(2).cuda(),
    "cuda_factory": lambda: torch.ones(2, device="cuda"),
}
