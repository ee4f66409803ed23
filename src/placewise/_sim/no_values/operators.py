"""The dispatch mode that leaves kernels out. It is the last before them, in every thread.

An operator runs for real if it is small. Otherwise its results are made without values.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.call import Call
from placewise._sim.core.machine import current, not_simulated, state
from placewise._sim.core.placement import (
    HOST,
    home_of,
    is_dense,
    is_wrapper,
    surroundings,
    tensors_in,
)
from placewise._sim.core.schema import Signature, signature_of
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import (
    C,
    Operator,
    dispatch_depth,
    dispatch_mode_at,
    faking,
    has_kernel,
    pop_dispatch_mode,
    push_dispatch_mode,
    resolve_lazy_views,
    undispatched,
    unseen,
)
from placewise._sim.dispatch import mode_stack

from . import memory, ranks, reads
from .memory import EVEN, HELD, Unknown, mark, mark_of
from .results import OFTEN_EXACT, UPPER_BOUNDS, Given, Lack, Layout, Results, results_of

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
def _traits_of(op: Operator) -> Traits:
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


class _Operation(Call):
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
                return self._at_upper_bound()
            if deciding_marks:
                current().part(UnknownReads).count("shared evenly")
        elif lack is Lack.NUMBER:
            if not absent:
                return reads.number(self.signature.operator(*self.args, **self.kwargs))
            is_item = self.name == "_local_scalar_dense"  # `equal` and `allclose` are the others.
            return reads.number(_miniature(self.tensors[0]).item() if is_item else True)
        elif absent and self.name in UPPER_BOUNDS:
            return self._at_upper_bound()
        elif absent and not (self.signature.namespace == "aten" and "sparse" in self.name):
            advice = "Give it a fake kernel with torch.library.register_fake, or run with values."
            raise not_simulated(f"{self.signature.operator} on a tensor without values", advice)
        return self._computed()

    def _at_upper_bound(self) -> Any:
        bound = UPPER_BOUNDS.get(self.name)
        if bound is None or self.signature.outputs:
            what = f"{self.signature.operator} on unknown values, which decide its result's shape"
            raise not_simulated(what, "Give the size, where it takes one, or run with values.")
        if self.name not in OFTEN_EXACT:
            is_even = self.name == "nonzero" and self.marks[0] and self.marks[0].share
            current().part(UnknownReads).count("shared evenly" if is_even else "largest shape")
        with _again():
            result = bound(self)
        for tensor in tensors_in([result]):
            memory.overwritten(tensor)
        return result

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
        return _Operation(_traits_of(op), args, {}).left_out(results.tree)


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


class _NoValues(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        machine = state.machine
        if machine is None or machine.options.values or faking():
            return op(*args, **kwargs)
        if types and any(map(is_wrapper, tensors_in((*args, *kwargs.values())))):
            return NotImplemented
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        resolve_lazy_views()
        traits = _traits_of(op)
        with unseen():
            if traits.by_parts and not any(t.is_nested for t in tensors_in(args)):
                with _again():
                    return op._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if traits.reads_nothing:
                return op._op(*args, **kwargs)
            if traits.collective:
                return _collective(traits, args, kwargs)
            return _Operation(traits, args, kwargs).run()


# Set here, since torch wraps one found in the class body in a guard that imports `torch._dynamo`.
_NoValues.__torch_dispatch__ = _NoValues.dispatch  # type: ignore[method-assign,assignment]
_mode = _NoValues()


@contextmanager
def _again() -> Iterator[None]:
    """Let the mode see what its own handler calls."""
    push_dispatch_mode(_mode)
    try:
        yield
    finally:
        pop_dispatch_mode()


def _collective(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    op = traits.signature.operator
    keys = C.DispatchKeySet(C.DispatchKey.CPU)
    if has_kernel(op, "BackendSelect"):  # The simulated back end chooses there.
        keys = keys.add(C.DispatchKey.BackendSelect)
    with _again():
        result = op.redispatch(keys, *args, **kwargs)
    # The operators of c10d write to their first argument, and the functional ones return.
    in_place = traits.signature.namespace == "c10d"
    outputs = tensors_in([args[0] if in_place else result])
    alone = current().options.ranks is not None
    lacks_terms = alone and "reduce" in traits.signature.name
    if lacks_terms or any(memory.mark_of(home_of(tensor)) for tensor in tensors_in(args)):
        for tensor in outputs:
            memory.overwritten(tensor)
    if alone and in_place and type(result) is tuple:
        return result[0], ranks.finished(outputs)
    return result


def _stack() -> list[Any]:
    modes = (dispatch_mode_at(level) for level in range(dispatch_depth()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]  # torch's own go apart.


def _restack(with_ours: bool) -> None:
    others = [mode for mode in _stack() if mode is not _mode]
    for _ in _stack():
        pop_dispatch_mode()
    for mode in [_mode, *others] if with_ours else others:
        push_dispatch_mode(mode)


def is_installed() -> bool:
    return _restack in mode_stack.followers


def install(patches: TorchPatches) -> None:
    def undo() -> None:
        mode_stack.followers[:] = [it for it in mode_stack.followers if it is not _restack]
        _restack(with_ours=False)

    patches.on_undo(undo)
    mode_stack.followers.append(_restack)
    _restack(with_ours=True)
