"""What a part of the simulator can be told about the running program."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .call import Call
from .placement import Placement


class Copy(NamedTuple):
    """`written` and `read` are its two ends, where they are dense tensors that are at hand."""

    size: int  # in bytes
    source: int  # a GPU's index, or -1 for the CPU
    target: int
    non_blocking: bool
    written: torch.Tensor | None = None
    read: torch.Tensor | None = None


class Launch(NamedTuple):
    """A kernel that is no operator, such as Triton's, on the current stream of GPU `index`.

    It may touch any part of its tensors. `run` runs it again, on other tensors in their places.
    """

    name: str
    index: int  # type: ignore[assignment]
    reads: Sequence[torch.Tensor]
    writes: Sequence[torch.Tensor]
    run: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object]


class Watcher:
    """While a machine has a watcher, GPU calls other than views and `_foreach_` ones take the
    exact path, backward too.
    """

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        """The program calls a torch function that may read these tensors, on any device."""

    def needs_operators(self, tensors: list[torch.Tensor]) -> bool:
        """Whether a `_foreach_` call, or a CPU call, on these must take the exact path too."""
        return False

    def operating(self, call: Call, tensors: list[torch.Tensor]) -> None:
        """An aten operator has passed its checks, and is about to run on a GPU."""

    def operated(self, call: Call, result: Any) -> None:
        """An aten operator ran on a GPU, or between devices, and its results are placed."""

    def operating_on_host(self, call: Call) -> None:
        """An aten operator on the exact path is about to run on the CPU."""

    def launching(self, launch: Launch) -> None:
        """A kernel that is no operator is about to run."""

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        """A storage was given a device or a new size."""

    def stream_recorded(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        """The program called `tensor.record_stream(stream)`."""

    def copied(self, copy: Copy) -> None:
        """Data went between devices other than through an operator that `operated` tells of."""

    def waited(self, what: str, index: int, flagged: bool) -> None:
        """The host waited for a GPU's current stream, outside any operator.

        `flagged`: sync debug mode sees it.
        """

    def chose(self, what: str) -> None:
        """A strict run took another way than the CPU's, where a GPU's result is not defined."""

    def exported(self, tensor: torch.Tensor, array: Any) -> Any:
        """A CPU tensor is handed to NumPy. Give the array that the program is to get."""
        return array

    def backward_began(self) -> None:
        """This thread hands over to autograd's engine."""

    def backward_ended(self) -> None:
        """The engine has returned, or raised."""


class Watchers(tuple[Watcher, ...], Watcher):
    """Tells each of them that has a method of its own for an event."""

    def __init__(self, _: Iterable[Watcher] = ()) -> None:
        for event in _EVENTS:
            own = (it for it in self if getattr(type(it), event) is not getattr(Watcher, event))
            if methods := [getattr(watcher, event) for watcher in own]:
                setattr(self, event, methods[0] if len(methods) == 1 else partial(_tell, methods))

    def exported(self, tensor: torch.Tensor, array: Any) -> Any:
        for watcher in self:
            array = watcher.exported(tensor, array)
        return array


_EVENTS = [name for name in vars(Watcher) if name[0] != "_" and name not in vars(Watchers)]


def _tell(methods: list[Callable[..., Any]], *args: Any, **kwargs: Any) -> bool:
    """Only `needs_operators` has an answer, and one yes is enough."""
    for method in methods:  # noqa: SIM110, a generator is slower
        if method(*args, **kwargs):
            return True
    return False
