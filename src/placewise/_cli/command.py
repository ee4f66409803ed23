"""What `run` and `size` share: a program's command line, as people type it."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable

from placewise._children.environment import is_interpreter, is_python, start_of
from placewise._options.models import MODELS
from placewise._run import SCHEDULERS, SCHEDULERS_WAY_OUT


def new_parser(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    name: str,
    description: str,
    run: Callable[[argparse.Namespace], int],
) -> argparse.ArgumentParser:
    """`run` raises `ValueError` for a wrong argument."""
    parser = commands.add_parser(
        name,
        description=description,
        usage="%(prog)s [options] (script.py | -m module | -c code | command) [args]",
        epilog=f"The models: {', '.join(MODELS)}",
        allow_abbrev=False,
    )
    rest = argparse.REMAINDER
    parser.add_argument("-m", nargs=rest, help="run a module, as `python -m`")
    parser.add_argument("-c", nargs=rest, help="run a string, as `python -c`")
    parser.add_argument("command", nargs=rest, help="a script or a command, and its arguments")

    def run_or_refuse(arguments: argparse.Namespace) -> int:
        try:
            return run(arguments)
        except ValueError as error:
            parser.error(str(error))

    parser.set_defaults(run=run_or_refuse)
    return parser


def words_of(arguments: argparse.Namespace) -> list[str]:
    """argparse hands `command` whatever follows a `--` after `-m`."""
    words: list[str] = arguments.command
    for flag, given in (("-m", arguments.m), ("-c", arguments.c)):
        if given == []:
            raise ValueError(f"argument {flag}: expected one argument")
        if given:
            return [*_this_python(), flag, *given, *words]
    words = words[words[:1] == ["--"] :]
    if len(words) == 1 and " " in words[0] and not _can_be_run(words[0]):
        text, words = words[0], shlex.split(words[0])  # The whole command was in quotes.
        if any(re.fullmatch(r"\d?[|&<>;]+\d?", word) for word in words):
            return ["bash", "-c", text]
    return words


def command_of(words: list[str]) -> list[str]:
    """The program to start, and its arguments. Variables before it, as `A=1`, are set here."""
    while words and re.match(r"\w+=", words[0]) and not os.path.exists(words[0]):
        os.environ.update([words[0].partition("=")[::2]])
        words = words[1:]
    if not words:
        raise ValueError("name a script or a command, such as `train.py` or `torchrun train.py`")
    name, *rest = words
    if os.path.basename(name) in SCHEDULERS:
        raise ValueError(f"{name} {SCHEDULERS_WAY_OUT}")
    # Those beside this Python have placewise, and are found even if its environment is not active.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which(name, path=path)
    is_here = os.sep not in name and any(map(os.path.isfile, (name, f"{name}/__main__.py")))
    if program and not is_here and not name.lower().endswith(".py"):
        is_ours = is_beside_this_python(program) and not is_interpreter(program)
        python = _this_python() if is_ours and is_python(program) else []
        return _without_isolation([*python, program, *rest])
    if name != "-" and not _can_be_run(name):
        hint = "" if name.lower().endswith(".py") else f"; for a module, write -m {name}"
        raise ValueError(f"there is no file or command {name!r}{hint}")
    if _is_shell_script(name):
        return ["bash", *words]
    return _without_isolation([*_this_python(), *["--"] * bool(re.match("-.", name)), *words])


def is_beside_this_python(program: str) -> bool:
    return os.path.dirname(program) == os.path.dirname(sys.executable)


def _can_be_run(path: str) -> bool:
    """Python also takes a folder inside a zip file."""
    archive = path
    while archive and not os.path.exists(archive) and archive != os.path.dirname(archive):
        archive = os.path.dirname(archive)
    return archive == path or os.path.isfile(archive)


def _is_shell_script(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    if suffix == ".py" or not os.path.isfile(name):  # A pipe can be read only once.
        return False
    is_other_script = start_of(name).startswith(b"#!") and not is_python(os.path.abspath(name))
    return is_other_script or suffix in (".sh", ".bash", ".sbatch", ".slurm")


def _this_python() -> list[str]:
    """With the flags of `python -X dev -m placewise`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, *["-u"] * getattr(sys.__stdout__, "write_through", False)]


def _without_isolation(command: list[str]) -> list[str]:
    """Python's own flags -E, -I and -S would keep placewise out of it."""
    kept, rest = command[:1], command[1:]
    while rest and is_interpreter(command[0]):
        if not (flags := re.fullmatch(r"-(?=\w)([^WXcm]*)(.*)", rest[0], re.DOTALL)):
            break
        word, rest = f"-{re.sub('[EIS]', '', flags[1])}{flags[2]}", rest[1:]
        kept += [word] * (word != "-")
        if flags[2].startswith(("c", "m")):
            break
        if flags[2] in ("W", "X"):  # Its value is the next word.
            kept, rest = kept + rest[:1], rest[1:]
    return kept + rest
