"""How a graph refers to memory: by its place, as a GPU does, and without keeping it allocated."""

import weakref
from typing import Any, NamedTuple

import torch

from placewise._sim.core.placement import Placement
from placewise._sim.core.torch_private import C


class Buffer:
    """A storage that graphs use. One made in a capture is `pooled`, and outlives its tensors."""

    def __init__(self, storage: Any, pooled: bool) -> None:
        self.pooled = pooled
        self.size: int = storage.nbytes()
        self.placement: Placement | None = storage._placewise
        self._storage = weakref.ref(storage)
        self._spare: torch.Tensor | None = None

    def live(self) -> Any:
        """The program's storage, unless it has been freed."""
        storage = self._storage()
        return storage if storage is not None and storage.nbytes() >= self.size else None

    def storage(self) -> Any:
        """Where the values are. The spare is on no device, and counts against no GPU's memory."""
        if (storage := self.live()) is not None:
            return storage
        if self._spare is None or len(self._spare) < self.size:
            self._spare = torch.zeros(self.size, dtype=torch.uint8, device="cpu")
        return self._spare.untyped_storage()

    def keep_values(self) -> None:
        """For another graph that reads them after the program has dropped its tensor."""
        if (storage := self.live()) is not None:
            self._spare = bytes_of(storage).clone()


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, buffer: Buffer) -> "View":
        place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return cls(buffer, tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def tensor(self) -> torch.Tensor:
        tensor = _on(self.buffer.storage(), self.dtype, self.offset, self.shape, self.strides)
        tensor = tensor.conj() if self.is_conj else tensor
        return torch._neg_view(tensor) if self.is_neg else tensor


def bytes_of(storage: Any) -> torch.Tensor:
    return _on(storage, torch.uint8)


def _on(storage: Any, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    """It has a version counter of its own, since autograd does not see a graph's writes."""
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    C.TensorBase.set_(tensor, storage, *place)
    return tensor
