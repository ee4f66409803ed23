"""Apple's GPUs, which torch reaches through Metal Performance Shaders (MPS)."""

from placewise._sim.core.stand_ins import TorchPatches

from . import backend, driver, fallback, limits

BACKEND = backend.Mps()


def install(patches: TorchPatches) -> None:
    for module in (driver, backend, fallback, limits):
        module.install(patches)
