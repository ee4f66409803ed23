"""Storages on a GPU. With these, torch's own code saves, loads, pickles and deep-copies."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from placewise._sim.core.events import Copy
from placewise._sim.core.frames import user_site
from placewise._sim.core.machine import current, state
from placewise._sim.core.placement import HOST, How, Placement, place_storage, real_device
from placewise._sim.core.stand_ins import TorchPatches, wrapping


class _Tags(threading.local):
    ignored = False


_tags = _Tags()


def install(patches: TorchPatches) -> None:
    storage = torch.UntypedStorage
    patches.set(storage, "_placewise", None)
    patches.set(storage, "device", property(_device))
    patches.set(storage, "__new__", staticmethod(wrapping(storage.__new__, _new)))
    patches.wrap(storage, "new", lambda _, old: storage(device=old.device))
    patches.wrap(storage, "resize_", _resize)
    patches.wrap(storage, "copy_", _copy)
    patches.wrap(storage, "is_shared", lambda real, it: index_of(it) != HOST or real(it))
    for way in ("filename", "fd"):
        patches.wrap(storage, f"_share_{way}_cpu_", functools.partial(_share, way))


def index_of(storage: Any) -> int:
    tag = getattr(storage, "_untyped_storage", storage)._placewise
    return HOST if tag is None or _tags.ignored else int(tag.index)


@contextmanager
def as_host_memory() -> Iterator[None]:
    """Let this thread see storages as the CPU memory that they are."""
    before = _tags.ignored
    try:
        _tags.ignored = True
        yield
    finally:
        _tags.ignored = before


def _device(storage: Any) -> Any:
    return real_device(storage) if index_of(storage) == HOST else storage._placewise.device


def _new(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    index = HOST if device is None else current().index_of(device)
    if index == HOST:
        return original(cls, *args, **kwargs)
    if args and isinstance(args[0], int):
        current().watchers.allocating(args[0], index)
    storage = original(cls, *args, **{**kwargs, "device": "cpu"})
    state.operations += 1
    place_storage(storage, Placement(index, How.MADE, user_site()))
    return storage


def _share(way: str, original: Any, storage: Any, *args: Any) -> Any:
    if index_of(storage) != HOST:
        raise RuntimeError(f"_share_{way}_: only available on CPU")
    return original(storage, *args)


def _resize(original: Any, storage: Any, size: int) -> Any:
    if index_of(storage) != HOST:
        current().watchers.allocating(size, index_of(storage))
    result = original(storage, size)
    if storage._placewise is not None:
        place_storage(storage, storage._placewise)
    return result


def _copy(original: Any, storage: Any, source: Any, non_blocking: bool | None = False) -> Any:
    result = original(storage, source, bool(non_blocking))
    if index_of(source) != index_of(storage):
        ends = index_of(source), index_of(storage)
        current().watchers.copied(Copy(storage.nbytes(), *ends, bool(non_blocking)))
    return result
