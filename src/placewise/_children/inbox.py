"""How child processes send their reports to the process at the top: a file each in a folder.

Files serve every way of starting a process on every system, need no listening thread, and keep
what a process said before it was killed.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from placewise._patching import Patches
from placewise._report import Report
from placewise._report.output import write_atomically

from .environment import INBOX


def new_sender() -> str:
    """A name that no other process has, even one with the same id."""
    return f"{os.getpid()}-{os.urandom(6).hex()}"


def post(address: str, sender: str, report: Report) -> None:
    """Replace the last report of `sender`. A child may outlive the inbox, which is no error."""
    with contextlib.suppress(OSError):
        text = json.dumps(report.to_json())
        write_atomically(Path(address, f"{sender}.json"), text, durable=False)


class Inbox:
    """Children find it in their environment, until `patches` are undone."""

    def __init__(self, patches: Patches) -> None:
        self.address = os.path.abspath(tempfile.mkdtemp(prefix="placewise-"))
        self.outer_address = os.environ.get(INBOX)
        self._pid = os.getpid()
        self._reports: dict[str, Report] = {}
        patches.item(os.environ, INBOX, self.address)

    def reports(self) -> list[Report]:
        """The last of each sender so far. A forked copy of this object leaves them alone."""
        if os.getpid() != self._pid:
            return []
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(self.address)):
                if name.endswith(".json"):
                    # Moved aside first, so that a newer report cannot be deleted unread.
                    taken = Path(self.address, name).replace(Path(self.address, "taken"))
                    report = Report.from_json(json.loads(taken.read_bytes()))
                    self._reports[name.removesuffix(".json")] = report
        return list(self._reports.values())

    def close(self, passed_on: Callable[[Report], Report] | None = None) -> None:
        """Stop listening. The enclosing run, if there is one, gets `passed_on` of each report."""
        if os.getpid() == self._pid:
            self.reports()
            shutil.rmtree(self.address, ignore_errors=True)
            if self.outer_address and passed_on:
                for sender, report in self._reports.items():
                    post(self.outer_address, sender, passed_on(report))
