"""How CUDA checks the devices of each aten operator: the rows of `operators.tsv`.

A row is an aten overload, its kind, the name of its generated wrapper if the kind is `same`, and
`quantized_cpu` if only the CPU can run it on quantized tensors. The kinds:

- `same`: a generated wrapper wants all tensors on one device.
- `iterator`: TensorIterator compares the devices.
- `structured`: only `out=` is checked.
- `unchecked`: the kernel checks for itself, if at all.
- `composite`: it has no CUDA kernel, and the operators that it calls decide.
- `cpu`: it has a CPU kernel and nothing that CUDA could run.

An operator with no row, from a newer torch or an extension, raises no alarm.
"""

import functools
from pathlib import Path
from typing import NamedTuple

from placewise._sim.core.schema import Signature


class Row(NamedTuple):
    kind: str = ""
    wrapper: str = ""
    quantized_cpu: str = ""


@functools.cache
def rows() -> dict[str, Row]:
    lines = Path(__file__).with_name("operators.tsv").read_text().splitlines()
    cells = (line.split("\t") for line in lines if not line.startswith("#"))
    return {row[0]: Row(*row[1:]) for row in cells}


@functools.cache
def quantized_on_cpu_only() -> frozenset[str]:
    """The names of the operators that have such a row."""
    return frozenset(name.partition(".")[0] for name, row in rows().items() if row.quantized_cpu)


_NO_ROW = Row()


def row_of(signature: Signature) -> Row:
    return rows().get(signature.overload, _NO_ROW) if signature.namespace == "aten" else _NO_ROW
