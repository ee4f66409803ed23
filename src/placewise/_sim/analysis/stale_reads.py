"""Reads of a `non_blocking` copy to the CPU before anything has waited for it."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from placewise._sim.core.events import Copy
from placewise._sim.core.frames import Line, described, user_line, user_stack
from placewise._sim.core.placement import HOST, home_of, placement_of
from placewise._sim.core.torch_private import C
from placewise._sim.report import wording
from placewise._sim.report.entries import STALE_READ, Entry, Error

# Beside views, these read no value on the host. A move back to a GPU is in the stream's order.
_NO_READ = frozenset(
    "to type __getitem__ __setitem__ detach_ squeeze_ unsqueeze_ fill_ zero_ register_hook".split()
)
_CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}


class _Pending(NamedTuple):
    gpu: int
    flight: object
    line: Line


class StaleReads:
    def __init__(self) -> None:
        # By GPU, a token for all its copies since the last wait. Their storages hold it too.
        self.in_flight: dict[int, object] = {}
        self._found: dict[Line, Error] = {}  # by the line of the copy

    def errors(self) -> list[Error]:
        return list(self._found.values())

    def expect(self, copy: Copy, line: Line) -> None:
        if copy.written is None:
            return
        home = home_of(copy.written)
        # cudaMemcpyAsync returns from a copy to pageable memory only when it is done.
        if not getattr(home, "_placewise_pinned", False):
            return
        flight = self.in_flight.setdefault(copy.source, object())
        span = _span(copy.written)
        vars(home).setdefault("_placewise_pending", {})[span] = _Pending(copy.source, flight, line)

    def arrived(self, gpu: int) -> None:
        self.in_flight.pop(gpu, None)

    def check(self, name: str, tensors: list[torch.Tensor]) -> None:
        if name == "copy_":
            tensors = tensors[1:] if placement_of(tensors[0]).index == HOST else []
        for tensor in tensors:
            pending = self._pending_in(tensor)
            if pending and _reads_values(name) and _CASTS.get(name) != tensor.dtype:
                self._note(pending)
                return

    def _pending_in(self, tensor: torch.Tensor) -> _Pending | None:
        spans: dict[Any, _Pending] = getattr(home_of(tensor), "_placewise_pending", {})
        for (start, end), pending in list(spans.items()):
            if self.in_flight.get(pending.gpu) is not pending.flight:
                spans.pop((start, end), None)
            elif _span(tensor)[0] < end and start < _span(tensor)[1]:
                return pending
        return None

    def _note(self, pending: _Pending) -> None:
        if found := self._found.get(pending.line):
            self._found[pending.line] = replace(found, count=found.count + 1)
            return
        copy = Entry(*described(pending.line), 1)
        self._found[pending.line] = Error(
            *described(user_line()),
            count=1,
            kind=STALE_READ,
            type="Stale read",
            message="the result of a non_blocking copy to the CPU was read before any wait",
            explanation=(
                f"  copied from cuda:{pending.gpu} at {wording.quoted(copy)}\n"
                "  On a real GPU its values may not have arrived yet.\n"
                "  Likely fix: call torch.cuda.synchronize() first, or drop non_blocking=True."
            ),
            cause=f"{copy.file}:{copy.line}",
            stack=user_stack(),
        )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from a tensor's first element to the end of its last."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


@functools.cache
def _reads_values(name: str) -> bool:
    if name in _NO_READ or name.startswith("new_") or name.endswith(("_like", "__get__")):
        return False
    schemas = C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else ()
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return not any(alias is not None and not alias.is_write for alias in aliases)
