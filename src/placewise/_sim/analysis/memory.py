"""What a program would hold on real GPUs, where the CPU's kernels hold something else."""

import threading
import weakref
from typing import Any

import torch

from placewise._sim.core.call import Call
from placewise._sim.core.events import Watcher
from placewise._sim.core.machine import Machine
from placewise._sim.core.placement import (
    HOST,
    PLAIN_TYPES,
    Placement,
    home_of,
    place,
    tag_of,
    tensors_in,
)
from placewise._sim.core.torch_private import C

from .live_storages import Ledger
from .output_size import least_bytes

# A smaller tensor is no danger to the host, and is charged for once it exists.
_LARGE = 16 << 20
SCORES = "placewise: attention"
_GROWING = frozenset({"resize_", "resize_as_", "set_"})


class _Thread(threading.local):
    """How to charge for the results of the operator or call that this thread is in."""

    hidden: "list[weakref.ref[Any]] | None" = None  # in fused attention: what CUDA never makes
    dropping = False
    weight: int | None = None
    late = False


class Footprint(Watcher):
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.clear()

    def clear(self) -> None:
        self.ledger = Ledger(self._machine)
        self.thread = _Thread()
        self.has_fused = False

    def calling(self, name: str, tensors: list[torch.Tensor]) -> None:
        """A tensor from an earlier simulation counts from its first use."""
        for tensor in tensors:
            home = home_of(tensor)
            tag = home._placewise
            if tag is None or tag.index == HOST or self.ledger.knows(home):
                continue
            if type(tensor) in PLAIN_TYPES and isinstance(home, torch.UntypedStorage):
                self.ledger.enter(home, tag.index)

    def allocating(self, size: int, index: int) -> None:
        if size >= _LARGE:
            self.ledger.require(size, index)

    def operating(self, call: Call, tensors: list[torch.Tensor]) -> None:
        thread = self.thread
        if thread.hidden is not None:
            return
        name = call.signature.name
        if thread.dropping and name == "empty_like":
            # `native_dropout` keeps a mask of bools, where the CPU keeps one of floats.
            thread.weight = tensors[0].numel()
            return
        if name == "add" or self.has_fused:
            node = C._current_autograd_node()
            if node is not None and self._adjust_backward(node, call, tensors):
                return
        size = least_bytes(call, tensors)
        if size >= _LARGE and not _is_meta(call, tensors):
            self.ledger.require(size, call.index)

    def _adjust_backward(self, node: Any, call: Call, tensors: list[torch.Tensor]) -> bool:
        if self.has_fused and (scores := node.metadata.get(SCORES)):
            shape = tuple(tensors[0].shape[-2:]) if tensors else ()
            if call.signature.name == "bmm":
                shape = tensors[0].shape[-2], tensors[1].shape[-1]
            if shape == scores:
                self.thread.weight = 0
                return True
        # The engine sums gradients in place, unless a dispatch mode is on (`can_accumulate_inplace`
        # in torch/csrc/autograd/input_buffer.cpp). So the sum is charged once the addends are gone.
        if call.signature.name == "add" and len(tensors) == 2 and not torch.is_grad_enabled():
            self.thread.late = True
            return True
        return False

    def operated(self, call: Call, result: Any) -> None:
        thread = self.thread
        if thread.late or thread.weight is not None:
            thread.weight, thread.late = None, False
        signature = call.signature
        if signature.outputs and (signature.outputs[0] != "self" or signature.name in _GROWING):
            for tensor in tensors_in([result]):
                if (tag := tag_of(tensor)) is not None:
                    place(tensor, tag)  # Its storage may have a new size.

    def placed(self, storage: torch.UntypedStorage, placement: Placement) -> None:
        thread = self.thread
        if thread.hidden is not None and placement.index != HOST and not self.ledger.knows(storage):
            thread.hidden.append(weakref.ref(storage))
            self.ledger.enter(storage, placement.index, weight=0)
        elif thread.late or thread.weight is not None:
            weight, late, thread.weight, thread.late = thread.weight, thread.late, None, False
            self.ledger.enter(storage, placement.index, weight, late)
        else:
            self.ledger.enter(storage, placement.index)


def _is_meta(call: Call, tensors: list[torch.Tensor]) -> bool:
    device = call.kwargs.get("device")
    return device.type == "meta" if device else any(tensor.is_meta for tensor in tensors)
