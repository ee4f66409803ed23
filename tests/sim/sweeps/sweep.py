"""Check the simulator against torch's own samples. Usage: sweep.py SWEEP [NAME...]

A process of its own, since importing torch's test tools changes global flags. They are imported
under the simulation, because their lists for CUDA depend on the GPU that they find.
"""

import sys
import warnings

import torch
from harness import counts, faults, omissions
from opinfo import dtypes, errors, paths, values
from training import modules, optimizers, tables

import placewise

SWEEPS = {f.__name__: f for f in (values, paths, dtypes, errors, modules, tables, optimizers)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with placewise.simulate():
        SWEEPS[sys.argv[1]](sys.argv[2:])
    for (name, _), what in faults.items():
        print(f"{name}: {what}")
    for why, count in omissions.items():
        print(f"left out: {count}, {why}")
    print(", ".join(f"{count} {what}" for what, count in counts.items()), f"({len(faults)} faults)")
    sys.exit(bool(faults) or not counts)
