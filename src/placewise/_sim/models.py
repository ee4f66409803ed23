"""The GPUs that can be simulated, and how their names and sizes may be spelled."""

import re
from typing import NamedTuple

_GIB = 1 << 30


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int


MODELS = {
    "T4": Model("Tesla T4", (7, 5), 16 * _GIB, 40),
    "V100": Model("Tesla V100-SXM2-16GB", (7, 0), 16 * _GIB, 80),
    "A10": Model("NVIDIA A10", (8, 6), 24 * _GIB, 72),
    "A100": Model("NVIDIA A100-SXM4-40GB", (8, 0), 40 * _GIB, 108),
    "L4": Model("NVIDIA L4", (8, 9), 24 * _GIB, 58),
    "L40S": Model("NVIDIA L40S", (8, 9), 48 * _GIB, 142),
    "RTX3090": Model("NVIDIA GeForce RTX 3090", (8, 6), 24 * _GIB, 82),
    "RTX4090": Model("NVIDIA GeForce RTX 4090", (8, 9), 24 * _GIB, 128),
    "H100": Model("NVIDIA H100 80GB HBM3", (9, 0), 80 * _GIB, 132),
    "H200": Model("NVIDIA H200", (9, 0), 141 * _GIB, 132),
}


def model_key(model: str) -> str:
    """The key in `MODELS` that a name means."""
    if not isinstance(model, str):
        raise TypeError(f"model must be a name such as 'A100', not {model!r}")
    key = re.sub(r"NVIDIA|TESLA|GEFORCE|[\s_-]", "", model.upper())
    if key not in MODELS:
        raise ValueError(f"unknown GPU model {model!r}; choose from {', '.join(MODELS)}")
    return key


def size_in_bytes(memory: int | str) -> int:
    advice = "give bytes, or a size such as '16GiB' or '500MB'"
    if isinstance(memory, bool) or not isinstance(memory, int | str):
        raise TypeError(f"memory cannot be {memory!r}; {advice}")
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", str(memory).strip().lower())
    size = 0
    if match:
        number, prefix, binary, unit = match.groups()
        base = 1000 if unit and not binary else 1024
        size = int(float(number) * base ** " kmgt".index(prefix or " "))
    if size <= 0:
        raise ValueError(f"memory cannot be {memory!r}; {advice}")
    return size
