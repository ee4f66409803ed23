"""What each type is to a traversal, decided once per type and with no import of its library."""

import argparse
import dataclasses
import enum
import functools
import types
from collections.abc import Mapping, MappingView, Sequence, Set
from weakref import WeakSet

import torch

from placewise._torch_private import pytree_node

from .containers import Layout, PytreeLayout, layout_of

# Values with nothing to move, by exact type.
_SCALARS = (str, bytes, int, float, complex, bool, type(None))
TENSORLESS = frozenset({*_SCALARS, range, type({}.keys()), torch.Size, torch.dtype, torch.device})
registered: WeakSet[type] = WeakSet()


class Category(enum.IntEnum):
    TENSOR = enum.auto()
    MODULE_OR_OPTIMIZER = enum.auto()
    CONTAINER = enum.auto()
    HAS_TO_METHOD = enum.auto()  # And is no container that we know.
    UNKNOWN = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Kind:
    category: Category
    layout: Layout | None = None  # None if the contents of instances cannot be read.


def kind_of(value: object) -> Kind:
    cls: type = type(value)
    kind = kind_of_type(cls)
    if kind.category is not Category.UNKNOWN:
        return kind
    # Asked each time, since a type may be registered with pytree after we first meet it.
    node = pytree_node(cls)
    if node is None:
        return kind
    if kind.layout is not None:
        # Unflattening runs a constructor, which a copy by attributes avoids.
        held = {id(attribute) for _, attribute in kind.layout.attributes(value)}
        if held and all(id(child) in held for child in node.flatten_fn(value)[0]):
            return Kind(Category.CONTAINER, kind.layout)
    return Kind(Category.CONTAINER, PytreeLayout(cls, node))


@functools.lru_cache(maxsize=1024)
def kind_of_type(cls: type) -> Kind:
    if issubclass(cls, torch.Tensor):
        return Kind(Category.TENSOR)
    if issubclass(cls, (torch.nn.Module, torch.optim.Optimizer)):
        return Kind(Category.MODULE_OR_OPTIMIZER)
    layout = layout_of(cls)
    if layout is not None and _is_container(cls):
        return Kind(Category.CONTAINER, layout)
    # NumPy-like quantities (astropy, pint) have a `to` that converts units.
    if callable(getattr(cls, "to", None)) and not hasattr(cls, "__array_ufunc__"):
        return Kind(Category.HAS_TO_METHOD, layout)
    return Kind(Category.UNKNOWN, layout)


def _is_container(cls: type) -> bool:
    return (
        issubclass(cls, (Mapping, MappingView, Sequence, Set))
        or issubclass(cls, (types.SimpleNamespace, argparse.Namespace))
        or dataclasses.is_dataclass(cls)
        or hasattr(cls, "__attrs_attrs__")
        or any(
            parent in registered
            or (parent.__name__ == "BaseModel" and parent.__module__.startswith("pydantic."))
            for parent in cls.__mro__
        )
    )
