"""What to do with each torch function, and which of its calls may take the fast path.

The fast path sees no aten operator, so it is open only to calls that meet no `Row`. Two things
show that, and neither names a function:

- A function that is one operator meets only that operator's rows, which list their dtypes.
- Any other call first takes the exact path. If it meets no row there, its *form* is fast from then
  on. The form is what decides the operators under a call: see `Plan.form_of`.
"""

import functools
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

from placewise._sim.core.backend import LARGEST_HALF, Backend, Needs, Row
from placewise._sim.core.placement import PLAIN_TYPES
from placewise._sim.core.schema import VIEWS, is_extension, signatures_named
from placewise._sim.core.stand_ins import EXTENSION, Handler, TorchPatches
from placewise._sim.core.torch_private import OPERATOR_TYPES, C, Operator

from .cpu_kernels import traits_of

# These return no tensor, and neither read nor compare what is on a device.
_METADATA = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage
    is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_signed _is_view
    is_same_size is_set_to result_type _has_compatible_shallow_copy_type _set_grad_enabled
    requires_grad_ retain_grad requires_grad.__set__
    """.split()
)
_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag", "_base"})
# The functions under torch's switches that a row's `setting` may read.
_SWITCHES = """
    _set_deterministic_algorithms _set_cublas_allow_tf32 _set_float32_matmul_precision
    _set_fp32_precision_setter
""".split()

_SMALL = frozenset(range(-2, 4))  # These stand for modes, and for special cases such as `x ** 2`.
_LONG = 8  # Of a longer list, neither the order nor the length counts.
_CONSTANTS = frozenset({bool, str, type(None), torch.dtype, torch.memory_format, torch.layout})
_is_tracing = C._is_tracing


@dataclass(slots=True)
class Plan:
    name: str
    needs: Needs
    handler: Handler | None
    in_python: bool
    exact: bool  # Every call on a GPU takes the exact path.
    metadata_only: bool  # There is nothing to check or to tag.
    is_getter: bool  # Its handler reads an attribute.
    is_view: bool
    in_place: bool  # It returns only its operands.
    skips_watchers: bool  # On one GPU, a watcher learns all of it from the results being placed.
    unhandled: bool  # The function mode may run it by itself.
    one_operator: bool
    random: bool  # It may be given a generator.
    # If not `None`, a call with no keyword, and no tensor of these dtypes, is known to be fast.
    row_dtypes: frozenset[torch.dtype] | None
    all_row_dtypes: frozenset[torch.dtype] | None  # the same with keywords, once its rule holds
    # The forms that met no row, each with whether the host may wait in such a call.
    fast_forms: dict[Any, bool] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)  # those that its calls were seen to reach
    last_call: int = -1  # what `state.operations` was after it

    def form_of(self, args: Iterable[Any], kwargs: Any, sized: bool = False) -> Any:
        """The kinds of a call's arguments, or `None` if they cannot be told.

        Of a tensor that is its dtype and, under a composite or if `sized`, which of its sizes are 0
        or 1. Of a number it is its type, its value if small, and whether float16 can hold it.
        """
        if _is_tracing():  # Sizes are tensors then, and a trace is checked against a second one.
            return None
        sized = sized or not self.one_operator
        try:
            form = _form(args, sized)
            return (form, *kwargs, _form(kwargs.values(), sized)) if kwargs else form
        except RuntimeError:  # A nested tensor has no sizes.
            return None


def _form(values: Iterable[Any], sized: bool) -> tuple[Any, ...]:
    form: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            form.append((value.dtype, _pattern(value.shape)) if sized else (value.dtype,))
        elif kind is int or kind is float:
            form.append((kind, value if value in _SMALL else None, abs(value) > LARGEST_HALF))
        elif kind in _CONSTANTS:
            form.append(value)
        elif issubclass(kind, (tuple, list)):
            items = _form(value, sized)
            form.append((list, frozenset(items) if len(items) > _LONG else items))
        elif kind is slice:
            form.append((type(value.start), type(value.stop), type(value.step)))
        elif issubclass(kind, torch.Tensor):
            form.append((value.dtype, _pattern(value.shape)))
        elif issubclass(kind, numbers.Real):  # such as NumPy's
            form.append((kind, _form([float(value)], sized)))
        else:
            form.append(kind)
    return tuple(form)


@functools.lru_cache(maxsize=4096)
def _pattern(shape: torch.Size) -> tuple[int, ...]:
    return tuple(min(size, 2) for size in shape)


def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name)
    if isinstance(function, torch._ops.OpOverload):
        return str(function._schema.name)
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return f"{getattr(function.__self__, '__name__', '')}.{name}"
    return str(name)


def _needs_dtype(operator: Operator) -> bool:
    arguments = operator._schema.arguments
    return any(str(it.real_type) == "ScalarType" and not it.has_default_value() for it in arguments)


def _dtypes_of(rows: Iterable[Row]) -> frozenset[torch.dtype] | None:
    listed = [row.dtypes for row in rows]
    return None if None in listed else frozenset().union(*filter(None, listed))


def _plan(function: Any, backend: Backend, handlers: dict[str, Handler]) -> Plan:
    name = _name_of(function)
    is_operator = isinstance(function, OPERATOR_TYPES)
    in_python = isinstance(function, FunctionType | torch._ops.HigherOrderOperator)
    # Python functions share names with builtins, and are followed inside instead.
    key = "" if in_python else name
    handler = handlers.get(key)
    if is_operator and handler is None and is_extension(name.partition("::")[0]):
        handler = handlers[EXTENSION]
    attribute, _, access = key.partition(".")
    metadata = key in _METADATA or (access == "__get__" and attribute not in _TENSOR_PROPERTIES)
    metadata = (metadata and handler is None) or name.startswith("profiler::")
    needs = backend.needs(key)
    is_method = getattr(function, "__qualname__", "").startswith("Tensor.")  # such as `unflatten`
    exact = is_operator or (in_python and not is_method) or needs.exact
    unhandled = not (metadata or handler or exact or in_python)
    overloads = [] if metadata else signatures_named(key)
    one_operator = bool(overloads) and not any(overload.implicit for overload in overloads)
    by_dtypes = unhandled and one_operator and not needs.waits
    rows = [(it, row) for it in overloads for row in traits_of(it.operator, backend).rows]
    # A row with a setting that is not plain takes a watcher.
    held = [(it, row) for it, row in rows if not row.setting or (row.plain and row.setting())]
    plain = [row for it, row in held if row.plain and not _needs_dtype(it.operator)]
    return Plan(
        name,
        needs,
        handler,
        in_python,
        exact,
        metadata_only=metadata,
        is_getter=bool(handler) and access == "__get__",
        is_view=key in VIEWS,
        in_place=one_operator and key.startswith("_foreach_") and key.endswith("_"),
        skips_watchers=key in VIEWS or key.startswith("_foreach_"),
        unhandled=unhandled,
        one_operator=one_operator,
        random=any(overload.random for overload in overloads),
        row_dtypes=_dtypes_of(plain) if by_dtypes and not needs.rule else None,
        all_row_dtypes=_dtypes_of(row for _, row in held) if by_dtypes else None,
        operators={key} if one_operator else set(),
    )


class _Plans:
    """Those of the latest back end. They outlast a simulation, since a test suite starts many."""

    backend: Any = None
    handlers: dict[str, Handler]
    _by_settings: dict[tuple[bool, ...], dict[Any, Plan]]
    known: dict[Any, Plan]  # the one of them that applies

    def use(self, backend: Backend, handlers: dict[str, Handler]) -> None:
        if self.backend is not backend or self.handlers != handlers:
            self.backend, self.handlers, self._by_settings = backend, dict(handlers), {}
        self.follow_settings()

    def follow_settings(self) -> None:
        """What is fast depends on torch's switches, which a program may flip at every step."""
        settings = tuple(is_on() for is_on in self.backend.settings)
        self.known = self._by_settings.setdefault(settings, {})

    def operators_since(self, operations: int) -> set[str]:
        """The aten operators that calls may have run on a GPU since `state.operations` was this."""
        every = [plan for kept in self._by_settings.values() for plan in list(kept.values())]
        return {name for plan in every if plan.last_call > operations for name in plan.operators}

    def __getitem__(self, function: Any) -> Plan:
        if (plan := (known := self.known).get(function)) is None:
            plan = _plan(function, self.backend, self.handlers)
            # A program may make local functions without end.
            if "<locals>" not in getattr(function, "__qualname__", ""):
                known[function] = plan
        return plan


plans = _Plans()


def _switch(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    plans.follow_settings()


def follow_switches(patches: TorchPatches) -> None:
    for name in _SWITCHES:
        patches.wrap(C, name, _switch)
