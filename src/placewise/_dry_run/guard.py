"""Guarding older files from inside Python, where the kernel lays no overlay.

A write to an older file goes to its twin in the scratch folder, a removal is only recorded, and
the program sees both as done. A new file is made in its own place, where native code finds it too.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from placewise._errors import NotSimulatedError
from placewise._patching import Patches

from .replacing import replace_everywhere
from .scratch import Scratch

_READ, _REPLACE, _UPDATE = os.O_RDONLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_DEVICES = ("/dev/", "/proc/", "/sys/")
_MOST_LINKS = 40

# Functions that are given a file's name: its position, its keyword, and what they do to the file.
# A mode of `None` is told by the next argument.
BY_NAME: dict[str, tuple[int, str, int | None]] = {
    **{f"os:{name}": (0, "path", _READ) for name in ("stat", "access", "chdir", "listxattr")},
    **{f"os:{name}": (0, "path", _UPDATE) for name in ("truncate", "chmod", "chown", "utime")},
    **{f"os:{name}": (0, "path", _UPDATE) for name in ("chflags", "setxattr", "removexattr")},
    "torch:_C.PyTorchFileWriter.__init__": (1, "file_name", _REPLACE),
    "torch:_C.PyTorchFileReader.__init__": (1, "file_name", _READ),
    "torch:_C.ScriptModule.save": (1, "filename", _REPLACE),
    "torch:_C.ScriptModule._save_for_mobile": (1, "filename", _REPLACE),
    "torch:_C.ScriptFunction.save": (1, "filename", _REPLACE),
    "torch:_C.import_ir_module": (1, "filename", _READ),
    "torch:_C._autograd._ProfilerResult.save": (1, "path", _REPLACE),
    "torch:UntypedStorage.from_file": (0, "filename", None),
    "torch:from_file": (0, "filename", None),
    "safetensors:serialize_file": (1, "filename", _REPLACE),
    "safetensors:safe_open": (0, "filename", _READ),
    "tokenizers:Tokenizer.save": (1, "path", _REPLACE),
    "tokenizers:Tokenizer.from_file": (0, "path", _READ),
    "h5py:File.__init__": (1, "name", None),
    "soundfile:SoundFile.__init__": (1, "file", None),
    "torchvision.io.image:write_file": (0, "filename", _REPLACE),
    "faiss:write_index": (1, "fname", _REPLACE),
    "pyarrow.feather:write_feather": (1, "dest", _REPLACE),
    "pyarrow.csv:write_csv": (1, "output_file", _REPLACE),
    "pyarrow.parquet:ParquetWriter.__init__": (1, "where", _REPLACE),
    "cv2:imwrite": (0, "filename", _REPLACE),
}
# The `mode` of h5py and soundfile, and `shared` of `from_file`.
_MODES = {False: _READ, "r": _READ, "rb": _READ, "w": _REPLACE, "wb": _REPLACE}


class _Thread(threading.local):
    inside = False  # While the guard itself is at work, every function is the original.


_thread = _Thread()
_guards: list["_Guard"] = []


def install(patches: Patches, scratch: Scratch) -> None:
    guard = _Guard(scratch)
    handlers: dict[str, Callable[..., Any]] = {
        "os:open": guard.os_open,
        "os:lstat": guard.about_link,
        "os:readlink": guard.about_link,
        "os:listdir": guard.listdir,
        "os:scandir": guard.scandir,
        "os:mkdir": guard.mkdir,
        "os:rmdir": guard.rmdir,
        "os:remove": guard.remove,
        "os:unlink": guard.remove,
        "os:rename": guard.rename,
        "os:replace": guard.rename,
        "os:symlink": guard.symlink,
        "os:link": guard.link,
    }
    if sys.version_info[:2] == (3, 13):  # pathlib keeps its own references there.
        for name in ("scandir", "lstat"):
            handlers[f"glob:_StringGlobber.{name}"] = handlers[f"os:{name}"]
    handlers = {name: functools.partial(_guarded, it) for name, it in handlers.items()}
    handlers |= {name: functools.partial(guard.by_name, *row) for name, row in BY_NAME.items()}
    handlers |= {"io:open": guard.open, "sqlite3:connect": guard.connect}
    _add_audit_hook()
    patches.on_undo(_guards.clear)
    _guards.append(guard)
    replace_everywhere(patches, handlers)


def note_made_up_values() -> None:
    for guard in _guards:
        guard.scratch.note_made_up_values()


@contextlib.contextmanager
def _inside(value: bool = True) -> Iterator[None]:
    before = _thread.inside
    try:
        _thread.inside = value
        yield
    finally:
        _thread.inside = before


def _guarded(handler: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.inside:
        return original(*args, **kwargs)
    with _inside():
        return handler(original, *args, **kwargs)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def _is_name(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class _Guard:
    """A `name` is what the program gave. A `path` is absolute, and its folders are no links."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self._changed = os.path.join(scratch.private, "changed")
        self._opened: dict[int, str] = {}  # for calls that give a `dir_fd`

    # Where things are.

    def path_of(self, name: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        path = os.fsdecode(name)
        if not os.path.isabs(path):
            start = os.getcwd() if dir_fd is None else self._opened.get(dir_fd, f"/dev/fd/{dir_fd}")
            path = os.path.join(start, path)
        for _ in range(_MOST_LINKS):
            folder, last = os.path.split(os.fspath(Path(path)))
            if not last:
                return folder
            path = os.path.normpath(os.path.join(self.path_of(folder), last))
            if not follow or self.scratch.has("removed", path):
                return path
            if not os.path.islink(link := self._location(path)):
                return path
            path = os.path.join(os.path.dirname(path), os.readlink(link))
        raise _error(errno.ELOOP, name)

    def is_older(self, path: str) -> bool:
        return os.path.lexists(path) and not self._is_free(path)

    def _is_free(self, path: str) -> bool:
        lineage = (path, *map(str, Path(path).parents))
        return self.scratch.is_kept(path) or any(self.scratch.has("new", it) for it in lineage)

    def _exists(self, path: str) -> bool:
        return os.path.lexists(path) and not self.scratch.has("removed", path)

    def _location(self, path: str) -> str:
        """Where the content is that the program should see."""
        if self.scratch.has("removed", path):
            raise _error(errno.ENOENT, path)
        twin = self.scratch.twin(path)
        return twin if os.path.lexists(twin) and not _is_folder(twin) else path

    def _note_change(self) -> None:
        """Until the first, reads need no help."""
        os.makedirs(self._changed, exist_ok=True)

    @contextlib.contextmanager
    def _making(self, path: str) -> Iterator[str]:
        """Where to make a file or a link that takes the place of whatever is at `path`."""
        scratch = self.scratch
        if self.is_older(path):
            if _is_folder(path):
                raise _other_kind(path) if not self._exists(path) else _error(errno.EISDIR, path)
            twin = Path(scratch.twin(path))
            twin.parent.mkdir(parents=True, exist_ok=True)
            twin.unlink(missing_ok=True)
            self._note_change()
            yield str(twin)
            scratch.discard("removed", path)
        elif self._is_free(path):
            yield path
        else:
            scratch.add("new", path)
            try:
                yield path
            finally:
                if not os.path.lexists(path):
                    scratch.discard("new", path)

    @contextlib.contextmanager
    def using(
        self, name: Any, flags: int, dir_fd: int | None = None, follow: bool = True
    ) -> Iterator[Any]:
        """The name to use in place of `name`, for what these flags of `os.open` would do."""
        is_plain_read = not flags & _WRITING and not os.path.exists(self._changed)
        if is_plain_read or not _is_name(name) or _is_device(name):
            yield name
        elif not self._exists(path := self.path_of(name, dir_fd, follow)):
            if flags & os.O_CREAT:
                with self._making(path) as location:
                    yield location
            else:
                raise _error(errno.ENOENT, name)
        elif (
            (location := self._location(path)) != path
            or not flags & _WRITING
            or flags & os.O_EXCL
            or not (self.is_older(path) and (os.path.isfile(path) or os.path.islink(path)))
        ):
            yield location
        else:
            with self._making(path) as twin:
                if flags & os.O_TRUNC and not os.path.islink(path):
                    Path(twin).touch()
                    shutil.copymode(path, twin)
                else:
                    shutil.copy2(path, twin, follow_symlinks=False)
                yield twin

    # The replacements. Each takes the original first.

    def by_name(
        self, at: int, keyword: str, flags: int | None, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        name = args[at] if len(args) > at else kwargs.get(keyword)
        if _thread.inside or not _is_name(name):
            return original(*args, **kwargs)
        if flags is None:
            mode = args[at + 1] if args[at + 1 :] else kwargs.get("mode", kwargs.get("shared"))
            flags = _MODES.get(mode or False, _UPDATE | os.O_CREAT)
        where = kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True)
        with _inside(), contextlib.ExitStack() as stack:
            try:
                location = stack.enter_context(self.using(name, flags, *where))
            except FileNotFoundError:
                if original.__name__ == "access":
                    return False
                raise
            if flags == _UPDATE and _is_folder(location) and self.is_older(location):
                return None  # An older folder keeps its mode and its times.
            if len(args) > at:
                return original(*args[:at], location, *args[at + 1 :], **kwargs)
            return original(*args, **kwargs | {keyword: location})

    def connect(self, original: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        """SQLite also takes a URI, and names that are no file's."""
        text = os.fsdecode(database)
        if text in ("", ":memory:") or re.match(r"file:(:memory:|.*\bmode=memory)", text):
            return original(database, *args, **kwargs)
        uri = urlsplit(text) if text.startswith("file:") and kwargs.get("uri") else None
        flags = _READ if uri and "mode=ro" in uri.query else _UPDATE | os.O_CREAT
        with _inside(), self.using(unquote(uri.path) if uri else database, flags) as location:
            name = f"file:{quote(location)}?{uri.query}" if uri else location
            return original(name, *args, **kwargs)

    def open(self, original: Any, /, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
        """Through `os.open`, so that the file keeps the name that the program gave."""
        if _thread.inside or not _is_name(args[0] if args else kwargs.get("file")):
            return original(*args, opener=opener, **kwargs)

        def guarded(name: Any, flags: int) -> Any:
            with _inside(False):
                return opener(name, flags) if opener else os.open(name, flags, 0o666)

        with _inside():
            return original(*args, opener=guarded, **kwargs)

    def os_open(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        follow = not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0))
        with self.using(path, flags, dir_fd, follow) as location:
            descriptor: int = original(location, flags, mode, dir_fd=dir_fd)
        if os.path.isdir(descriptor):
            self._opened[descriptor] = self.path_of(path, dir_fd)
        return descriptor

    def about_link(self, original: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        with self.using(path, _READ, dir_fd, follow=False) as location:
            found = original(location, dir_fd=dir_fd)
        return os.fsencode(found) if type(path) is bytes and type(found) is str else found

    def _folder_of(self, name: Any) -> str:
        folder = self.path_of(".", name) if isinstance(name, int) else self.path_of(name or ".")
        return self._location(folder)

    def listdir(self, original: Any, path: Any = None) -> list[Any]:
        if not os.path.exists(self._changed):
            return list(original(path))
        folder = self._folder_of(path)
        return [it for it in original(path) if self._exists(os.path.join(folder, os.fsdecode(it)))]

    def scandir(self, original: Any, path: Any = None) -> Any:
        if not os.path.exists(self._changed):
            return original(path)
        folder, seen = self._folder_of(path), []
        with original(path) as entries:
            for entry in entries:
                if self._exists(own := os.path.join(folder, os.fsdecode(entry.name))):
                    seen.append(entry if self._location(own) == own else _Changed(entry, own))
        return _Entries(seen)

    def mkdir(
        self, original: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> None:
        folder = self.path_of(path, dir_fd, follow=False)
        if self._exists(folder):
            raise _error(errno.EEXIST, path)
        if not self.is_older(folder):
            with self._making(folder):
                original(folder, mode)
        elif _is_folder(folder):
            self.scratch.discard("removed", folder)
        else:
            raise _other_kind(folder)

    def rmdir(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        folder = self.path_of(path, dir_fd, follow=False)
        if self.is_older(folder) and self.listdir(os.listdir, folder):
            raise _error(errno.ENOTEMPTY, path)
        self._remove(original, folder)

    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        file = self.path_of(path, dir_fd, follow=False)
        if _is_folder(file):
            raise _error(errno.EISDIR, path)
        self._remove(original, file)

    def _remove(self, original: Any, path: str) -> None:
        if not self.is_older(path):
            original(path)
            self.scratch.discard("new", path)
            return
        if (location := self._location(path)) != path:
            os.remove(location)
        self._note_change()
        self.scratch.add("removed", path)

    def rename(self, original: Any, src: Any, dst: Any, **folders: int | None) -> None:
        source = self.path_of(src, folders.get("src_dir_fd"), follow=False)
        target = self.path_of(dst, folders.get("dst_dir_fd"), follow=False)
        if not self._exists(source):
            raise _error(errno.ENOENT, src)
        if source == target:
            return
        if not (self.is_older(source) or self.is_older(target)):
            with self._making(target):
                original(source, target)
            self.scratch.discard("new", source)
        elif _is_folder(source):
            if Path(target).is_relative_to(source):
                raise _error(errno.EINVAL, dst)
            if self._exists(target):
                self.rmdir(os.rmdir, target)
            self.mkdir(os.mkdir, target)
            for name in self.listdir(os.listdir, source):
                self.rename(original, os.path.join(source, name), os.path.join(target, name))
            self.rmdir(os.rmdir, source)
        else:
            with self._making(target) as location:
                if os.path.lexists(location):
                    os.remove(location)  # A copy would follow a link.
                shutil.copy2(self._location(source), location, follow_symlinks=False)
            self._remove(os.remove, source)

    def symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        with self.using(dst, os.O_CREAT | os.O_EXCL, kwargs.get("dir_fd"), False) as location:
            original(src, location, *args, **kwargs)

    def link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """A second name for an older file would be a way to change it, so that is a copy."""
        source = self.path_of(src, kwargs.get("src_dir_fd"))
        with self.using(dst, os.O_CREAT | os.O_EXCL, kwargs.get("dst_dir_fd"), False) as location:
            if os.path.lexists(location):
                raise _error(errno.EEXIST, dst)
            is_shared = self.is_older(source) or location.startswith(self.scratch.folder)
            (shutil.copy2 if is_shared else original)(self._location(source), location)


class _Changed:
    """The `DirEntry` of an older file that the run has written to."""

    def __init__(self, entry: os.DirEntry[Any], path: str) -> None:
        self._entry = entry
        self.stat = functools.partial(os.stat, path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self._entry.path


class _Entries(itertools.chain[Any], contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __exit__(self, *_: object) -> None:
        """Nothing is open."""

    close = __exit__


def _is_device(name: Any) -> bool:
    text = os.fsdecode(name)
    return not text or (text.startswith(_DEVICES) and not text.startswith("/dev/shm/"))


def _other_kind(path: str) -> NotSimulatedError:
    return NotSimulatedError(
        f"placewise cannot simulate turning {path!r} from a file into a folder, or the reverse, "
        "in a run without values. It is unchanged. Give the job an empty output folder."
    )


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot remove it, so it does nothing while there is no guard."""
    sys.addaudithook(_refuse_the_rest)


def _refuse_the_rest(event: str, args: tuple[Any, ...]) -> None:
    """Python tells of calls that went round the replacements too, such as `io.FileIO`."""
    if not _guards or _thread.inside:
        return
    if (event == "open" and args[2] & _WRITING) or event == "os.truncate":
        names = [(args[0], -1)]
    elif event in ("os.remove", "os.rmdir"):
        names = [(args[0], args[1])]
    elif event == "os.rename":
        names = [(args[0], args[2]), (args[1], args[3])]
    else:
        return
    for name, dir_fd in names:
        if _is_name(name) and not _is_device(name):
            with _inside():
                follow = event in ("open", "os.truncate")
                path = _guards[0].path_of(name, None if dir_fd < 0 else dir_fd, follow)
                if _guards[0].is_older(path):
                    reason = "placewise lets no run without values change an older file this way"
                    raise PermissionError(errno.EACCES, reason, path)
