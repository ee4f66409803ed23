"""Cutting a fork off from the world, so that nothing that it does can be seen outside it.

This guards against ordinary code with side effects. It is no defence against hostile code.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events, from "Audit events table" in its manual.
_READS = frozenset("open import os.listdir os.scandir ctypes.dlopen".split())
_EFFECTS = {
    **dict.fromkeys(
        """os.chflags os.chmod os.chown os.link os.mkdir os.remove os.removexattr os.rename os.rmdir
        os.setxattr os.symlink os.truncate os.utime sqlite3.connect syslog.syslog""".split(),
        "it writes a file",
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
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)


def isolate(give_up: Callable[[str], NoReturn]) -> None:
    """From now on, `give_up` is called with the reason ahead of anything that would be seen."""
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _unshare_memory()
    # Native code, such as that of `torch.save`, raises no event. So no file can be opened at all,
    # but from the event of a harmless one to the next call or return.
    open_limit = resource.getrlimit(resource.RLIMIT_NOFILE)

    def forbid_opening(*_: object) -> None:
        sys.setprofile(None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, open_limit[1]))

    def once_it_is_open(frame: Any, event: str, _: object) -> None:
        if frame.f_code is not guard.__code__:
            forbid_opening()

    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING and arguments[0] != os.devnull:
            give_up("it writes a file")
        elif event in _EFFECTS:
            give_up(_EFFECTS[event])
        elif event in _READS:
            resource.setrlimit(resource.RLIMIT_NOFILE, open_limit)
            sys.setprofile(once_it_is_open)

    forbid_opening()
    sys.addaudithook(guard)


def _unshare_memory() -> None:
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
