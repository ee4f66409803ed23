"""A whole program or test run on simulated GPUs, counted over all of its processes."""

import os
import subprocess

from . import channel, children, tally
from .autostart import Request
from .options import Options
from .outcome import Outcome


class Run:
    """Starts when it is made. Its children hand in their outcomes, and so does a run inside it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._pid = os.getpid()
        self._outer_inbox = os.environ.get(channel.ADDRESS)
        self._inbox = channel.Inbox()
        self._start = tally.total()
        # The program may start children before it imports torch, or never import it itself.
        variables = {**children.variables(options), channel.ADDRESS: self._inbox.address}
        self._variables_before = {name: os.environ.get(name) for name in variables}
        self._popen_init_before = subprocess.Popen.__init__
        os.environ.update(variables)
        subprocess.Popen.__init__ = children.popen_init()  # type: ignore[method-assign]
        tally.report_from_forks()
        self._request = Request(options)
        self._request.submit()

    def outcome(self) -> Outcome:
        """All that has happened so far. Only the process that made the run sees the children."""
        messages = self._inbox.collect().values() if os.getpid() == self._pid else ()
        return sum(map(Outcome.from_json, messages), tally.total().since(self._start))

    def hand_in(self) -> None:
        """Stop listening to children, and pass what they said to the enclosing run."""
        self._inbox.close()
        if self._outer_inbox:
            for sender, message in self._inbox.collect().items():
                channel.post(self._outer_inbox, sender, message)
        tally.deliver()

    def stop(self) -> None:
        self._request.withdraw()
        subprocess.Popen.__init__ = self._popen_init_before  # type: ignore[method-assign]
        for name, value in self._variables_before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
