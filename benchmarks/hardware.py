"""Estimates of memory and time beside a real GPU's. It needs transformers and torchvision.

    hardware.py record h100.json [WORD...]     # on a machine with a GPU
    hardware.py compare h100.json [WORD...]    # anywhere

A word picks the rows that have it in their name. The jobs are in hardware_jobs.py.
"""

import gc
import itertools
import json
import statistics
import sys
import warnings
from pathlib import Path

import torch
from hardware_jobs import ROWS

import placewise


def measure(build, runs):
    """Peak MiB above what was held before, and the median milliseconds of a run."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    held = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        work = build()
    for _ in range(min(runs, 3)):
        work()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return {
        "allocated": round((torch.cuda.max_memory_allocated() - held) / 2**20, 1),
        "reserved": torch.cuda.max_memory_reserved() >> 20,
        "ms": round(statistics.median(times), 3),
    }


def record(path, names):
    saved = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": {}}
    for name in names:
        try:
            saved["rows"][name] = measure(ROWS[name], runs=7)
        except Exception as error:
            print(f"{name} is left out: {error!r}")
        path.write_text(json.dumps(saved, indent=1) + "\n")


def compare(path, names):
    saved, errors = json.loads(path.read_text()), {}
    for name in filter(saved["rows"].__contains__, names):
        with placewise.simulate(model=saved["gpu"], values=False):
            estimate = measure(ROWS[name], runs=1)
        cells = []
        for figure, real in saved["rows"][name].items():
            error = estimate[figure] / real - 1
            errors.setdefault((name.split()[0], figure), []).append(error)
            cells.append(f"{real:>10.5g} {figure} {error:<+7.1%}")
        print(f"{name:<44}", *cells, flush=True)
    for (group, figure), found in errors.items():
        median, worst = statistics.median(map(abs, found)), max(found, key=abs)
        print(f"{group}, {figure}: {len(found)} rows, median {median:.1%}, worst {worst:+.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    command, file, *words = sys.argv[1:]
    chosen = [name for name in ROWS if not words or any(word in name for word in words)]
    {"record": record, "compare": compare}[command](Path(file), chosen)
