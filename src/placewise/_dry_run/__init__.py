"""A run without values leaves the disk, trackers and model hubs as it found them.

A command gets the kernel's overlay where that is allowed, and else the guard in each of its
Pythons. A simulation inside the user's own process gets the guard. Nothing here loads torch.
"""

import contextlib
import getpass
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from placewise._patching import Patches
from placewise._report.terminal import file_lines

from . import guard, overlay, uploads
from .scratch import Scratch

VARIABLE = "PLACEWISE_DRY_RUN"
_USE_OVERLAY = "PLACEWISE_OVERLAY"
_kept: list[str] = []


class DryRun:
    """Runs commands whose writes end up in a scratch folder, except those under `kept`.

    Afterwards `scratch` is that folder, or `""` if nothing was written.
    """

    def __init__(self, kept: Iterable[str] = ()) -> None:
        self._scratch = Scratch.new([*kept, *_caches()])
        self.scratch = self._scratch.folder
        self._path_file = Path(sysconfig.get_path("purelib"), "placewise-dry-run.pth").resolve()
        self._made = _make_folders(self._scratch.kept)
        self.by_kernel = os.environ.get(_USE_OVERLAY) != "0" and overlay.works(self._scratch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._scratch.new_paths():
            with contextlib.suppress(OSError):
                self._scratch.take(path)
        overlay.collect(self._scratch)
        Path(self._scratch.twin(str(self._path_file))).unlink(missing_ok=True)
        self.scratch = self._scratch.close()
        for folder in reversed(self._made):
            with contextlib.suppress(OSError):  # It is in use now.
                os.rmdir(folder)

    def start(self, command: Sequence[str], output: int | None = None) -> subprocess.Popen[bytes]:
        """`output` is a file descriptor."""

        def prepare() -> None:
            if self.by_kernel:
                overlay.enter(self._scratch)
                # A shell script may replace PYTHONPATH, whose first folder starts placewise.
                first = os.environ.get("PYTHONPATH", "").partition(os.pathsep)[0]
                if first and not self._scratch.is_kept(str(self._path_file)):
                    with contextlib.suppress(OSError):
                        self._path_file.write_text(f"import sys; sys.path.insert(0, {first!a})\n")
            overlay.end_with_parent()

        return subprocess.Popen(
            command,
            env={**os.environ, **_variables(self._scratch, self.by_kernel)},
            stdout=output,
            stderr=output,
            close_fds=False,
            preexec_fn=prepare if sys.platform == "linux" else None,
        )


def join() -> None:
    """Take part in the dry run of a parent process. Every new Python calls this first."""
    settings, patches = json.loads(os.environ[VARIABLE]), Patches()
    if settings["overlay"]:
        overlay.allow_renames(patches)
    else:
        guard.install(patches, Scratch(settings["folder"], settings["kept"]))
    uploads.install(patches)


def is_by_kernel() -> bool:
    """Whether this process runs on the overlay."""
    return bool(json.loads(os.environ.get(VARIABLE, "{}")).get("overlay"))


def keep(path: str | os.PathLike[str]) -> None:
    """Let the simulations that this process starts from now on write to a file or a folder."""
    _kept.append(os.fspath(path))


def in_this_process(patches: Patches, kept: Iterable[str]) -> Scratch | None:
    """Guard older files until `patches` are undone, unless a dry run is under way already."""
    if VARIABLE in os.environ:
        return None
    scratch = Scratch.new([*kept, *_kept, *_caches()])

    def close() -> None:
        """The program may never look at its report."""
        for line in file_lines(scratch.close(), scratch.made_up_files()):
            print(line, file=sys.stderr)

    patches.on_undo(close)
    for name, value in _variables(scratch, by_kernel=False).items():
        patches.item(os.environ, name, value)
    guard.install(patches, scratch)
    uploads.install(patches)
    return scratch


def _variables(scratch: Scratch, by_kernel: bool) -> dict[str, str]:
    settings = {"folder": scratch.folder, "kept": scratch.kept, "overlay": by_kernel}
    return {VARIABLE: json.dumps(settings), **uploads.variables(scratch.folder)}


def _caches() -> list[str]:
    """Where downloads and compiled code go. One that holds the user's own folders is no cache."""

    def at(*variables: str, default: str) -> str:
        return os.path.expanduser(next(filter(None, map(os.environ.get, variables)), default))

    cache = at("XDG_CACHE_HOME", default="~/.cache")
    hugging_face = at("HF_HOME", default=f"{cache}/huggingface")
    datasets = at("HF_DATASETS_CACHE", default=f"{hugging_face}/datasets")
    temporary = tempfile.gettempdir()
    folders = [
        at("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", default=f"{hugging_face}/hub"),
        at("HF_XET_CACHE", default=f"{hugging_face}/xet"),
        at("HF_DATASETS_DOWNLOADED_DATASETS_PATH", default=f"{datasets}/downloads"),
        at("TORCH_HOME", default=f"{cache}/torch") + "/hub",
        at("PIP_CACHE_DIR", default=f"{cache}/pip"),
        at("UV_CACHE_DIR", default=f"{cache}/uv"),
        at("TORCH_EXTENSIONS_DIR", default=f"{cache}/torch_extensions"),
        at("TRITON_CACHE_DIR", default=at("TRITON_HOME", default="~") + "/.triton/cache"),
    ]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        inductor = f"{temporary}/torchinductor_{getpass.getuser()}"
        folders.append(at("TORCHINDUCTOR_CACHE_DIR", default=inductor))
    own = [Path(os.path.expanduser(it)).resolve() for it in (".", "~", temporary)]
    return [it for it in folders if not any(o.is_relative_to(Path(it).resolve()) for o in own)]


def _make_folders(folders: Iterable[str]) -> list[Path]:
    """Give those that were missing, each after its parent."""
    made = []
    for folder in map(Path, folders):
        for each in (*reversed(folder.parents), folder):
            with contextlib.suppress(OSError):
                each.mkdir()
                made.append(each)
    return made
