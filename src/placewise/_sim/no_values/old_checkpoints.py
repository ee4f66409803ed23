"""Refusing to overwrite or delete a checkpoint that is older than a run without values.

A script may open the file before it calls torch, or delete old checkpoints to make room for one
that is never written. Python tells its audit hooks of each such call before it is made.
"""

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

from placewise._sim.core.machine import not_simulated
from placewise._sim.core.stand_ins import TorchPatches

_SUFFIXES = frozenset(".pt .pth .ckpt .bin .safetensors .distcp .pkl .npy .npz".split())
_WRITING = os.O_WRONLY | os.O_RDWR
_FIRST_RECORD = b"/data.pkl"  # in the zip file that `torch.save` writes
_starts: list[float] = []


def install(patches: TorchPatches) -> None:
    _add_hook()
    if not _starts:
        patches.on_undo(_starts.clear)
        _starts.append(time.time())


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if not _starts:
        return
    if (event == "open" and args[2] & _WRITING) or event in ("os.remove", "os.truncate"):
        _protect(args[0])
    elif event == "os.rename":
        _protect(args[1])
    elif event == "shutil.rmtree":
        for path in Path(os.fsdecode(args[0])).rglob("*"):
            _protect(path)


def _protect(name: Any) -> None:
    if isinstance(name, int) or not os.path.isfile(name):
        return
    path = Path(os.fsdecode(name))
    status = path.stat()
    if status.st_size and status.st_mtime < _starts[0] and _is_checkpoint(path):
        raise not_simulated(
            f"overwriting or deleting the checkpoint {str(path)!r} in a run without values",
            "It is unchanged. Give the job an empty output folder.",
        )


def _is_checkpoint(path: Path) -> bool:
    if _SUFFIXES.intersection(map(str.lower, path.suffixes)):
        return True
    with path.open("rb") as file:
        return _FIRST_RECORD in file.read(512)
