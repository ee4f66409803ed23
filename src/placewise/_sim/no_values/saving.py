"""Saving a tensor without values as its shape alone, and loading it back as such a tensor.

So a checkpoint of any size takes no time or room, and no job with values can load it by mistake.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from placewise._dry_run.replacing import replace_everywhere
from placewise._errors import NotSimulatedError
from placewise._patching import Patches
from placewise._sim.analysis.unknown_reads import UnknownReads
from placewise._sim.core.machine import current, state
from placewise._sim.core.placement import home_of, is_dense, is_wrapper, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import mode_stack

from . import memory

SHAPES = "placewise_without_values"  # a key of a safetensors file's metadata


def install(patches: TorchPatches) -> None:
    _release_survivors()
    patches.on_undo(_guard_survivors)
    patches.wrap(torch.Tensor, "_reduce_ex_internal", _pickled)
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    patches.item(reducers, torch.Tensor, functools.partial(_shared, reducers[torch.Tensor]))
    safe = torch.serialization.safe_globals([tensor_without_values])
    patches.on_undo(functools.partial(safe.__exit__, None, None, None))
    safe.__enter__()
    handlers: dict[str, Any] = {
        "safetensors.torch:save": _save_safetensors,
        "safetensors.torch:save_file": _save_safetensors,
        "safetensors.torch:load": _load_safetensors,
        "safetensors:safe_open": _open_safetensors,
        "torch.jit._script:RecursiveScriptModule.save": _save_program,
        "torch.jit._script:RecursiveScriptModule.save_to_buffer": _save_program,
        "torch.export:save": _save_program,
    }
    replace_everywhere(patches, handlers)


def _lacks_values(tensor: torch.Tensor) -> bool:
    with unseen():
        is_plain = is_dense(tensor) and not tensor.is_quantized
        return is_plain and not is_wrapper(tensor) and memory.mark_of(home_of(tensor)) is not None


# Pickles, which `torch.save` writes. An empty tensor takes the place of each storage. It follows
# `map_location`, and tensors that shared a storage share it.

_empties = WeakIdKeyDictionary()  # by storage
_storages = WeakIdKeyDictionary()  # weak references, by empty tensor


def _pickled(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
    if not _lacks_values(tensor):
        return original(tensor, protocol)
    current().part(UnknownReads).count("saved without values")
    return _recipe(tensor)


def _shared(original: Any, tensor: torch.Tensor) -> Any:
    """For another process, as a DataLoader's worker sends a batch."""
    return _recipe(tensor) if _lacks_values(tensor) else original(tensor)


def _recipe(tensor: torch.Tensor) -> Any:
    storage = tensor.untyped_storage()
    if storage not in _empties:
        with mode_stack.seen():
            _empties[storage] = empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        _storages[empty] = weakref.ref(storage)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    memory_of = _empties[storage], C.StorageBase.nbytes(storage), tensor.dtype
    return tensor_without_values, (*memory_of, view, tensor.requires_grad)


def tensor_without_values(
    empty: torch.Tensor, size: int, dtype: torch.dtype, view: tuple[Any, ...], requires_grad: bool
) -> torch.Tensor:
    """Pickles name this function."""
    if state.machine is None or state.machine.options.values:
        raise NotSimulatedError(
            "placewise ran the job that saved this file without values, so it holds no weights. "
            "Only another run without values can load it."
        )
    typed = torch.empty(0, dtype=dtype, device=empty.device)
    storage = _storages[empty]() if empty in _storages else None
    if storage is None:
        storage = memory.like(typed, [size // dtype.itemsize]).untyped_storage()
        _storages[empty] = weakref.ref(storage)
    return typed.set_(storage, *view).requires_grad_(requires_grad)


def _save_program(original: Any, program: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript and `torch.export` write zeros."""
    weights = program.state_dict() if callable(program.state_dict) else program.state_dict
    if any(map(_lacks_values, tensors_in(weights.values()))):
        current().part(UnknownReads).count("saved stand-ins")
    return original(program, *args, **kwargs)


# safetensors. The file has an empty tensor for each, and the shapes are in its metadata.


def _save_safetensors(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    entries = tensors.items() if isinstance(tensors, dict) else ()
    shapes = {key: it.shape for key, it in entries if torch.is_tensor(it) and _lacks_values(it)}
    if not shapes:
        return original(tensors, *args, **kwargs)
    current().part(UnknownReads).count("saved without values")
    empties = {key: torch.empty(0, dtype=tensors[key].dtype, device="cpu") for key in shapes}
    file = args[: original.__name__ == "save_file"]
    metadata = kwargs.pop("metadata", None) or next(iter(args[len(file) :]), None) or {}
    metadata = {**metadata, SHAPES: json.dumps(shapes)}
    return original({**tensors, **empties}, *file, metadata=metadata, **kwargs)


def _shapes_in(metadata: dict[str, str] | None) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = json.loads((metadata or {}).get(SHAPES, "{}"))
    return shapes


def _restored(tensors: dict[str, Any], shapes: dict[str, list[int]]) -> dict[str, Any]:
    return {
        key: memory.like(it, shapes[key]) if key in shapes else it for key, it in tensors.items()
    }


def _load_safetensors(original: Any, data: bytes) -> dict[str, Any]:
    tensors = original(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return _restored(tensors, _shapes_in(header.get("__metadata__")))


def _open_safetensors(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    shapes = _shapes_in(file.metadata())
    return _File(file, shapes) if shapes else file


class _File(contextlib.AbstractContextManager["_File"]):
    """What `safe_open` gives."""

    def __init__(self, file: Any, shapes: dict[str, list[int]]) -> None:
        self._file = file
        self._shapes = shapes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def metadata(self) -> dict[str, str] | None:
        return {key: it for key, it in self._file.metadata().items() if key != SHAPES} or None

    def get_tensors(self) -> dict[str, Any]:
        return _restored(self._file.get_tensors(), self._shapes)

    def get_tensor(self, name: str) -> Any:
        return _restored({name: self._file.get_tensor(name)}, self._shapes)[name]

    def get_slice(self, name: str) -> Any:
        part = self._file.get_slice(name)
        if name not in self._shapes:
            return part
        return _Slice(part.get_dtype(), self._shapes[name], self._file.get_tensor(name))


class _Slice:
    def __init__(self, dtype: str, shape: list[int], empty: torch.Tensor) -> None:
        self.get_dtype = lambda: dtype
        self.get_shape = lambda: shape
        self._empty = empty

    def __getitem__(self, index: Any) -> torch.Tensor:
        return memory.like(self._empty, torch.empty(self.get_shape(), device="meta")[index].shape)


# Tensors that outlive their simulation. Their memory holds zeros, which must replace no weights.
# Both `torch.save` and safetensors ask a storage for its address before they write anything.

_lasting = Patches()


def _survivors() -> Iterable[Any]:
    return [storage for storage in list(memory.marked) if memory.mark_of(storage)]


def _guard_survivors() -> None:
    for storage in _survivors():
        storage.data_ptr = _Refusal()
    if _Refusal.alive and not _lasting.names:
        opener = torch.serialization._open_zipfile_writer
        _lasting.set(torch.serialization, opener.__name__, functools.partial(_LateWriter, opener))


def _release_survivors() -> None:
    for storage in _survivors():
        vars(storage).pop("data_ptr", None)


class _Refusal:
    """The last one to die takes `_LateWriter` out of torch."""

    alive = 0

    def __init__(self) -> None:
        _Refusal.alive += 1

    def __call__(self) -> NoReturn:
        raise NotSimulatedError(
            "placewise cannot save this tensor: it is from a simulation without values."
        )

    def __del__(self, undo: Any = _lasting.undo) -> None:
        type(self).alive -= 1
        if not type(self).alive:
            undo()


class _LateWriter(contextlib.ExitStack):
    """torch empties the file before it pickles. This opens the file at the first record instead."""

    def __init__(self, opener: Any, file: Any) -> None:
        super().__init__()
        self._writer = functools.cache(lambda: self.enter_context(opener(file)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer(), name)
