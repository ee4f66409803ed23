"""`torch.Generator("cuda")`, and the default generators that torch's seeding functions use."""

from collections.abc import Sequence
from typing import Any

import torch

from ..machine import as_device, current
from ..patches import Patches
from ..random_streams import GpuGenerator, default_generators
from ..torch_private import C
from .classes import class_stand_in

_HostGenerator = C.Generator


class _DefaultGenerators(Sequence[GpuGenerator]):
    """Empty until CUDA starts, as on hardware."""

    def _all(self) -> tuple[GpuGenerator, ...]:
        return current().part(default_generators) if current().started else ()

    def __getitem__(self, index: Any) -> Any:
        return self._all()[index]

    def __len__(self) -> int:
        return len(self._all())


def _generator(device: Any = "cpu") -> Any:
    if device is None or as_device(device).type != "cuda":
        return _HostGenerator(device)
    current().index_of(device)
    return GpuGenerator(as_device(device))


_GENERATOR = class_stand_in(_HostGenerator, _generator)


def install(patches: Patches) -> None:
    patches.set(torch, "Generator", _GENERATOR)
    patches.set(torch.cuda, "default_generators", _DefaultGenerators())
    patches.provide(
        C,
        "_accelerator_getDefaultGenerator",
        lambda index: torch.cuda.default_generators[current().checked(index)],
    )
