"""What only a CUDA tensor has: `.cuda()`, a pointer for other libraries, and IPC handles."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from placewise._sim.core.call import by_name
from placewise._sim.core.machine import as_device, state
from placewise._sim.core.placement import How, Placement, place_storage
from placewise._sim.core.stand_ins import Handlers, TorchPatches, wrapping
from placewise._sim.errors import NotSimulatedError
from placewise._sim.torch_api.storages import as_host_memory
from placewise._sim.torch_api.transfers import move

handles = Handlers()


class _AbsentError(NotSimulatedError, AttributeError):
    """`hasattr` sees no such attribute."""


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    interface = vars(torch.Tensor)["__cuda_array_interface__"].fget
    patches.set(torch.Tensor, "__cuda_array_interface__", property(wrapping(interface, _pointer)))
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in (torch.Tensor, torch.nn.Parameter):
        patches.item(reducers, kind, wrapping(reducers[kind], _share))


@handles("cuda")
def _cuda(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = by_name(("device", "non_blocking"), args[1:], kwargs)
    named = options.pop("device", None)
    device = as_device("cuda" if named is None else named)
    if device.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return move(args[0], device, **options)


def _pointer(original: Any, tensor: torch.Tensor) -> Any:
    if tensor.is_cuda:
        raise _AbsentError(
            "placewise cannot simulate __cuda_array_interface__, a pointer to GPU memory."
        )
    return original(tensor)


def _share(original: Any, tensor: torch.Tensor) -> Any:
    """CUDA shares a tensor with another process by a handle. Shared memory does the same."""
    if not tensor.is_cuda or tensor.layout != torch.strided or tensor.is_nested:
        return original(tensor)
    with as_host_memory():
        rebuild, (kind, storage, metadata) = original(tensor)
        shared = reductions.reduce_storage(storage._untyped_storage)
    return _received, (tensor.device.index, shared, storage.dtype, rebuild, kind, metadata)


def _received(
    index: int, shared: Any, dtype: torch.dtype, rebuild: Any, kind: type, metadata: Any
) -> Any:
    storage = shared[0](*shared[1])
    if state.machine is not None:
        place_storage(storage, Placement(state.machine.checked(index), How.UNKNOWN))
    typed = torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    return rebuild(kind, typed, metadata)
