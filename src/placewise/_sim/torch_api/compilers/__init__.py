"""torch's compilers and tracers. They see the simulated devices, and their graphs run on them."""

from placewise._sim.core.stand_ins import TorchPatches

from . import dynamo, fake_tensors, graph_operators, inductor, script_calls, script_files, traces

_MODULES = (fake_tensors, graph_operators, dynamo, inductor, script_calls, script_files, traces)


def install(patches: TorchPatches) -> None:
    for module in _MODULES:
        module.install(patches)
