"""What one call of `to_device` does to each tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

# float8 and float4 tensors are floating too, but mean nothing without their scales.
CASTABLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


@dataclass(eq=False)
class Converter:
    """A device and a dtype. `done` has the tensors converted so far, by the original's id."""

    device: torch.device | None
    dtype: torch.dtype | None = None
    non_blocking: bool = False
    done: dict[int, Any] = field(default_factory=dict)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor at the destination. The caller keeps `tensor` alive, so its id holds."""
        moved: torch.Tensor | None = self.done.get(id(tensor))
        if moved is None:
            moved = self.done[id(tensor)] = self.convert(tensor)
        return moved

    def convert(self, tensor: torch.Tensor, *, cast: bool = True) -> torch.Tensor:
        device = self.device or tensor.device
        dtype = self.dtype if cast and self.dtype and tensor.dtype in CASTABLE else tensor.dtype
        if tensor.device == device and tensor.dtype is dtype:
            return tensor
        return tensor.to(device=device, dtype=dtype, non_blocking=self.non_blocking)


def add_path(error: Exception, path: str) -> None:
    """Add the path to the error, keeping its class: callers catch `OutOfMemoryError`."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} (while moving {path})",)
    else:
        error.add_note(f"while moving {path}")


@contextmanager
def path_in_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_path(error, path)
        raise
