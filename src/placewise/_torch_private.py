"""Every use that the library makes of torch's private API. Each has a test of its own."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A module's tables of tensors: those that `Module.to` moves, and the attributes that it leaves.
REGISTERED, PLAIN = ("_parameters", "_buffers"), ("__dict__",)


def pytree_node(cls: type) -> _pytree.NodeDef | None:
    """How torch's pytree flattens and unflattens this class, if it is registered."""
    return _pytree.SUPPORTED_NODES.get(cls)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of dynamo (seconds)."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_disabled = functools.cache(torch.compiler.disable)


def uncompiled(function: _Function) -> _Function:
    """`function`, safe from a `torch.compile` further up the stack, with no import of dynamo."""
    return cast(_Function, _disabled(function)) if "torch._dynamo" in sys.modules else function


def module_tensors(
    root: torch.nn.Module, tables: tuple[str, ...], path: str = ""
) -> Iterator[tuple[Any, str, torch.Tensor, str, bool]]:
    """Each tensor in these tables of `root` and its submodules, as the fields of a `Slot`."""
    for prefix, module in root.named_modules(prefix=path):
        parameters = module._parameters
        for which in tables:
            table = getattr(module, which)
            for name, value in table.items():
                # Pruning, spectral_norm and weight_norm remake a plain attribute in each forward.
                if isinstance(value, torch.Tensor) and not (
                    which in PLAIN and (f"{name}_orig" in parameters or f"{name}_v" in parameters)
                ):
                    yield table, name, value, f"{prefix}.{name}", which == "_parameters"


def overrides_apply(module: torch.nn.Module) -> bool:
    """Whether the module has more to do when it moves, as RNNs and torchmetrics' metrics have."""
    overridden = type(module)._apply is not torch.nn.Module._apply
    return overridden and not isinstance(module, torch.jit.ScriptModule)


def call_apply(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    module._apply(convert)


def has_inner_tensors(tensor: torch.Tensor) -> bool:
    """Whether the tensor keeps its values in other tensors, which are its attributes."""
    return bool(is_traceable_wrapper_subclass(tensor))


def accepts_data(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether `tensor.data = values` works."""
    return torch._has_compatible_shallow_copy_type(tensor, values) and not has_inner_tensors(values)


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange the values, gradients and autograd state behind two Python objects.

    Unlike `torch.utils.swap_tensors`, this leaves a gradient accumulator that DDP holds in working
    order. The class, attributes and Python hooks of `tensor` stay with it.
    """
    # Autocast's cache has weak references to parameters, and those forbid a swap.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(tensor, other)
    if has_inner_tensors(tensor) and has_inner_tensors(other):
        mine, theirs = vars(tensor), vars(other)
        tensor.__dict__, other.__dict__ = {**mine, **theirs}, {**theirs, **mine}
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)  # The setter attaches them to the new contents.
