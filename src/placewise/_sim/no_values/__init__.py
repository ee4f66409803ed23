"""Running without the values of large tensors, to learn how much memory a job needs.

Such a tensor is an ordinary CPU tensor over pages that are never touched, so autograd, DDP and the
rest of the simulator treat it as any other. Only its kernels are left out, by a dispatch mode below
all others.
"""

import os

from placewise import _dry_run
from placewise._children import environment
from placewise._options import Options
from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.machine import current
from placewise._sim.core.stand_ins import TorchPatches

from . import libraries, memory, operators, ranks, reads, saving


def install(patches: TorchPatches, options: Options) -> None:
    if options.ranks is not None:
        ranks.install(patches, options.ranks, options.gpus)
    current().watch(reads.DirectReads())
    if operators.is_installed():  # by an outer simulation
        return
    kept = filter(None, [os.environ.get(environment.INBOX)])
    current().part(UnknownReads).scratch = _dry_run.in_this_process(patches, kept)
    for module in (saving, libraries, memory, reads, operators):
        module.install(patches)
