"""Asking one probe, and putting what it did into a line that two machines can compare."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module

import torch

from .normalize import normalised
from .probes import Inapplicable, Probes
from .topics import modules


def probes_of(topic: str, device: str = "cuda") -> Probes:
    table: Probes = import_module(modules(device)[topic]).PROBES
    return {f"{topic}.{name}": probe for name, probe in table.items()}


def needs_recording(topic: str, device: str = "cuda") -> bool:
    return getattr(import_module(modules(device)[topic]), "RECORD", False)


def answer(probe: Callable[[], object]) -> str:
    """Starts with `returns`, `raises` or `skipped`."""
    try:
        with _leaving_no_trace():
            result = probe()
            torch.accelerator.synchronize()  # A kernel's failure shows only at the next wait.
            return f"returns {_described(result)}"
    except Inapplicable as lack:
        return f"skipped: {lack}"
    except Exception as error:
        return f"raises {type(error).__name__}: {normalised(str(error))}"


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.device} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value))})"
    return repr(value)


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            if torch.are_deterministic_algorithms_enabled() != deterministic:
                torch.use_deterministic_algorithms(deterministic)
