"""What a part of the simulator can be told about the running program."""

from typing import Any, NamedTuple

import torch

from .call import Call
from .placement import Placement


class Copy(NamedTuple):
    size: int  # in bytes
    source: int  # a GPU's index, or -1 for the CPU
    target: int
    non_blocking: bool
    result: Any  # the tensor or storage that was written, if one is at hand


class Watcher:
    """While a machine has a watcher, GPU calls other than views and `_foreach_` ones take the
    exact path, backward too.
    """

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        """The program calls a torch function that may read these tensors, on any device."""

    def operating(self, call: Call, tensors: list[torch.Tensor]) -> None:
        """An aten operator has passed its checks, and is about to run on a GPU."""

    def operated(self, call: Call, result: Any) -> None:
        """An aten operator ran on a GPU, or between devices, and its results are placed."""

    def allocating(self, size: int, index: int) -> None:
        """A GPU is about to be asked for this many bytes, outside any operator."""

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        """A storage was given a device or a new size."""

    def copied(self, copy: Copy) -> None:
        """Data went between devices other than through an operator that `operated` tells of."""

    def waited(self, what: str, index: int, flagged: bool) -> None:
        """The host waited for a GPU outside any operator. `flagged`: sync debug mode sees it."""


class Watchers(tuple[Watcher, ...]):
    """Tells each of them."""

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        for watcher in self:
            watcher.calling(name, tensors)

    def operating(self, call: Call, tensors: list[torch.Tensor]) -> None:
        for watcher in self:
            watcher.operating(call, tensors)

    def operated(self, call: Call, result: Any) -> None:
        for watcher in self:
            watcher.operated(call, result)

    def allocating(self, size: int, index: int) -> None:
        for watcher in self:
            watcher.allocating(size, index)

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        for watcher in self:
            watcher.placed(storage, placement)

    def copied(self, copy: Copy) -> None:
        for watcher in self:
            watcher.copied(copy)

    def waited(self, what: str, index: int, flagged: bool) -> None:
        for watcher in self:
            watcher.waited(what, index, flagged)
