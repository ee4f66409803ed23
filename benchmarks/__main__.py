"""`python -m benchmarks [SUITE ...]` prints each suite's ratios as one table."""

import argparse
import importlib
import platform

import torch

from .timing import table

# Each is a module of this package with a function `rows`. A child starts at its parent's size, so
# those that measure memory come first.
SUITES = ("sizing", "simulator", "library")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=" or ".join(SUITES))
    names = parser.parse_args().suites or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    suites = (importlib.import_module(f".{name}", __package__) for name in names)
    print(table(row for suite in suites for row in suite.rows()))


main()
