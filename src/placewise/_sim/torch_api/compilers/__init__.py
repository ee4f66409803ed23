"""torch's compilers and tracers. They see the simulated devices, and their graphs run on them."""

from placewise._sim.core.stand_ins import TorchPatches

from . import dynamo, fake_tensors, graph_operators, inductor, torchscript


def install(patches: TorchPatches) -> None:
    for module in (fake_tensors, graph_operators, dynamo, inductor, torchscript):
        module.install(patches)
