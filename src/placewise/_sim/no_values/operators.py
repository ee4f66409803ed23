"""Running one operator: for real if it is small, and else by making results without values."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.call import Call
from placewise._sim.core.machine import current, not_simulated
from placewise._sim.core.placement import HOST, home_of, is_dense, surroundings, tensors_in
from placewise._sim.core.schema import Signature, signature_of
from placewise._sim.core.torch_private import C, Operator, has_kernel, undispatched

from . import memory, reads
from .memory import EVEN, HELD, Unknown, mark, mark_of
from .results import UPPER_BOUNDS, Given, Lack, Layout, Results, results_of

# These change which memory a tensor has, or ask about it, and touch none.
_LEAVE_VALUES = frozenset(
    """
    set_ lift_fresh _unsafe_view unsafe_split unsafe_split_with_sizes record_stream is_pinned
    is_same_size is_set_to _fused_sdp_choice
    """.split()
)
_READ_NO_VALUES = frozenset("zeros_like ones_like full_like new_zeros new_ones new_full".split())
_REPLACE_ALL = frozenset({"copy_", "fill_", "zero_"})
_KEEP_TRUTH = frozenset("all any _is_all_true _is_any_true clone _to_copy copy_ cat stack".split())
# Written to, though their schemas do not say so.
_ALSO_WRITTEN = {"native_batch_norm": ("running_mean", "running_var")}
# The CPU's kernels check that these have one dtype, and the fake ones do not.
_ONE_DTYPE = frozenset("mm addmm bmm baddbmm addbmm mv addmv dot vdot".split())
# Their last result holds positions along a dimension.
_CHOOSING = frozenset("topk sort argmax argmin max min multinomial".split())
_MOST_CHOICES = 1 << 22
# Floats that these make from even choices are counts or masks. Any others are a model's values.
_COUNTING = frozenset("_to_copy clone scatter scatter_ histc cumsum".split())


class Traits(NamedTuple):
    signature: Signature
    by_parts: bool  # Autograd would have taken it apart, and is behind us.
    reads_nothing: bool
    collective: bool  # Its kernel makes tensors and copies them.
    written: tuple[str, ...]
    pointwise: bool
    any_float: bool


@functools.cache
def traits_of(op: Operator) -> Traits:
    signature = signature_of(op)
    name, pointwise = signature.name, torch.Tag.pointwise in op.tags
    changes_view = torch.Tag.inplace_view in op.tags and not name.startswith("resize_")
    return Traits(
        signature,
        by_parts=signature.implicit and not has_kernel(op, "CPU"),
        reads_nothing=op.is_view
        or changes_view
        or name in _LEAVE_VALUES
        or signature.namespace in ("prim", "profiler"),
        collective="c10d" in signature.namespace or signature.namespace == "_dtensor",
        written=(*signature.outputs, *_ALSO_WRITTEN.get(name, ())),
        pointwise=pointwise,
        any_float=pointwise or name.startswith(("_foreach_", "_fused_")) or name.endswith("_"),
    )


class Operation(Call):
    """A call that reads or writes values. Run it below the dispatch mode."""

    __slots__ = ("is_sparse", "marks", "name", "tensors", "traits")

    def __init__(self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.signature, self.args, self.kwargs = traits.signature, args, kwargs
        self.traits, self.name, self.is_sparse = traits, traits.signature.name, False
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        try:
            marks = [mark_of(tensor.untyped_storage()) for tensor in self.tensors]
        except RuntimeError:
            marks, self.is_sparse = [mark_of(home_of(tensor)) for tensor in self.tensors], True
        self.marks = [None] * len(marks) if self.name in _READ_NO_VALUES else marks

    def run(self) -> Any:
        """The result, or `Lack.SHAPE` if it needs an upper bound."""
        name, marks = self.name, self.marks
        unknown = any(marks)
        absent = unknown and any(it is not None and not it.held for it in marks)
        if self.is_sparse or not (absent or self._has_fake_twin()):
            return self._computed()  # A sparse tensor's values come from zeros if need be.
        op = self.signature.operator
        try:
            results = results_of(op, self.args, self.kwargs, self.traits.any_float)
        except Exception:
            if absent:
                raise
            results = Lack.KERNEL  # The CPU's kernel has the last word, and the usual error.
        if isinstance(results, Lack):
            if results is Lack.VIEW or not unknown:
                return op(*self.args, **self.kwargs)
            return self._lacking(results, absent and not all([*map(memory.hold, self.tensors)]))
        chooses = unknown and name in _CHOOSING and self.tensors[0].is_floating_point()
        if chooses and marks[0] is not EVEN:
            return self._with_even_choices(self.left_out(results.tree))
        guess = surroundings.guess
        is_large = results.large[guess is not None and guess.index != HOST]
        is_large |= unknown and results.medium
        if absent or (is_large and not (name in _COUNTING and unknown and self._is_even())):
            return self.left_out(results.tree)
        try:
            return self._computed()
        except (RuntimeError, IndexError):
            if not unknown:
                raise
        return self.left_out(results.tree)  # Stand-ins may be at fault.

    def _is_even(self) -> bool:
        return all(it is None or it is EVEN for it in self.marks)

    def _has_fake_twin(self) -> bool:
        name, device = self.name, self.kwargs.get("device")
        if device is not None and device.type != "cpu":
            return False
        leaves_meta = device is not None and (name.endswith("_like") or name.startswith("new_"))
        return not any(
            (t.is_meta and not leaves_meta) or t.is_nested or t.is_quantized for t in self.tensors
        )

    def _written(self) -> list[torch.Tensor]:
        return tensors_in(map(self.__getitem__, self.traits.written))

    def _computed(self) -> Any:
        result = self.signature.operator(*self.args, **self.kwargs)
        if not any(self.marks):
            return result
        if self.name in _REPLACE_ALL and not any(self.marks[1:]) and is_dense(self.args[0]):
            if self.args[0].nbytes == (storage := home_of(self.args[0])).nbytes():
                mark(storage, None)
            return result
        even = self._is_even()
        for tensor in tensors_in([result]) + self._written():
            if (old := mark_of(home := home_of(tensor))) is None or old is EVEN:
                stays_even = even and (self.name in _COUNTING or not tensor.is_floating_point())
                mark(home, EVEN if stays_even else HELD)
        return result

    def _lacking(self, lack: Lack, absent: bool) -> Any:
        """Some of its values are unknown, and fake tensors do not tell its results."""
        if lack is Lack.SHAPE:
            deciding = tensors_in([self["mask"], self["indices"]]) or self.tensors[:1]
            masks = [t for t in deciding if t.dtype in (torch.bool, torch.uint8)] or deciding
            deciding_marks = {mark_of(home_of(tensor)) for tensor in masks} - {None}
            if absent or deciding_marks - {EVEN}:
                return Lack.SHAPE
            if deciding_marks:
                current().part(UnknownReads).count("shared evenly")
        elif lack is Lack.NUMBER:
            if not absent:
                return reads.number(self.signature.operator(*self.args, **self.kwargs))
            is_item = self.name == "_local_scalar_dense"  # `equal` and `allclose` are the others.
            return reads.number(_miniature(self.tensors[0]).item() if is_item else True)
        elif absent and self.name in UPPER_BOUNDS:
            return Lack.SHAPE
        elif absent and not (self.signature.namespace == "aten" and "sparse" in self.name):
            advice = "Give it a fake kernel with torch.library.register_fake, or run with values."
            raise not_simulated(f"{self.signature.operator} on a tensor without values", advice)
        return self._computed()

    def left_out(self, tree: Any) -> Any:
        name, tensors, marks, truth = self.name, self.tensors, self.marks, False
        if name in _ONE_DTYPE and len({tensor.dtype for tensor in tensors}) > 1:
            self.signature.operator(*map(_miniature, self.args), **self.kwargs)
        elif name in _KEEP_TRUTH:
            truth = bool(_miniature(tensors[name == "copy_"]))
        elif self.traits.pointwise and type(tree) is Layout and tree.dtype == torch.bool:
            # So that `isfinite` holds for stand-ins, and `isnan` does not.
            truth = bool(self.signature.operator(*map(_miniature, self.args), **self.kwargs))
        result = _built(tree, tensors, truth)
        for tensor in self._written() if self.traits.written else ():
            memory.overwritten(tensor, truth)
        # How much of a large mask is set, if it is made from even choices, as by `one_hot`.
        share = marks[0].share if name in ("_to_copy", "clone") and marks[0] else None
        if name in ("scatter", "scatter_") and marks[1] is EVEN:
            share = tensors[1].numel() / tensors[0].numel()
        if share and result.numel() >= memory.LARGE:
            mark(result.untyped_storage(), Unknown(held=False, even=True, share=share))
        return result

    def _with_even_choices(self, result: Any) -> Any:
        indices, scores = tensors_in([result])[-1], self["self"]
        dim = -1 if self.name == "multinomial" else self["dim"]
        if dim is not None and scores.dim() and 0 < indices.numel() <= _MOST_CHOICES:
            along = dim if indices.dim() == scores.dim() else 0
            memory.spread_evenly(indices, scores.size(dim), along)
        return result


def left_out(op: Operator, args: Sequence[Any]) -> Any:
    """For an extension's kernel, which no dispatch mode sees. It must have a fake kernel."""
    results = results_of(op, args, {}, any_float=True)
    assert isinstance(results, Results)
    with undispatched():
        return Operation(traits_of(op), args, {}).left_out(results.tree)


def _miniature(value: Any) -> Any:
    """An argument with one element, which stands for all of its own."""
    if not isinstance(value, torch.Tensor):
        return value
    unknown, shape = mark_of(value.untyped_storage()), (1,) * value.dim()
    if value.numel() and (unknown is None or unknown.held):
        return value.as_strided(shape, shape).clone()
    stand_in = memory.stand_in(value.dtype, unknown is not None and unknown.truth)
    return torch.full(shape, stand_in, dtype=value.dtype, device="cpu")


def _built(tree: Any, tensors: list[torch.Tensor], truth: bool) -> Any:
    kind = type(tree)
    if kind is Layout:
        return memory.new_tensor(tree.shape, tree.strides, tree.dtype, tree.elements, truth)
    if kind is Given:
        tensor = tensors[tree.position]
        if tree.layout is not None:
            C.TensorBase.set_(tensor, _built(tree.layout, tensors, truth))
        return tensor
    if issubclass(kind, tuple | list):
        items = [_built(item, tensors, truth) for item in tree]
        return items if kind is list else tuple(items)
    return tree
