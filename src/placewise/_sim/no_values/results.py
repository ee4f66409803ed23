"""The shapes, strides and dtypes of the results of an operator that is left out.

They come from torch's fake tensors, which is slow, so each answer is kept. Where values decide a
shape, the operator runs as if they gave the largest result.
"""

import enum
import functools
import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from placewise._sim.core.call import Call
from placewise._sim.core.placement import PLAIN_TYPES, guessing, tensors_in
from placewise._sim.core.stand_ins import Registry
from placewise._sim.core.torch_private import Operator

from .memory import MEDIUM, elements_in, is_large, mark_of

_MOST_KEPT = 1 << 14
# The kernel keeps `channels_last` in its first result, and torch 2.14's fake one does not.
_LAID_OUT_AS_INPUT = frozenset({"aten::native_group_norm"})


class Layout(NamedTuple):
    """A new tensor, as the arguments of `new_tensor`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    elements: int


class Given(NamedTuple):
    """One of the call's own tensors, returned. It has a `layout` if it must grow, as `out=` may."""

    position: int
    layout: Layout | None


class Results(NamedTuple):
    tree: Any  # the operator's result, with a `Layout` or a `Given` for each tensor
    large: tuple[bool, bool]  # on the CPU, and on a GPU
    medium: bool


class Lack(enum.Enum):
    """Why there are no `Results`."""

    VIEW = enum.auto()  # They share an input's memory, so the operator reads none of it.
    NUMBER = enum.auto()  # They are Python values, read from a tensor.
    SHAPE = enum.auto()  # Their shapes depend on values.
    KERNEL = enum.auto()  # The operator has no fake kernel.


_LACKS = {
    fake_tensor.DataDependentOutputException: Lack.NUMBER,
    fake_tensor.DynamicOutputShapeException: Lack.SHAPE,
    fake_tensor.UnsupportedOperatorException: Lack.KERNEL,
}
_kept: dict[Hashable, Results | Lack] = {}


def results_of(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], any_float: bool
) -> Results | Lack:
    """With `any_float`, the values of Python floats change no shape. Raises for a bad call."""
    key = op, _key(args, any_float), (kwargs and (*kwargs, _key(kwargs.values(), any_float))) or ()
    found = _kept.get(key)
    if found is None:
        if len(_kept) == _MOST_KEPT:
            _kept.clear()
        found = _kept[key] = _worked_out(op, args, kwargs)
    return found


def _key(values: Iterable[Any], any_float: bool) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES or issubclass(kind, torch.Tensor):
            key += value.shape, value.stride(), value.dtype
        elif kind is list or kind is tuple:
            key.append(_key(value, any_float))
        elif (kind is float and any_float) or kind is torch.Generator:
            key.append(kind)
        else:
            key += kind, value
    return tuple(key)


@functools.cache
def _fake_mode(thread: int) -> Any:
    """A mode notes that it is in a kernel, so threads cannot share one."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


def _worked_out(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Results | Lack:
    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")

    log = logging.getLogger(fake_tensor.__name__)  # It would repeat each error that it raises.
    log.addFilter(silence := lambda record: False)
    try:
        with guessing(None), _fake_mode(threading.get_ident()), torch.no_grad():
            args = tree_map_only(torch.Tensor, fake, list(args))
            kwargs = {name: tree_map_only(torch.Tensor, fake, it) for name, it in kwargs.items()}
            given = tensors_in((*args, *kwargs.values()))
            shapes = [tensor.shape for tensor in given]
            result = op(*args, **kwargs)
            if op.name() in _LAID_OUT_AS_INPUT:
                result = (torch.empty_like(args[0], dtype=result[0].dtype), *result[1:])
    except tuple(_LACKS) as error:
        return _LACKS[type(error)]
    finally:
        log.removeFilter(silence)
    return _described(result, given, shapes)


def _described(result: Any, given: list[torch.Tensor], shapes: list[torch.Size]) -> Results | Lack:
    positions = {id(tensor): position for position, tensor in enumerate(given)}
    memory = {tensor.untyped_storage()._cdata for tensor in given}
    made = [tensor for tensor in tensors_in([result]) if id(tensor) not in positions]
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in made):
        return Lack.KERNEL
    if any(tensor.untyped_storage()._cdata in memory for tensor in made):
        return Lack.VIEW
    layouts: list[Layout] = []

    def leaf(tensor: torch.Tensor) -> Layout | Given:
        position = positions.get(id(tensor))
        if position is not None and tensor.shape == shapes[position]:
            return Given(position, None)
        shape, strides = tuple(tensor.shape), tensor.stride()
        layouts.append(Layout(shape, strides, tensor.dtype, elements_in(shape, strides)))
        return layouts[-1] if position is None else Given(position, layouts[-1])

    tree = tree_map_only(torch.Tensor, leaf, result)
    on_cpu, on_gpu = (
        any(is_large(it.elements, it.dtype, gpu) for it in layouts) for gpu in (False, True)
    )
    medium = any(it.elements >= MEDIUM and it.dtype.is_floating_point for it in layouts)
    return Results(tree, (on_cpu, on_gpu), medium)


# Upper bounds. Each runs under the dispatch mode, which leaves large results without values.

UPPER_BOUNDS = Registry[Callable[[Call], Any]]()
# These are exact if their mask or their lengths are known, and are listed by what reads those.
OFTEN_EXACT = frozenset({"index", "masked_select", "_ctc_loss", "_ctc_loss_backward"})


def _all_positions(shape: torch.Size) -> torch.Tensor:
    """What `nonzero` gives if no element is zero."""
    ranges = [torch.arange(size) for size in shape]
    if not ranges:
        return torch.empty(1, 0, dtype=torch.int64)
    return torch.stack([grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij")]).t()


@UPPER_BOUNDS("nonzero")
def _nonzero(call: Call) -> Any:
    tensor = call["self"]
    unknown = mark_of(tensor.untyped_storage())
    if unknown and unknown.share:
        count = math.ceil(tensor.numel() * unknown.share)
        return torch.zeros(tensor.dim(), count, dtype=torch.int64).t()
    return _all_positions(tensor.shape)


@UPPER_BOUNDS("masked_select")
def _masked_select(call: Call) -> Any:
    values, mask = torch.broadcast_tensors(call["self"], call["mask"])
    return torch.ops.aten.index(values.reshape(-1), [mask.reshape(-1)])


@UPPER_BOUNDS("index")
def _index(call: Call) -> Any:
    indices: list[torch.Tensor | None] = []
    for index in call["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            indices += index.nonzero().unbind(1)
        else:
            indices.append(index)
    return torch.ops.aten.index(call["self"], indices)


@UPPER_BOUNDS("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
def _unique(call: Call) -> Any:
    """No two are alike. Integers count from 0, so that a loop over them visits each once."""
    tensor, dim = call["self"], call["dim"]
    count = tensor.numel() if dim is None else tensor.shape[dim]
    positions = torch.arange(count)
    values = positions.to(tensor.dtype, copy=True) if dim is None else tensor.clone()
    inverse = positions.view(tensor.shape) if dim is None else positions
    results = (
        values,
        inverse if call["return_inverse"] else positions.new_empty(0),
        positions.new_ones(count if call["return_counts"] else 0),
    )
    return results[: len(call.signature.operator._schema.returns)]


@UPPER_BOUNDS("bincount")
def _bincount(call: Call) -> Any:
    """The largest element has no bound, and stands for 0. The counts are spread evenly."""
    bins, weights = max(call["minlength"], 1), call["weights"]
    counts = torch.bincount(torch.arange(call["self"].numel()) % bins, minlength=bins)
    if weights is None:
        return counts
    return counts.to(torch.float32 if weights.dtype == torch.float32 else torch.float64)


@UPPER_BOUNDS("_ctc_loss")
def _ctc_loss(call: Call) -> Any:
    """ATen/native/LossCTC.cpp. Its lengths are known, but torch has no fake kernel for it."""
    scores = call["log_probs"]
    steps, batch, _ = scores.shape
    longest = int(max(call["target_lengths"], default=0))
    return scores.new_ones(batch), scores.new_ones(batch, steps, 2 * longest + 1)


@UPPER_BOUNDS("_ctc_loss_backward")
def _ctc_loss_backward(call: Call) -> Any:
    return call["log_probs"].new_ones(call["log_probs"].shape)
