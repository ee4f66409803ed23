"""Apple's GPUs, which torch reaches through Metal Performance Shaders (MPS)."""

from placewise._sim.aten import packed_sequences
from placewise._sim.core.stand_ins import TorchPatches

from . import collectives, default_dtype, driver, fallback, no_cuda, streams
from .backend import Mps

BACKEND = Mps()


def install(patches: TorchPatches) -> None:
    for module in (
        driver,
        no_cuda,
        default_dtype,
        streams,
        fallback,
        collectives,
        packed_sequences,
    ):
        module.install(patches)
