"""Backward. It runs in C++, so gradients get their devices where they come back to Python."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.autograd.graph import GradientEdge

from placewise._sim.core.call import Operand, Refusal, by_name, operand_of, operands_of
from placewise._sim.core.machine import OLDER_THAN_ITS_TAG, current, state
from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    Placement,
    device_at,
    first_gpu,
    guessing,
    home_of,
    legacy_type_name,
    place,
    placement_of,
    settle,
    surroundings,
    tag_of,
)
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches, wrapping
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import cpu_kernels, mode_stack
from placewise._sim.dispatch.dispatch_mode import exactly, suspended

from .saved_tensors import after_moves, arrival_at, nodes_below, refuse_mixed

# The built-in nodes whose gradients may come in on one device and go out on another.
_COPIES = ("ToCopyBackward0", "torch::autograd::CopyBackwards", "torch::autograd::CopySlices")

handles = Handlers()


def _carrying(original: Any, tensor: torch.Tensor, *args: Any) -> Any:
    """For the wrappers of `functionalize`, which have a storage of their own."""
    result = original(tensor, *args)
    with unseen():
        settle(result, placement_of(tensor))
    return result


def _placements(values: Any) -> list[Placement | None]:
    with unseen():
        return [placement_of(v) if isinstance(v, torch.Tensor) else None for v in values]


def _placement_of_end(end: Any, source: Placement | None) -> Placement | None:
    """Of a tensor, or of a `GradientEdge`, which knows its tensor only if that is a leaf."""
    tensor = getattr(end.node, "variable", None) if isinstance(end, GradientEdge) else end
    return _placements([tensor])[0] or (source and source.as_guess())


def _place_gradient(gradient: torch.Tensor, placement: Placement) -> None:
    """It is older than its tag, so neither a race nor a capture may take it for new."""
    storage, made = home_of(gradient), current().made
    if placement.index != HOST and isinstance(storage, torch.UntypedStorage):
        made[weakref.ref(storage, made.pop)] = OLDER_THAN_ITS_TAG
    place(gradient, placement.for_result())


def _delivered(gradient: Any, placement: Placement | None) -> Any:
    """A gradient from C++, on the device of its tensor."""
    if placement is None or not isinstance(gradient, torch.Tensor):
        return gradient
    with unseen():
        tag = tag_of(gradient)
        if tag is not None and not tag.guessed:
            if tag.index == placement.index:
                return gradient
            with suspended():
                gradient = gradient.clone()
        _place_gradient(gradient, placement)
    return gradient


def _check(prefix: str, position: int, gradient: Any, placement: Placement | None) -> None:
    """`validate_outputs` in torch/csrc/autograd/engine.cpp, which moves a 0-dim gradient."""
    if placement is None or placement.guessed or type(gradient) not in PLAIN_TYPES:
        return
    with unseen():
        given = operand_of("gradient", gradient)
        if given is None or given.index == placement.index or gradient.dim() == 0:
            return
    message = (
        f"{prefix}invalid gradient at index {position} - expected device {placement.device} but "
        f"got {given.device}"
    )
    refuse(Refusal(message, [given], fix=f"move the gradient to its tensor's {placement.device}"))


class _Engine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.run_backward = wrapping(engine.run_backward, _run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    names = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
    given = by_name(names, args, kwargs)
    wanted = given.get("inputs") or ()
    roots = [_placement_of_end(root, None) for root in given["tensors"]]
    for position, (gradient, root) in enumerate(zip(given["grad_tensors"], roots, strict=False)):
        _check("", position, gradient, root)
    inputs = [_placement_of_end(end, None) for end in wanted]
    with guessing(first_gpu(filter(None, [*roots, *inputs]))):  # A hook may have kept a gradient.
        seeds = _placements(given["grad_tensors"])
    source = first_gpu(filter(None, [*roots, *seeds, *inputs]))
    state.operations += source is not None
    current().backwards += source is not None
    watchers = current().watchers
    watched = watchers or cpu_kernels.backward_needs_exact_path(given["tensors"])
    watchers.backward_began()
    try:
        with (
            after_moves(given["tensors"], _delivered),
            mode_stack.seen(),
            exactly(source, judging=False) if watched else guessing(source),
        ):
            gradients = original(*args, **kwargs)
    finally:
        state.syncs += source is not None  # Some of its kernels wait, and they are not seen.
        watchers.backward_ended()
    if gradients is None or kwargs.get("accumulate_grad"):
        return gradients
    return tuple(map(_delivered, gradients, (_placement_of_end(end, source) for end in wanted)))


@handles("grad.__get__", "_grad.__get__")
def _get_grad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    gradient = func(*args)
    if gradient is not None:
        tag = tag_of(gradient)
        if tag is None or tag.guessed:
            _place_gradient(gradient, placement_of(args[0]))
    return gradient


@handles("grad.__set__", "_grad.__set__")
def _set_grad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """torch/csrc/autograd/python_variable.cpp."""
    if isinstance(args[1], torch.Tensor) and not (args[0].is_meta or args[1].is_meta):
        ends = zip(("self", "grad"), args, strict=True)
        tensor, gradient = (Operand(name, it, placement_of(it)) for name, it in ends)
        guessed = tensor.placement.guessed or gradient.placement.guessed
        if tensor.index != gradient.index and not guessed:
            if tensor.on_gpu and gradient.on_gpu:
                what, given, wanted = "located on device with index", gradient.index, tensor.index
            else:
                what, given, wanted = "with device type", gradient.device.type, tensor.device.type  # type: ignore[assignment]
            message = (
                f"attempting to assign a gradient {what} '{given}' to a tensor {what} '{wanted}'. "
                "Please ensure that the gradient and the tensor are on the same device"
            )
            refuse(Refusal(message, [tensor, gradient]))
    func(*args)


def _register_hook(original: Any, tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
    with unseen():
        # A leaf may be moved later, and a reference to it from its own hook would be a cycle.
        fixed = None if tensor.is_leaf else placement_of(tensor)
        identity = tensor._cdata

    def call(hook: Any, gradient: Any) -> Any:
        placement = fixed
        node = C._current_autograd_node()
        with unseen():
            if hasattr(node, "variable") and node.variable._cdata == identity:
                placement = arrival_at(node)
        gradient = _delivered(gradient, placement)
        result = hook(gradient)
        if placement is not None:
            _check_hook(hook, gradient, result, placement)
        return result

    return original(tensor, wrapping(hook, call))


def _on_node(original: Any, hooks: Any, hook: Callable[..., Any]) -> Any:
    """C++ asks `Function` to enter each hook of a node, and so each backward hook of a module."""

    def call(hook: Any, gradients: tuple[Any, ...], *received: Any) -> Any:
        results = hook(gradients, *received)
        node = C._current_autograd_node()
        returned = results if isinstance(results, tuple) else ()
        for gradient, result in zip(gradients, returned, strict=False):
            if isinstance(result, torch.Tensor) and result is not gradient:
                # What a custom function returns has been given its device.
                is_placed = received and hasattr(node, "_placewise")
                placement = _placements([gradient])[0] if is_placed else _gpu_of(node, result)
                _check_hook(hook, gradient, result, placement)
        return results

    is_own = str(getattr(hook, "__module__", "")).startswith("placewise._sim")
    return original(hooks, hook if is_own else wrapping(hook, call))


def _gpu_of(node: Any, result: torch.Tensor) -> Placement | None:
    """If a hook's `result` is suspect, the node's GPU, where its leaves leave no doubt of it."""
    with unseen():
        tag, guess = tag_of(result), surroundings.guess
        if tag is None or guess is None or tag.index == guess.index or not result.dim():
            return None
        below = nodes_below([node])
        if any(map(_may_move, below)):
            return None
        leaves = [placement_of(it.variable) for it in below if hasattr(it, "variable")]
    return first_gpu(leaves) if {leaf.index for leaf in leaves} == {guess.index} else None


def _may_move(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or node.name() in _COPIES


def _check_hook(hook: Any, gradient: Any, result: Any, placement: Placement | None) -> None:
    """`check_variable_result` in torch/csrc/autograd/custom_function.cpp.

    It lets a gradient on another GPU pass, and the next built-in formula does not.
    """
    with unseen():
        after = operand_of("result", result) if isinstance(result, torch.Tensor) else None
    if gradient is None or placement is None or placement.guessed or after is None:
        return
    before, node = Operand("gradient", gradient, placement), C._current_autograd_node()
    name = getattr(hook, "__name__", "<unknown>")
    if before.on_gpu != after.on_gpu:
        was, got = (legacy_type_name(o.tensor, o.on_gpu) for o in (before, after))
        message = f"hook '{name}' has changed the type of value (was {was} got {got})"
        fix = f"have the hook return a tensor on its gradient's {before.device}"
        refuse(Refusal(message, [after], fix=fix))
    elif before.index != after.index and result.dim() and not _takes_any_device(node):
        refuse_mixed(placement, after, f"have hook '{name}' return a tensor on {before.device}")


def _takes_any_device(node: Any) -> bool:
    return node is None or _may_move(node) or hasattr(node, "variable")


def _apply(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    inputs = _placements(args)
    result = original(cls, *args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    with unseen():
        source = first_gpu(filter(None, inputs))
        with guessing(source):  # for what a compiled extension returned
            ends = inputs, _placements(outputs)
        for output in outputs:
            node = output.grad_fn if isinstance(output, torch.Tensor) else None
            if getattr(node, "_forward_cls", None) is cls:
                node._placewise = ends  # type: ignore[union-attr]
                break
    return result


def _apply_backward(original: Any, node: Any, *gradients: Any) -> Any:
    if not hasattr(node, "_placewise") or any(isinstance(g, list) for g in gradients):
        return original(node, *gradients)
    inputs, outputs = node._placewise
    with guessing(first_gpu(filter(None, [*outputs, *inputs]))):
        results = original(node, *map(_delivered, gradients, outputs))
    returned = results if isinstance(results, tuple) else (results,)
    edges = [
        (gradient, placement if needed else None)
        for gradient, placement, needed in zip(
            returned, inputs, node.needs_input_grad, strict=False
        )
        if placement is not None
    ]
    for position, (gradient, placement) in enumerate(edges):
        _check(f"Function {type(node).__name__} returned an ", position, gradient, placement)
    # The engine would have moved a scalar, and would take a subclass from any device.
    moved = tuple(map(_delivered, returned, inputs)) + returned[len(inputs) :]
    return moved if isinstance(results, tuple) else moved[0]


def _group(original: Any, lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """Group by device for optimizers and clipping. torch's own cannot tell our devices apart."""
    groups = {}
    with unseen():
        for (device, dtype), (rows, positions) in original(lists, True).items():
            by_gpu: dict[int, list[int]] = {}
            for column, tensors in enumerate(zip(*filter(None, rows), strict=True)):
                by_gpu.setdefault(_index_of(tensors), []).append(column)
            for index, columns in by_gpu.items():
                groups[device if index == HOST else device_at(index), dtype] = (
                    [[row[column] for column in columns] if row else [] for row in rows],
                    [positions[column] for column in columns] if with_indices else [],
                )
    return groups


def _index_of(tensors: tuple[Any, ...]) -> int:
    """The device of the first. The others share it, but for floats on the CPU such as `step`."""
    index = placement_of(tensors[0]).index
    for tensor in tensors[1:]:
        if tensor is None or (placement := placement_of(tensor)).index == index:
            continue
        is_step = placement.index == HOST and tensor.dtype in (torch.float32, torch.float64)
        if not (is_step or placement.guessed):
            message = (
                "Tensors of the same index must be on the same device and the same dtype except "
                "`step` tensors that can be CPU and float32/64, and optimizer states that can be "
                "bfloat16 for mixed-precision training"
            )
            refuse(Refusal(message, operands_of("tensors", tensors)))
    return index


def install(patches: TorchPatches) -> None:
    patches.handle(handles)
    variable: Any = torch.autograd.Variable
    patches.set(variable, "_execution_engine", _Engine(variable._execution_engine))
    patches.wrap(torch.Tensor, "register_hook", _register_hook)
    patches.set(
        Function, "_register_hook", staticmethod(wrapping(Function._register_hook, _on_node))
    )
    for name in ("_wrap_functional_tensor", "_unwrap_functional_tensor"):
        patches.wrap(torch._functorch.eager_transforms, name, _carrying)
    apply = next(vars(base)["apply"] for base in Function.__mro__ if "apply" in vars(base))

    def bound_apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return apply.__get__(None, cls)(*args, **kwargs)

    bound_apply.__name__ = "apply"  # by which Dynamo knows it under another name
    patches.set(Function, "apply", classmethod(wrapping(bound_apply, _apply)))
    for name in ("apply", "apply_boxed"):
        if hasattr(BackwardCFunction, name):
            patches.wrap(BackwardCFunction, name, _apply_backward)
    patches.wrap(C, "_group_tensors_by_device_and_dtype", _group)
