"""Which device a tensor is on, and where it was made.

The answer is a tag on the tensor's storage, so views, `.data =` and `Module.to` need no help.
Every tensor that Python has passed to torch has one. A tensor without one came from C++ unseen:
at the top level it is on the CPU, and in a callback from a GPU call or from backward it is
guessed to be on that call's GPU. A guess is never the ground for a refusal.

Call these functions with the function mode off, as it is in handlers, or inside `unseen()`.
"""

import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .frames import Site, user_site
from .torch_private import C, no_dispatch_override, undispatched, unseen, unwrapped

HOST = -1  # The index of every device that is not a simulated GPU.

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
# Arguments that lend no device. A tensor in a slice is read as a number.
ATOMS = frozenset(
    {int, float, bool, str, slice, type(None), type(...)}
    | {torch.dtype, torch.Size, torch.memory_format}
)
_SEQUENCES = (tuple, list)
_CPU = torch.device("cpu")
real_device = C.StorageBase.device.__get__


class _Simulated:
    """What tags need to know of the running simulation. `Machine` keeps it up to date."""

    device_type = ""
    on_placed: "Callable[[torch.UntypedStorage, Placement], None] | None" = None


simulated = _Simulated()


class How(enum.Enum):
    """How a tensor came to its device."""

    UNKNOWN = enum.auto()
    DEFAULTED = enum.auto()  # made by a factory that was given no `device=`
    WRAPPED = enum.auto()  # made by a call that has no `device=`, such as `from_numpy`
    MADE = enum.auto()
    MADE_ON_CURRENT = enum.auto()  # with a `device=` that has no index
    MOVED = enum.auto()
    MOVED_TO_CURRENT = enum.auto()  # to a device with no index
    COMPUTED = enum.auto()


class Placement:
    """`root` is the placement that decided the device; `derived` is the one for results.

    All results of one GPU root share one placement, which keeps the fast path free of allocation.
    """

    unreadable = ""  # A subclass whose `name` is no device's says here why its memory is gone.

    __slots__ = (
        "__weakref__",
        "_guess",
        "derived",
        "device",
        "guessed",
        "how",
        "index",
        "name",
        "root",
        "site",
    )

    def __init__(
        self,
        index: int,
        how: How,
        site: Site | None = None,
        root: "Placement | None" = None,
        guessed: bool = False,
    ) -> None:
        self.index = index
        self.how = how
        self.site = site
        self.root = root
        self.guessed = guessed
        self.derived: Placement = self
        self._guess: Placement | None = None
        # A tag outlives its simulation, and keeps its device type in one of another back end.
        self.device: torch.device
        self.name: str  # `str(device)`, interned, which is quicker to compare
        if index == HOST:
            self.device, self.name = _CPU, "cpu"
        elif root is not None:
            self.device, self.name = root.device, root.name
        else:
            self.device, self.name = _named(simulated.device_type, index)
            self.derived = Placement(index, How.COMPUTED, None, self, guessed)

    @property
    def origin(self) -> "Placement":
        return self.root or self

    def as_guess(self) -> "Placement":
        if self._guess is None:
            self._guess = Placement(self.index, How.COMPUTED, None, self.origin, guessed=True)
        return self._guess

    def for_result(self) -> "Placement":
        """CPU tensors are the usual culprits, so each also remembers the line that computed it."""
        if self.index != HOST:
            return self.derived
        return Placement(HOST, How.COMPUTED, user_site(), self.origin, self.guessed)


@functools.cache
def _named(device_type: str, index: int) -> tuple[torch.device, str]:
    with unseen():
        return torch.device(device_type, index), sys.intern(f"{device_type}:{index}")


def device_at(index: int) -> torch.device:
    return _CPU if index == HOST else _named(simulated.device_type, index)[0]


def is_gpu(device: torch.device) -> bool:
    """Whether this is a device of the simulated type."""
    return device.type == simulated.device_type


class _Surroundings(threading.local):
    guess: Placement | None = None


surroundings = _Surroundings()
_homeless = WeakIdKeyDictionary()


class guessing:
    """Lets tensors that C++ hands to Python untagged be taken for `placement`'s device."""

    __slots__ = ("_before", "_guess")

    def __init__(self, placement: Placement | None) -> None:
        self._guess = placement and placement.as_guess()

    def __enter__(self) -> None:
        self._before, surroundings.guess = surroundings.guess, self._guess

    def __exit__(self, *_: object) -> None:
        surroundings.guess = self._before


def home_of(tensor: torch.Tensor) -> Any:
    """The object that holds a tensor's tag: its storage, or the nearest thing to one."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        inner = unwrapped(tensor)
    if inner is not tensor:
        return home_of(inner)
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return _homeless.setdefault(tensor, SimpleNamespace(_placewise=None))
    with undispatched(), C._DisableFuncTorch(), torch.no_grad():
        return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


@dataclass(slots=True)
class Record:
    """All that is known about a storage besides its tag, which stays apart for speed."""

    pinned: bool = False
    copied: tuple[Site | None, int] | None = None  # the last call that moved it, and to which GPU
    # For a run without values: the mark of unknown values, and the size that `resize_` gave it.
    unknown: Any = None
    size: int | None = None
    # For streams: who has used it, its place in a CUDA graph, and how often it was uploaded.
    history: Any = None
    buffer: Any = None
    uploads: int = 0


def record_of(home: Any) -> Record:
    """The record of a storage, or of whatever else `home_of` gives."""
    attributes = vars(home)
    record: Record = attributes.get("_placewise_record") or attributes.setdefault(
        "_placewise_record", Record()
    )
    return record


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a `__torch_dispatch__`."""
    kind = type(tensor)
    return kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not no_dispatch_override


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """The tensors inside a wrapper subclass, its data first."""
    if not is_wrapper(tensor):
        return []
    try:
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    except AttributeError:  # It does not say, or its constructor is still running.
        parts = list(vars(tensor).values())
    return [part for part in parts if isinstance(part, torch.Tensor) and part is not tensor]


def tag_of(tensor: torch.Tensor) -> Placement | None:
    tag: Placement | None
    try:
        tag = tensor.untyped_storage()._placewise  # type: ignore[attr-defined]
    except RuntimeError:
        tag = home_of(tensor)._placewise
    if tag is None and type(tensor) not in PLAIN_TYPES and (parts := parts_of(tensor)):
        tag = tag_of(parts[0])
    return tag


def placement_of(tensor: torch.Tensor) -> Placement:
    """The tensor's tag. One that has none is given one."""
    if (tag := tag_of(tensor)) is not None:
        return tag
    place(tensor, tag := surroundings.guess or Placement(HOST, How.UNKNOWN))
    return tag_of(tensor) or tag


def place_storage(storage: Any, placement: Placement) -> None:
    if isinstance(storage, torch.UntypedStorage):
        if placement.index != HOST and real_device(storage) != _CPU:
            placement = Placement(HOST, How.UNKNOWN)  # such as a meta or fake tensor's
        storage._placewise = placement  # type: ignore[attr-defined]
        if simulated.on_placed:
            simulated.on_placed(storage, placement)
    else:
        storage._placewise = placement


def place(tensor: torch.Tensor, placement: Placement) -> None:
    """Tag a tensor that shares no memory with one on another device."""
    # A wrapper holds no memory of its own, so watchers are not told of it.
    if type(tensor) not in PLAIN_TYPES and (parts := parts_of(tensor)):
        place(parts[0], placement)
        home_of(tensor)._placewise = tag_of(parts[0])  # Meta data stays off the GPU.
        settle(parts[1:], placement)  # The rest may be shared, or belong on the CPU.
    else:
        place_storage(home_of(tensor), placement)


def settle(result: Any, placement: Placement) -> None:
    """Tag what a call made. Views and operands keep their tag, unless it is a guess at this."""
    if type(result) not in PLAIN_TYPES:
        kind = type(result)
        if issubclass(kind, _SEQUENCES):
            for item in result:
                settle(item, placement)
            return
        if not issubclass(kind, torch.Tensor):
            return
        if parts := parts_of(result):
            settle(parts, placement)
            return
    home = home_of(result)
    tag = home._placewise
    if tag is None or (tag.guessed and not placement.guessed and tag.root is placement.origin):
        place_storage(home, placement)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if type(value) in PLAIN_TYPES:
            found.append(value)
        elif type(value) not in ATOMS:  # `isinstance` is slow to say no for a tensor class.
            if issubclass(type(value), _SEQUENCES):
                found += tensors_in(value)
            elif issubclass(type(value), torch.Tensor):
                found.append(value)
    return found


def first_gpu(placements: Iterable[Placement]) -> Placement | None:
    """The first placement on a GPU, preferring one that is known to one that is guessed."""
    guess = None
    for placement in placements:
        if placement.index != HOST:
            if not placement.guessed:
                return placement
            guess = guess or placement
    return guess


@functools.cache
def scalar_type_name(dtype: torch.dtype) -> str:
    """As torch's messages spell it: `Long` for `torch.int64`."""
    with unseen(), undispatched():
        name: str = C.TensorBase.type(torch.empty(0, dtype=dtype, device="cpu"))
    return name.rpartition(".")[2].removesuffix("Tensor")


def legacy_type_name(tensor: torch.Tensor, on_gpu: bool) -> str:
    """`torch.cuda.FloatTensor` and the like."""
    with unseen():
        name: str = C.TensorBase.type(tensor)
    return name.replace("torch.", f"torch.{simulated.device_type}.", 1) if on_gpu else name
