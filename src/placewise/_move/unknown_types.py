"""The warning for objects that hold tensors and whose type `to_device` does not know."""

import gc
import sys
import types
import warnings
from weakref import WeakSet

import torch

from placewise._tree.classify import TENSORLESS
from placewise._tree.containers import CODE
from placewise._tree.walk import Node

_warned: WeakSet[type] = WeakSet()


def warn_if_it_holds_tensors(node: Node) -> None:
    cls = type(node.value)
    if cls in _warned or not _holds_tensors(node.value):
        return
    _warned.add(cls)
    advice = (
        f"Call placewise.register({cls.__name__}) to have its attributes moved."
        if node.kind.layout is not None
        else "Put them in a list, a dict or a class given to placewise.register."
    )
    warnings.warn(
        f"to_device left {node.path()} alone, though it holds tensors: it does not look inside "
        f"{cls.__module__}.{cls.__qualname__}. {advice}",
        stacklevel=_caller_level(),
    )


def _holds_tensors(root: object) -> bool:
    """Follows the garbage collector's references, which reach where attributes do not."""
    numpy = sys.modules.get("numpy")
    seen: dict[int, object] = {}
    stack = [root]
    while stack:
        value = stack.pop()
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            return True
        if cls in TENSORLESS or id(value) in seen or issubclass(cls, (*CODE, types.FrameType)):
            continue
        seen[id(value)] = value
        stack += gc.get_referents(value)
        if numpy is not None and isinstance(value, numpy.ndarray) and value.dtype == object:
            stack += list(value.flat)
    return False


def _caller_level() -> int:
    """The `stacklevel`, for our caller, of the nearest frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("placewise."):
        frame, level = frame.f_back, level + 1
    return level
