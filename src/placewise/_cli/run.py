"""`placewise run`: this process turns into the program, with the simulation in its environment.

So everything that a program can see of how it was started is Python's own doing. Any other command
is a child instead, and so is a program without values, whose files must be put away after it.
"""

import argparse
import os
import sys
from pathlib import Path

from placewise._children import environment
from placewise._options import SIMULATION, TABLE, Options, flags
from placewise._run import with_checked_files

from .command import command_of, is_beside_this_python, new_parser, words_of


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = new_parser(commands, "run", "Run a program, unchanged, on simulated GPUs.", _run)
    audit = parser.add_argument_group("audit")
    for name, option in TABLE.items():
        group = parser if SIMULATION in option.modes else audit
        flags.add_flag(group.add_argument, option.flag, name)


def _run(arguments: argparse.Namespace) -> int:
    options = with_checked_files(flags.options_from(flags.settings_of_flags(arguments), "--audit"))
    command = command_of(words_of(arguments))
    is_ours = environment.is_interpreter(command[0]) and is_beside_this_python(command[0])
    if options.audit and not is_ours:
        raise ValueError(f"an audit cannot follow {command[0]}; name the script that it runs")
    if options.audit:
        _check_packages(command, options)
    # On Windows `exec` would hand the prompt back while the program still runs.
    if os.name != "posix" or not options.values or not is_ours:
        return _run_as_child(command, options)
    variables = {
        environment.PROGRAM: f"{os.getpid()} {options.encode()}",
        "PYTHONPATH": environment.python_path(os.environ),
    }
    os.execve(command[0], command, {**os.environ, **variables})


def _check_packages(command: list[str], options: Options) -> None:
    from placewise._audit.package import Packages

    # A program may add its own folder to the path, or one round it.
    start = Path(next(filter(os.path.exists, command[1:]), "script")).resolve()
    near = (Path.cwd(), start, *start.parents)
    sys.path += [str(folder / name) for folder in near for name in ("", "src")]
    if complaint := Packages(options.audit).complaint():
        raise ValueError(complaint)


def _run_as_child(command: list[str], options: Options) -> int:
    from placewise._report.output import publish
    from placewise._report.verdict import first_line
    from placewise._run.program import run_as_child, status_for_shell

    print(first_line(options), file=sys.stderr, flush=True)
    report, status, _ = run_as_child(command, options)
    verdict = publish(report, options)
    print(*verdict.lines, sep="\n", file=sys.stderr)
    return status_for_shell(status) or verdict.status
