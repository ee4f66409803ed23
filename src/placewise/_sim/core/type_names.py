"""How torch's messages spell dtypes and tensor types."""

import functools

import torch

from .placement import simulated
from .torch_private import C, undispatched, unseen


@functools.cache
def scalar_type_name(dtype: torch.dtype) -> str:
    """`Long` for `torch.int64`."""
    with unseen(), undispatched():
        name: str = C.TensorBase.type(torch.empty(0, dtype=dtype, device="cpu"))
    return name.rpartition(".")[2].removesuffix("Tensor")


def legacy_type_name(tensor: torch.Tensor, on_gpu: bool) -> str:
    """`torch.cuda.FloatTensor` and the like."""
    with unseen():
        name: str = C.TensorBase.type(tensor)
    return name.replace("torch.", f"torch.{simulated.device_type}.", 1) if on_gpu else name
