"""What to do with each torch function, decided once, from its name."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from placewise._sim.backends.cuda.rules import functions, kernels
from placewise._sim.backends.cuda.rules.same_device import TAKE_CPU_SCALAR
from placewise._sim.core.call import Refusal, registry
from placewise._sim.core.schema import (
    VIEWS,
    draws_random_numbers,
    is_extension,
    quantized_on_cpu_only,
)
from placewise._sim.core.torch_private import OPERATOR_TYPES

from .cpu_kernels import HEAVY_FUNCTIONS

# It takes the function, its arguments and its keywords, and runs with the function mode off.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_HANDLERS: dict[str, Handler] = {}
handles = registry(_HANDLERS)

# `handles` takes a function's name, `name.__get__` for a property, `namespace::name` for an
# operator of `torch.ops`, and these two: any call with a `device=`, and any extension's operator.
WITH_DEVICE = "*(device=)"
EXTENSION = "*::*"

# These return no tensor, and neither read nor compare what is on a device.
_BLIND = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage
    is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_signed _is_view
    is_same_size is_set_to result_type _has_compatible_shallow_copy_type _set_grad_enabled
    requires_grad_ retain_grad requires_grad.__set__
    """.split()
)
_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag", "_base"})
# The Python spellings of the operators that take a CPU scalar, as torch names them to a mode.
_TAKE_CPU_SCALAR = TAKE_CPU_SCALAR | {"true_divide", "__eq__", "__idiv__"}


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    blind: bool  # Just call it.
    simple: bool  # On one GPU, call it and tag the results, unless `exact_dtypes` has the dtype.
    handler: Handler | None
    rule: Callable[..., Refusal | None] | None
    in_python: bool
    exact: bool
    exact_dtypes: frozenset[torch.dtype]
    heavy: bool  # in half precision
    nondeterministic: bool
    follows_first: bool
    takes_cpu_scalar: bool
    random: bool
    quiet: bool  # On one GPU, a watcher learns all of it from the results being placed.


def handler_for(key: str) -> Handler:
    return _HANDLERS[key]


def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name)
    if isinstance(function, torch._ops.OpOverload):
        return str(function._schema.name)
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return f"{getattr(function.__self__, '__name__', '')}.{name}"
    return str(name)


def _plan(function: Any) -> Plan:
    name = _name_of(function)
    is_operator = isinstance(function, OPERATOR_TYPES)
    in_python = isinstance(function, FunctionType | torch._ops.HigherOrderOperator)
    # Python functions share names with builtins, and are followed inside instead.
    key = "" if in_python else name
    handler = _HANDLERS.get(key)
    if is_operator and handler is None and is_extension(name.partition("::")[0]):
        handler = _HANDLERS[EXTENSION]
    attribute, _, access = key.partition(".")
    blind = key in _BLIND or (access == "__get__" and attribute not in _TENSOR_PROPERTIES)
    rule = functions.RULES.get(key)
    stem = key if key.endswith("__") else key.removesuffix("_")
    heavy = stem in HEAVY_FUNCTIONS
    dtypes = kernels.SUSPECT_DTYPES.get(stem, frozenset()) | (kernels.HALVES if heavy else set())
    if key in quantized_on_cpu_only():
        dtypes |= kernels.QUANTIZED
    exact = is_operator or in_python or key in kernels.CPU_ONLY_FUNCTIONS
    nondeterministic = stem in kernels.MAYBE_NONDETERMINISTIC
    random = not exact and key.isidentifier() and draws_random_numbers(key)
    return Plan(
        name,
        blind=(blind and handler is None) or name.startswith("profiler::"),
        simple=not (handler or rule or exact or random or nondeterministic),
        handler=handler,
        rule=rule,
        in_python=in_python,
        exact=exact,
        exact_dtypes=dtypes,
        heavy=heavy,
        nondeterministic=nondeterministic,
        follows_first=key.removeprefix("aten::") in functions.FOLLOW_FIRST,
        takes_cpu_scalar=stem in _TAKE_CPU_SCALAR,
        random=random,
        quiet=key in VIEWS or key.startswith("_foreach_"),
    )


class _Plans(dict[Any, Plan]):
    def __missing__(self, function: Any) -> Plan:
        plan = _plan(function)
        # A program may make local functions without end.
        if "<locals>" not in getattr(function, "__qualname__", ""):
            self[function] = plan
        return plan


plans = _Plans()
