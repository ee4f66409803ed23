"""What an operator's schema and its dispatch table say, whatever the device."""

import functools
from typing import Any, NamedTuple

import torch

from .torch_private import C, Operator, has_kernel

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
    positions: dict[str, int]
    defaults: dict[str, Any]
    checked: tuple[str, ...]  # `out` arguments, then positional tensors
    outputs: tuple[str, ...]  # the arguments that it writes to
    composite: str  # the dispatch key of its composite kernel, if it has one
    implicit: bool  # That kernel is one that autograd takes apart.
    random: bool
    extension: bool


@functools.cache
def signature_of(operator: Operator) -> Signature:
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    overload = f"{name}.{schema.overload_name}".rstrip(".")
    positional = [a for a in schema.arguments if not a.kwarg_only]
    outs = [a.name for a in schema.arguments if a.is_out]
    composite = next((key for key in _COMPOSITE_KEYS if has_kernel(operator, key)), "")
    return Signature(
        operator,
        namespace,
        name,
        overload,
        stem=name if name.endswith("__") else name.removesuffix("_"),
        positions={a.name: position for position, a in enumerate(positional)},
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        checked=(*outs, *(a.name for a in positional if "Tensor" in str(a.type))),
        outputs=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        composite=composite,
        implicit=composite == _COMPOSITE_KEYS[0],
        extension=is_extension(namespace),
        random=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def is_extension(namespace: str) -> bool:
    return namespace not in _OWN_NAMESPACES


def signatures_named(name: str) -> list[Signature]:
    """The overloads of the aten operator of this name, without those that only TorchScript has."""
    schemas = C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else ()
    return [
        signature_of(getattr(getattr(torch.ops.aten, name), schema.overload_name or "default"))
        for schema in schemas
        if C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    ]


# Families of dtypes.


INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALVES = frozenset({torch.float16, torch.bfloat16})
QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32})
