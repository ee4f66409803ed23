"""What is known of each operator ahead of any call: its schema, and its row of `operators.tsv`.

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
from typing import Any, NamedTuple

import torch

from .torch_private import Operator, has_kernel

_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
)
_OWN_NAMESPACES = frozenset(
    """
    aten prim prims profiler quantized _quantized sparse mkldnn mkl onednn inductor
    c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor
    """.split()
)

# The commonest that never copy. They are half of a training step's operators.
VIEWS = frozenset(
    """
    view _unsafe_view t transpose permute expand squeeze unsqueeze select slice detach alias
    as_strided split split_with_sizes unbind
    """.split()
)


class Signature(NamedTuple):
    operator: Operator
    namespace: str
    name: str  # add_
    overload: str  # add_.Tensor
    stem: str  # add
    kind: str
    wrapper: str
    quantized_cpu: bool
    positions: dict[str, int]
    defaults: dict[str, Any]
    checked: tuple[str, ...]  # `out` arguments, then positional tensors
    outputs: tuple[str, ...]  # the arguments that it writes to
    composite: str  # the dispatch key of its composite kernel, if it has one
    implicit: bool  # Its only kernel is a composite one that autograd takes apart.
    random: bool
    extension: bool
    view: bool  # Its result is its first argument's memory, and it reads none of it.


class Row(NamedTuple):
    kind: str = ""
    wrapper: str = ""
    quantized_cpu: str = ""


@functools.cache
def rows() -> dict[str, Row]:
    lines = (
        (Path(__file__).parents[1] / "backends/cuda/rules/operators.tsv").read_text().splitlines()
    )
    cells = (line.split("\t") for line in lines if not line.startswith("#"))
    return {row[0]: Row(*row[1:]) for row in cells}


@functools.cache
def quantized_on_cpu_only() -> frozenset[str]:
    """The names of the operators that have such a row."""
    return frozenset(name.partition(".")[0] for name, row in rows().items() if row.quantized_cpu)


@functools.cache
def signature_of(operator: Operator) -> Signature:
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    overload = f"{name}.{schema.overload_name}".rstrip(".")
    row = rows().get(overload, Row()) if namespace == "aten" else Row()
    positional = [a for a in schema.arguments if not a.kwarg_only]
    outs = [a.name for a in schema.arguments if a.is_out]
    composite = next((key for key in _COMPOSITE_KEYS if has_kernel(operator, key)), "")
    return Signature(
        operator,
        namespace,
        name,
        overload,
        stem=name if name.endswith("__") else name.removesuffix("_"),
        kind=row.kind,
        wrapper=row.wrapper,
        quantized_cpu=bool(row.quantized_cpu),
        positions={a.name: position for position, a in enumerate(positional)},
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        checked=(*outs, *(a.name for a in positional if "Tensor" in str(a.type))),
        outputs=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        composite=composite,
        implicit=row.kind == "composite" and composite == _COMPOSITE_KEYS[0],
        extension=is_extension(namespace),
        view=namespace == "aten" and name in VIEWS,
        random=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def is_extension(namespace: str) -> bool:
    return namespace not in _OWN_NAMESPACES


def draws_random_numbers(name: str) -> bool:
    """Whether the torch function of this name may use a generator."""
    overloads = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    get: Any = torch._C._get_operation_overload
    found = (get(schema.name, schema.overload_name) for schema in overloads)
    return any(entry and torch.Tag.nondeterministic_seeded in entry[2] for entry in found)
