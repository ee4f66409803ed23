"""Putting `placewise size` into a job's process, as its simulation starts.

Each launcher starts rank 0 alone, which plays one of all the ranks that it asked for.
"""

import os
import subprocess
import sys
from dataclasses import replace
from typing import Any

import torch

from placewise import _dry_run
from placewise._children import environment
from placewise._dry_run.replacing import replace_everywhere
from placewise._options import Options
from placewise._sim.core.machine import current
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.no_values import ranks

from . import Settings, loaders
from .forwards import Forwards
from .job import Job

_FABRICS = ("lightning.fabric", "lightning_fabric")
_LIGHTNINGS = (*_FABRICS, "lightning.pytorch", "pytorch_lightning")
_LAUNCHER = "strategies.launchers.subprocess_script:_SubprocessScriptLauncher"
_first_folder = os.getcwd()


def adapted(options: Options) -> Options:
    """For this process, with its launcher's GPUs. The ranks are known once it joins a group."""
    _leave_unless_first(_number("RANK"))
    if options.ranks:
        os.environ["WORLD_SIZE"] = str(options.ranks)
        for name, value in ranks.variables(options.ranks, min(options.ranks, options.gpus)).items():
            os.environ.setdefault(name, value)
    gpus = max(options.gpus, _number("LOCAL_WORLD_SIZE") * (options.device == "cuda"))
    return replace(options, gpus=gpus, ranks=None)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _leave_unless_first(rank: int) -> None:
    """A launcher that is not known here has started every rank."""
    if rank > 0:
        os._exit(0)


def install(patches: TorchPatches, asked: Options) -> None:
    """`asked` are the command line's options, which are what child processes must get."""
    machine, job = current(), Job(Settings.inherited())
    job.install(patches)
    Forwards(job).install(patches)
    loaders.install(patches, job)
    patches.item(os.environ, environment.OPTIONS, asked.encode())

    def size_of(rank: int, size: int) -> int:
        _leave_unless_first(rank)
        size = asked.ranks or max(size, 0) or _number("WORLD_SIZE") or 1
        machine.options = replace(machine.options, ranks=size)
        job.course.ranks = size
        job.post()
        return size

    def start_processes(
        original: Any, fn: Any, args: Any = (), nprocs: int = 1, *a: Any, **k: Any
    ) -> Any:
        if nprocs > 1:
            job.note("spawn", f"only the first of {nprocs} spawned processes was started")
            os.environ["LOCAL_WORLD_SIZE"] = str(nprocs)
        return original(fn, args, 1, *a, **k)

    if torch.distributed.is_available():
        ranks.play_alone(patches, size_of)
    replace_everywhere(
        patches,
        {
            "torch.distributed.launcher.api:launch_agent": _torchrun,
            "torch.multiprocessing.spawn:start_processes": start_processes,
            **{f"{it}.{_LAUNCHER}._call_children_scripts": _lightning for it in _LIGHTNINGS},
            **{f"{it}.utilities.device_parser:_sanitize_gpu_ids": _with_gpus for it in _FABRICS},
        },
    )


def _torchrun(_: Any, config: Any, entrypoint: Any, args: Any, *__: Any, **___: Any) -> Any:
    """`accelerate launch` ends here too."""
    count = config.nproc_per_node
    os.environ.update(ranks.variables(count * config.max_nodes, count))
    os.environ.update(TORCHELASTIC_RUN_ID=config.run_id or "none", TORCHELASTIC_RESTART_COUNT="0")
    if callable(entrypoint):
        return {0: entrypoint(*args)}
    if not (_dry_run.is_by_kernel() or environment.is_python(entrypoint)):
        sys.exit(
            f"placewise: nothing here keeps {entrypoint} from your files; give its Python line"
        )
    words = [str(word).replace("${local_rank}", "0") for word in (entrypoint, *args)]
    if status := subprocess.call(words):
        raise SystemExit(status)
    return {0: None}


def _lightning(original: Any, launcher: Any) -> None:
    count, launcher.num_processes = launcher.num_processes, 1
    try:
        original(launcher)
    finally:
        launcher.num_processes = count
    os.environ["WORLD_SIZE"] = str(count * launcher.num_nodes)


def _with_gpus(original: Any, gpus: list[int], *args: Any, **kwargs: Any) -> Any:
    """The script starts again if it needs more GPUs. Lightning runs it anew for each rank too."""
    needed = max(gpus, default=0) + 1
    if needed > max(current().options.gpus, _number("LOCAL_WORLD_SIZE")):
        print(f"placewise: starting again with {needed} GPUs", file=sys.stderr, flush=True)
        os.chdir(_first_folder)
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "LOCAL_WORLD_SIZE": str(needed)})
    return original(gpus, *args, **kwargs)
