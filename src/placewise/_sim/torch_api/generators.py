"""`torch.Generator("cuda")`, and the default generators that torch's seeding functions use."""

from collections.abc import Sequence
from typing import Any

import torch

from placewise._sim.core.machine import HOST, as_device, current
from placewise._sim.core.placement import placement_of
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.calls import run
from placewise._sim.dispatch.plans import handles
from placewise._sim.dispatch.rng import GpuGenerator, default_generators, require_on_cpu
from placewise._sim.patches import Patches

from .class_proxy import class_stand_in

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
_GENERATOR.__module__ = "torch"  # where pickle finds it


@handles("_fused_dropout")
def _fused_dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """CUDA's older dropout kernel, which takes the probability of keeping."""
    if kwargs or len(args) != 2 or placement_of(args[0]).index == HOST:
        return run(func, args, kwargs)
    result, mask = run(torch.native_dropout, (args[0], 1 - args[1], True), {})
    return result, mask.view(torch.uint8)


def _set_host_state(original: Any, new_state: torch.Tensor) -> None:
    require_on_cpu(new_state)
    original(new_state)


def install(patches: Patches) -> None:
    for module in (torch, torch.random):
        patches.wrap(module, "set_rng_state", _set_host_state)
    patches.set(torch, "Generator", _GENERATOR)
    patches.set(torch.cuda, "default_generators", _DefaultGenerators())
    patches.provide(
        C,
        "_accelerator_getDefaultGenerator",
        lambda index: torch.cuda.default_generators[current().checked(index)],
    )
