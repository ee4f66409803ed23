"""Gives a new Python the simulated GPUs of the process that started it.

A child imports no part of placewise unless it imports torch or is in a run without values, so the
names of the variables are repeated here from `_children` and `_dry_run`.
"""

import os
import sys


def _inherit() -> None:
    options = os.environ.get("PLACEWISE_SIMULATION")
    inbox = os.environ.get("PLACEWISE_INBOX")
    pid, _, program = os.environ.get("PLACEWISE_PROGRAM", "").partition(" ")
    if "PLACEWISE_DRY_RUN" in os.environ:
        _guard_files()
    hook = __import__("_placewise_hook")
    if options or pid == str(os.getpid()):
        hook.explain_failed_imports()
    if pid == str(os.getpid()):
        _begin(program, inbox)
    elif options:
        hook.when_imported("torch", lambda: _join(options, inbox))


def _guard_files() -> None:
    try:
        from placewise._dry_run import join

        join()
    except Exception as error:
        print(f"placewise: cannot guard files in {sys.executable}: {error!r}", file=sys.stderr)
        if sys.modules.get("placewise"):
            os._exit(2)


def _begin(options: str, inbox: "str | None") -> None:
    try:
        from placewise._run.program import begin

        begin(options, inbox)
    except Exception as error:
        # Python would report an exception from here, and then run the program without GPUs.
        print(f"placewise: cannot start in {sys.executable}: {error!r}", file=sys.stderr)
        os._exit(2)


def _join(options: str, inbox: "str | None") -> None:
    try:
        from placewise._run.run import join

        join(options, inbox)
    except Exception as error:
        # Any Python may be started from a simulation, also one that has no placewise.
        is_absent = isinstance(error, ImportError) and not sys.modules.get("placewise")
        text = f"no simulated GPUs in {sys.executable}: {type(error).__name__}: {error}"
        print(f"placewise: {text}", file=sys.stderr)
        if inbox and os.path.isdir(inbox):
            _post_gap(inbox, "limit" if is_absent else "fault", text)
        if "PLACEWISE_DRY_RUN" in os.environ:
            os._exit(2)  # It would run the real job, and write that job's files.
        if not is_absent:
            raise


def _post_gap(inbox: str, kind: str, text: str) -> None:
    """What `inbox.post` would send, for a process that cannot import it."""
    import json

    gap = {"file": "", "line": 0, "source": "", "count": 1, "kind": kind, "text": text}
    draft = os.path.join(inbox, os.urandom(8).hex())
    with open(draft, "x", encoding="utf-8") as file:
        json.dump({"version": 1, "gaps": [gap]}, file)
    os.replace(draft, f"{draft}.json")


def _leave_path() -> None:
    folder = os.path.normcase(os.path.dirname(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.normcase(entry) != folder]


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # The import that is under way looks for it.


if __name__ == "sitecustomize":
    _inherit()
    _leave_path()
    _run_hidden_sitecustomize()
