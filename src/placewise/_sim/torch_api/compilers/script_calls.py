"""Calling TorchScript, whose interpreter is C++ and takes every tensor for a CPU one.

It runs a copy of the graph in which each operator on tensors calls back into Python, where it is
simulated like any other call. Loops, containers and attributes stay TorchScript's.
"""

import functools
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from placewise._options import DEVICE_TYPES
from placewise._sim.core.frames import is_user_file
from placewise._sim.core.machine import current
from placewise._sim.core.placement import (
    Placement,
    first_gpu,
    placement_of,
    simulated,
    tensors_in,
)
from placewise._sim.core.stand_ins import ThreadValue, TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch.calls import made_on
from placewise._sim.dispatch.dispatch_mode import exactly

from .inductor import caller_at

# A scripted node's source, and then a traced node's stack, which has the innermost frame first.
_SOURCE = re.compile(r'^\s*File "(.+)", line (\d+)()|^(.+)\((\d+)\): (.+)$', re.MULTILINE)
# What these run is no part of the graph.
_OPAQUE = ("prim::CallFunction", "prim::CallMethod", "prim::fork", "prim::awaitable")
_MEMORY_FORMATS = (  # by their numbers, as in c10/core/MemoryFormat.h
    *(torch.contiguous_format, torch.preserve_format),
    *(torch.channels_last, torch.channels_last_3d),
)


# Where TorchScript's operator would ask C++ for a device. They take all but one argument by name.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "aten::tensor": torch.tensor,
    "aten::as_tensor": torch.as_tensor,
    "aten::get_device": operator.methodcaller("get_device"),
    "prim::device": operator.attrgetter("device"),
    "prim::grad": operator.attrgetter("grad"),
    **{f"aten::{kind}": operator.methodcaller(kind) for kind in ("cpu", *DEVICE_TYPES)},
    **{f"prim::is_{kind}": operator.attrgetter(f"is_{kind}") for kind in ("cpu", *DEVICE_TYPES)},
}
# These read values, or move a tensor in an overload that only TorchScript has.
_ALSO_SIMULATED = frozenset({"aten::allclose", "aten::equal", "aten::item", "aten::to"})
_parsed = functools.cache(C.parse_schema)
# What a callback raised. TorchScript would keep only its text.
_error = ThreadValue[BaseException | None](None)


def _call_function(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A scripted function runs as the Python that it was made from, where all of it is seen."""
    source = getattr(function, "_torchdynamo_inline", None)
    scripted = source is not None and torch.jit._state._try_get_jit_cached_function(source)
    if scripted and not torch.jit.is_tracing() and _gpu_among(args, kwargs):
        return source(*args, **kwargs)  # type: ignore[misc]
    return _call(original, function, *args, **kwargs)


def _call_method(original: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a class written in C++, such as `ReduceOp`, has no graph."""
    if str(method.schema.arguments[0].type).startswith("__torch__.torch.classes."):
        return original(method, *args, **kwargs)
    return _call(original, method, *args, **kwargs)


def _gpu_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Placement | None:
    with unseen():
        return first_gpu(map(placement_of, tensors_in(tree_leaves((args, kwargs)))))


def _call(original: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (current().started or _names_gpu(compiled, args, kwargs)):
        return original(compiled, *args, **kwargs)
    if "_placewise" not in vars(compiled):
        compiled._placewise = _with_callbacks(compiled.name, compiled.inlined_graph)
    if compiled._placewise is None or torch.jit.is_tracing():  # A trace must get the real graph.
        return _call_unchecked(original, compiled, args, kwargs)
    owner = [compiled.owner] if isinstance(compiled, C.ScriptMethod) else []
    inputs = _bound(compiled.schema, (*owner, *args), kwargs)
    if inputs is None:
        return original(compiled, *args, **kwargs)  # for torch's own complaint
    with _error.set(None), torch.jit.optimized_execution(False):
        try:
            return C.ScriptFunction.__call__.__wrapped__(compiled._placewise, *inputs)
        except RuntimeError as error:
            raise _error.value or error from None


def _names_gpu(compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call may be the first to use a GPU."""
    if "_placewise_text" not in vars(compiled):
        compiled._placewise_text = str(compiled.inlined_graph)
    names = [str(it) for it in (*args, *kwargs.values()) if isinstance(it, str | torch.device)]
    return any(simulated.device_type in text for text in (compiled._placewise_text, *names))


def _call_unchecked(
    original: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Its moves are unseen, so the results are taken to be where the inputs are."""
    source = _gpu_among(args, kwargs)
    with exactly(source, judging=False):
        result = original(compiled, *args, **kwargs)
    if source is not None:
        with unseen():
            made_on(source.derived, tree_leaves(result))
    return result


def _bound(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    rest = schema.arguments[len(args) :]
    required = {argument.name for argument in rest if not argument.has_default_value()}
    fits = required <= kwargs.keys() <= {argument.name for argument in rest}
    if not fits or len(args) > len(schema.arguments):
        return None
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _with_callbacks(name: str, graph: Any) -> Any:
    """A function of the graph, which is changed. `None` if a part of it would stay unseen."""
    nodes = list(_nodes_in(graph))
    if any(node.kind() in _OPAQUE for node in nodes):
        return None
    for node in filter(_is_simulated, nodes):
        graph.setInsertPoint(node)
        constants = map(graph.insertConstant, (node.schema(), *_line_of(node)))
        inputs = _tuple_of(graph, [*constants, *node.inputs()])
        (packed,) = graph.insertGraph(_callback().graph, [inputs])
        kinds = [output.type() for output in node.outputs()]
        packed.setType(C.TupleType(kinds))
        results = graph.insertNode(graph.create("prim::TupleUnpack", [packed], len(kinds)))
        for old, new in zip(node.outputs(), results.outputs(), strict=True):
            old.replaceAllUsesWith(new.setType(old.type()))
        graph.setInsertPoint(results)
        node.destroy()
    graph.setInsertPoint(graph.return_node())
    return C._create_function_from_graph(name, graph)


def _tuple_of(graph: Any, values: list[Any]) -> Any:
    node = graph.insertNode(graph.create("prim::TupleConstruct", values))
    return node.output().setType(C.TupleType([value.type() for value in values]))


def _is_simulated(node: Any) -> bool:
    if not node.schema().startswith(node.kind()):
        return False
    schema = _parsed(node.schema())
    if schema.name in _IN_PYTHON or schema.name in _ALSO_SIMULATED:
        return True
    # The others are TorchScript's own, for containers and numbers.
    dispatched = C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    return gives_tensors and (dispatched or "hacked_twin" in schema.overload_name)


def _line_of(node: Any) -> tuple[str, int, str]:
    for match in _SOURCE.finditer(node.sourceRange()):
        file, line, name = match.groups()[:3] if match[1] else match.groups()[3:]
        if is_user_file[file]:
            return file, int(line), name or "<TorchScript>"
    return "", 0, ""


@functools.cache
def _callback() -> Any:
    """A function whose graph is one node, which hands its input to `_run_node`."""

    def callback(inputs: Any) -> Any:
        return _run_node(inputs)

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.ignore(_run_node)
        return torch.jit.script(callback)


def _run_node(inputs: Any) -> Any:
    text, file, line, name, *values = inputs
    schema = _parsed(text)
    try:
        function, args, kwargs = _as_call(schema, values)
        caller = caller_at(file, line, name) if file else operator.call
        result = caller(function, *args, **kwargs)
    except BaseException as error:
        _error.value = error
        raise
    return (result,) if len(schema.returns) == 1 else tuple(result or ())


def _as_call(schema: Any, values: list[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    given = [
        (argument, _decoded(argument.name, value))
        for argument, value in zip(schema.arguments, values, strict=True)
    ]
    if function := _IN_PYTHON.get(schema.name):
        return function, values[:1], {a.name: value for a, value in given[1:] if value is not None}
    namespace, _, name = schema.name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name)
    args = [value for argument, value in given if not argument.kwarg_only]
    kwargs = {argument.name: value for argument, value in given if argument.kwarg_only}
    return getattr(packet, schema.overload_name or "default"), args, kwargs


def _decoded(name: str, value: Any) -> Any:
    """TorchScript holds these as numbers."""
    if type(value) is not int:
        return value
    if name == "dtype":
        return _dtype(value)
    return _MEMORY_FORMATS[value] if name == "memory_format" else value


@functools.cache
def _dtype(number: int) -> torch.dtype:
    with unseen():
        dtype: torch.dtype = torch.ops.aten.empty([0], dtype=number, device="meta").dtype
    return dtype


def install(patches: TorchPatches) -> None:
    patches.wrap(C.ScriptFunction, "__call__", _call_function)
    patches.wrap(C.ScriptMethod, "__call__", _call_method)
