"""The `placewise` command. Each subcommand is a module with `add_parser`, loaded only if named."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "run": "run a program on simulated GPUs",
    "size": "learn whether a job fits on a GPU",
    "info": 'show the devices, what "auto" picks and why',
    "verify": "check the simulator against a real GPU, NVIDIA's or Apple's",
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = [*(sys.argv[1:] if arguments is None else arguments)] or ["--help"]
    parser = argparse.ArgumentParser(prog="placewise", description="The device layer for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    if words[0] in _COMMANDS:
        import_module(f"{__name__}.{words[0]}").add_parser(commands)
    else:
        from importlib.metadata import version

        parser.add_argument(
            "--version", action="version", version=f"%(prog)s {version('placewise')}"
        )
        parser.set_defaults(run=lambda _: parser.error("the command must come first"))
        for name, summary in _COMMANDS.items():
            commands.add_parser(name, help=summary)
    options = parser.parse_args(words)
    status: int = options.run(options)
    return status
