"""Cutting a fork off from the world, so that nothing that it does can be seen outside it.

This guards against ordinary code with side effects. It is no defence against hostile code.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from placewise._dry_run.guard import BY_NAME
from placewise._dry_run.replacing import replace_everywhere
from placewise._patching import Patches

WRITES = "it changes a file in a way that cannot be sent to a scratch folder"

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events, from "Audit events table" in its manual.
_READS = frozenset("open import os.listdir os.scandir ctypes.dlopen mmap.__new__".split())
_EFFECTS = {
    **dict.fromkeys(
        """os.chflags os.chmod os.chown os.link os.mkdir os.remove os.removexattr os.rename os.rmdir
        os.setxattr os.symlink os.truncate os.utime sqlite3.connect syslog.syslog""".split(),
        WRITES,
    ),
    **dict.fromkeys(
        """os.exec os.fork os.forkpty os.kill os.killpg os.posix_spawn os.system
        subprocess.Popen""".split(),
        "it starts or signals a process",
    ),
    **dict.fromkeys(
        "socket.__new__ socket.getaddrinfo socket.gethostbyname socket.sendto".split(),
        "it uses the network",
    ),
}
# More functions that are given a file's name, in the form of the guard's table.
_BY_NAME = BY_NAME | {
    "io:open": (0, "file", None),
    "os:open": (0, "path", None),
    "os:dup": (0, "", os.O_RDONLY),  # NumPy reads and writes through it.
    "cv2:imread": (0, "filename", os.O_RDONLY),
}
_listdir, _open, _dup2 = os.listdir, os.open, os.dup2  # A test may have mocked them.
_libc = ctypes.CDLL(None)
_MAP_FIXED = 0x10
_LARGEST_COPY = 16 << 20


def let_go(kept: list[int]) -> None:
    """Put /dev/null in the place of each open file, whose offset and locks the parent shares."""
    null = _open(os.devnull, os.O_RDWR)
    for number in map(int, _listdir("/dev/fd")):
        if number != null and number not in kept:
            _dup2(null, number)
    for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)


def unshare_memory() -> None:
    """Shared tensors, locks and mapped files, which Linux lists. Writing a large one crashes."""
    with contextlib.suppress(FileNotFoundError):
        maps, text = _open("/proc/self/maps", os.O_RDONLY), b""
        while more := os.read(maps, 1 << 20):
            text += more
        for line in text.splitlines() if b" rw-s " in text else ():
            span, permissions = line.split()[:2]
            if permissions == b"rw-s":
                start, end = (int(address, 16) for address in span.split(b"-"))
                _unshare(ctypes.c_void_p(start), ctypes.c_size_t(end - start))


def _unshare(start: ctypes.c_void_p, size: ctypes.c_size_t) -> None:
    _libc.mprotect(start, size, mmap.PROT_READ)
    if size.value <= _LARGEST_COPY:
        data = ctypes.string_at(start, size.value)
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, data, size.value)


def limit_growth(size: int) -> None:
    """Let allocations fail once the process has grown by so many bytes, where Linux tells."""
    with contextlib.suppress(OSError, ValueError):
        pages = int(os.read(_open("/proc/self/statm", os.O_RDONLY), 1024).split()[5])
        resource.setrlimit(resource.RLIMIT_DATA, (pages * mmap.PAGESIZE + size,) * 2)


class Isolation:
    """Calls `give_up` with the reason ahead of anything that would be seen outside.

    Native code raises no audit event. So no file can be opened at all, except for a moment after
    the event of a harmless one, and inside the functions of `_BY_NAME`. With a `scratch` folder
    those write to a copy there, and read that copy afterwards.
    """

    def __init__(self, give_up: Callable[[str], NoReturn], scratch: str) -> None:
        self._give_up, self._scratch = give_up, scratch
        self._open_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._is_redirecting = False
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if scratch:
            self._redirect_writes()
        self._forbid_opening()

        def guard(event: str, arguments: tuple[Any, ...]) -> None:  # It runs very often.
            if event in _READS or event in _EFFECTS:
                self._on_event(event, arguments)

        sys.addaudithook(guard)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_redirecting:
            return
        is_opened = event == "open" and type(arguments[0]) is not int
        if is_opened and arguments[2] & _WRITING and arguments[0] != os.devnull:
            self._give_up(WRITES)
        elif event in _EFFECTS:
            self._give_up(_EFFECTS[event])
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_limit)
        sys.setprofile(self._once_it_is_open)

    def _once_it_is_open(self, frame: Any, *_: object) -> None:
        if frame.f_globals is not globals():
            sys.setprofile(None)
            self._forbid_opening()

    def _forbid_opening(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, self._open_limit[1]))

    def _redirect_writes(self) -> None:
        handlers: dict[str, Callable[..., Any]] = {
            name: functools.partial(self._by_name, *row) for name, row in _BY_NAME.items()
        }
        handlers["os:mkdir"] = self._mkdir
        handlers |= dict.fromkeys(("os:rename", "os:replace"), self._rename)
        removals = "os:remove", "os:unlink", "os:rmdir", "shutil:rmtree"
        handlers |= dict.fromkeys(removals, lambda *_, **__: None)
        guarded = {name: functools.partial(self._guarded, it) for name, it in handlers.items()}
        # One that was imported under another name is not redirected, and so cannot open its file.
        replace_everywhere(Patches(), guarded, renamed=False)

    def _guarded(self, handler: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_redirecting:
            return original(*args, **kwargs)
        if kwargs.get("opener") and original.__name__ == "open":  # It comes back by `os.open`.
            opener, flags = kwargs.pop("opener"), os.O_RDWR | os.O_CREAT
            mode = args[1] if args[1:] else kwargs.get("mode", "r")
            args = (opener(args[0], flags if mode.strip("rbt") else os.O_RDONLY), *args[1:])
        try:
            self._is_redirecting = True
            resource.setrlimit(resource.RLIMIT_NOFILE, self._open_limit)
            return handler(original, *args, **kwargs)
        finally:
            self._is_redirecting = False
            self._forbid_opening()

    def _location(self, name: Any, mode: str) -> Any:
        """The name to use in place of this one."""
        if not isinstance(name, str | bytes | os.PathLike) or name == os.devnull:
            return name
        copy = self._scratch + os.path.realpath(os.fsdecode(name))
        if not mode.strip("rbt"):
            is_read = os.path.isfile(copy) or (os.path.exists(copy) and not os.path.exists(name))
            return copy if is_read else name
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if {"w", "x"}.isdisjoint(mode) and os.path.isfile(name) and not os.path.exists(copy):
            shutil.copyfile(name, copy)
        return copy

    def _by_name(
        self, at: int, keyword: str, mode: Any, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if mode is None:
            modes = (kwargs[key] for key in ("flags", "mode", "shared") if key in kwargs)
            mode = next(iter(args[at + 1 :]), None) or next(modes, None) or "r"
        if not isinstance(mode, str):  # The flags of `os.open`, or `shared` of `from_file`.
            mode = "r" if not mode & _WRITING else "w" if mode & (os.O_TRUNC | os.O_EXCL) else "a"
        if kwargs.get("dir_fd") is not None and mode == "r":
            return original(*args, **kwargs)
        if len(args) > at:
            return original(*args[:at], self._location(args[at], mode), *args[at + 1 :], **kwargs)
        return original(*args, **kwargs | {keyword: self._location(kwargs.get(keyword), mode)})

    def _mkdir(self, original: Any, path: Any, *_: Any, **__: Any) -> None:
        os.makedirs(self._location(path, "w"), exist_ok=True)

    def _rename(self, original: Any, src: Any, dst: Any, **_: Any) -> None:
        original(self._location(src, "a"), self._location(dst, "w"))
