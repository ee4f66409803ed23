"""`placewise size`: run any command without values, and say whether its job fits."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from dataclasses import replace

from placewise import _size
from placewise._options import TABLE, Options, flags
from placewise._report.output import publish
from placewise._report.rows import Sizing
from placewise._report.verdict import first_line
from placewise._run import with_checked_files
from placewise._run.program import run_as_child, status_for_shell
from placewise._size.answer import Trial, largest, sizing_of

from .command import command_of, new_parser, words_of

_DESCRIPTION = (
    "Run a job's first steps without values, and say whether it fits on a GPU. The status is 0 if "
    "it does, 1 if it does not, and 2 if that cannot be told."
)
_SHOWN_LINES = 40


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = new_parser(commands, "size", _DESCRIPTION, _run)
    for name in ("devices", "gpus", "model", "memory", "ranks", "reports", "races"):
        flags.add_flag(parser.add_argument, TABLE[name].flag, name)
    parser.add_argument(
        "--steps", type=_steps, default=3, metavar="N", help="stop after N optimizer steps (3)"
    )
    parser.add_argument(
        "--largest",
        type=_range,
        metavar="LOW..HIGH",
        help="find the largest number that fits in place of {} in the command",
    )
    parser.add_argument(
        "--no-flash-attn", action="store_true", help="do not stand in for the flash_attn package"
    )


def _steps(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 2:
        why = "the peak comes in the second, once the optimizer has its state"
        raise argparse.ArgumentTypeError(f"give 2 or more, not {text!r}: {why}")
    return int(text)


def _range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:\.{2,3}=?|[-:,…]|to)\s*(\d+)\s*", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"give a rising range such as 1..512, not {text!r}")
    return int(match[1]), int(match[2])


def _run(arguments: argparse.Namespace) -> int:
    settings = flags.settings_of_flags(arguments)
    settings["values"] = flags.Setting(False, "size", flags.FLAG)
    settings["flash_attn"] = flags.Setting(not arguments.no_flash_attn, "size", flags.FLAG)
    options = with_checked_files(flags.options_from(settings, "--audit"))
    command_of(words := words_of(arguments))  # A wrong one is refused before the first line.
    if arguments.largest and not any("{}" in word for word in words):
        raise ValueError("--largest needs {} in the command, where the number goes: --batch {}")
    # A shell script, too, finds the launchers that are beside this Python.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    print(first_line(options), file=sys.stderr, flush=True)
    if arguments.largest:
        trial, sizing = _search(words, options, arguments.steps, *arguments.largest)
    else:
        trial = _trial(words, options, arguments.steps)
        sizing = sizing_of(trial)
    verdict = publish(replace(trial.report, sizing=sizing), options)
    print(*verdict.lines, sep="\n", file=sys.stderr)
    return verdict.status


def _trial(words: list[str], options: Options, steps: int, output: int | None = None) -> Trial:
    with tempfile.TemporaryDirectory(prefix="placewise-", ignore_cleanup_errors=True) as folder:
        os.environ[_size.VARIABLE] = _size.Settings(steps, folder).encode()
        try:
            ended = run_as_child(command_of(words), options, [folder], output)
        finally:
            del os.environ[_size.VARIABLE]
        courses = _size.Course.all_in(folder)
    if ended.interruption:
        sys.exit(status_for_shell(-ended.interruption))
    return Trial(ended.report, ended.status, courses)


def _search(
    command: list[str], options: Options, steps: int, low: int, high: int
) -> tuple[Trial, Sizing]:
    """The job's own output is shown only if it fails."""
    scratches = []

    def run(number: int) -> Trial:
        with tempfile.TemporaryFile() as output:
            words = [word.replace("{}", str(number)) for word in command]
            trial = _trial(words, options, steps, output.fileno())
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        if trial.failure:
            print(*lines[-_SHOWN_LINES:], sep="\n", file=sys.stderr)
        print(f"placewise: trying {number}: {sizing_of(trial).verdict}", file=sys.stderr)
        scratches.append(trial.report.scratch)
        return trial

    trial, sizing = largest(run, low, high)
    for scratch in set(scratches) - {trial.report.scratch, ""}:
        shutil.rmtree(scratch, ignore_errors=True)
    return trial, sizing
