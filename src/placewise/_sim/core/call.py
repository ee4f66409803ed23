"""What a rule is given, and what it answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .placement import HOST, Placement, tag_of
from .schema import Signature


class Operand(NamedTuple):
    """One tensor of a call. For a list, `name` is the list's and `position` the place in it."""

    name: str
    tensor: torch.Tensor
    placement: Placement
    position: int | None = None

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.placement.index

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def on_gpu(self) -> bool:
        return self.placement.index != HOST

    @property
    def is_cpu_scalar(self) -> bool:
        return self.placement.index == HOST and self.tensor.dim() == 0


@dataclass(frozen=True)
class Refusal:
    """The device's error for a call, and what its note should show."""

    message: str
    operands: Sequence[Operand] = ()
    error: type[Exception] = RuntimeError
    fix: str = ""  # where the rule alone tells the way out
    misplaced: bool = True  # False where no move would mend the call
    rule: str = ""  # "race", "generator" or "numpy", which other code must tell apart


def operands_of(name: str, value: Any) -> list[Operand]:
    """The tensors in one argument whose device is known. The others agree with anything."""
    if isinstance(value, torch.Tensor):
        tag = tag_of(value)
        return [Operand(name, value, tag)] if tag and not tag.guessed else []
    if isinstance(value, tuple | list):
        return [
            operand._replace(position=position)
            for position, item in enumerate(value)
            for operand in operands_of(name, item)
        ]
    return []


def operand_of(name: str, value: Any) -> Operand | None:
    return next(iter(operands_of(name, value)), None)


class Call:
    """An aten operator with its arguments. `index` is the GPU on which it runs."""

    __slots__ = ("args", "index", "kwargs", "signature")

    def __init__(
        self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], index: int
    ) -> None:
        self.signature = signature
        self.args = args
        self.kwargs = kwargs
        self.index = index

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema; its default if left out, `None` if unknown."""
        signature = self.signature
        if name in signature.positions and (position := signature.positions[name]) < len(self.args):
            return self.args[position]
        return self.kwargs[name] if name in self.kwargs else signature.defaults.get(name)

    def operand(self, name: str) -> Operand | None:
        return operand_of(name, self[name])

    def operands(self, *names: str) -> list[Operand]:
        """Those named, or else all that the generated check compares, in its order."""
        return [
            o for name in names or self.signature.checked for o in operands_of(name, self[name])
        ]


Rule = Callable[[Call], Refusal | None]


def by_name(names: Iterable[str], args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a builtin, which has no signature. `names` are its positional ones."""
    return {**dict(zip(names, args, strict=False)), **kwargs}
