"""Runs a script's `check_*` functions in order on one rank, and lists those that passed.

Starting a job costs seconds, so one job serves many tests. The first failure ends it, since the
ranks are out of step from then on. To run some of a script's checks, name them after the folder.
"""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPU = torch.device("cuda", RANK)
FOLDER = Path(sys.argv[1])
TIMEOUT = timedelta(seconds=60)


def run(namespace):
    warnings.simplefilter("error")
    with (FOLDER / f"rank{RANK}.txt").open("w", buffering=1) as passed:
        for name in sys.argv[2:] or [name for name in namespace if name.startswith("check_")]:
            namespace[name]()
            print(name, file=passed)


def on_gpu(values, dtype=None):
    return torch.tensor(values, dtype=dtype or torch.float32, device=GPU)


def expect(tensor, values):
    assert tensor.device == GPU
    assert tensor.tolist() == values


def note_of(caught):
    return "\n".join(caught.value.__notes__)
