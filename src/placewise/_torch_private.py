"""Every use that the library makes of torch's private API. Each has a test of its own."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_Function = TypeVar("_Function", bound=Callable[..., Any])


def pytree_node(cls: type) -> _pytree.NodeDef | None:
    """How torch's pytree flattens and unflattens this class, if it is registered."""
    return _pytree.SUPPORTED_NODES.get(cls)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of dynamo (seconds)."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(function: _Function) -> _Function:
    """`function`, safe from a `torch.compile` further up the stack, with no import of dynamo."""
    return cast(_Function, _disabled(function)) if "torch._dynamo" in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function)


def parameters_of(module: torch.nn.Module) -> Any:
    """The live table of the module's own parameters."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> Any:
    """The live table of the module's own buffers."""
    return module._buffers


def converts_itself(module: torch.nn.Module) -> bool:
    """Whether the module has more to do when it moves, as RNNs and torchmetrics' metrics have."""
    overridden = type(module)._apply is not torch.nn.Module._apply
    return overridden and not isinstance(module, torch.jit.ScriptModule)


def convert_module(
    module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    module._apply(convert)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor keeps its values in other tensors, which are its attributes."""
    return bool(is_traceable_wrapper_subclass(tensor))


def accepts_data(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether `tensor.data = values` works."""
    return torch._has_compatible_shallow_copy_type(tensor, values) and not is_wrapper(values)


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange the values, gradients and autograd state behind two Python objects.

    Unlike `torch.utils.swap_tensors`, this leaves a gradient accumulator that DDP holds in working
    order. The class, attributes and Python hooks of `tensor` stay with it.
    """
    # Autocast's cache has weak references to parameters, and those forbid a swap.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(tensor, other)
    if is_wrapper(tensor) and is_wrapper(other):
        mine, theirs = vars(tensor), vars(other)
        tensor.__dict__, other.__dict__ = {**mine, **theirs}, {**theirs, **mine}
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)  # The setter attaches them to the new contents.
