"""The free and total memory of the host, for which the standard library has no portable call."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

if sys.platform == "win32":

    class _MemoryStatus(ctypes.Structure):
        """MEMORYSTATUSEX of sysinfoapi.h."""

        _fields_ = (
            ("length", ctypes.c_uint32),
            ("load", ctypes.c_uint32),
            ("total", ctypes.c_uint64),
            ("available", ctypes.c_uint64),
            ("paging_and_virtual", ctypes.c_uint64 * 5),
        )

    def free_and_total() -> tuple[int, int]:
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            raise ctypes.WinError()
        return status.available, status.total

else:

    def free_and_total() -> tuple[int, int]:
        page = os.sysconf("SC_PAGE_SIZE")
        return _available(page), os.sysconf("SC_PHYS_PAGES") * page

    def _available(page: int) -> int:
        """Unused memory, and the file cache that the kernel gives up on demand."""
        if sys.platform == "darwin":
            pages = subprocess.check_output(["/usr/bin/vm_stat"], text=True)
            return page * sum(map(int, re.findall(r"Pages (?:free|inactive):\s+(\d+)", pages)))
        meminfo = Path("/proc/meminfo")
        match = meminfo.exists() and re.search(r"MemAvailable:\s+(\d+) kB", meminfo.read_text())
        return int(match[1]) * 1024 if match else os.sysconf("SC_AVPHYS_PAGES") * page
