"""The sizes of a packed sequence stay on the CPU, wherever its data is. PackedSequence.cpp."""

from typing import Any

from placewise._sim.core.frames import user_site
from placewise._sim.core.placement import HOST, How, Placement, place
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.dispatch.calls import run

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


@handles("_pack_padded_sequence", "_pad_packed_sequence")
def _pack_or_pad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    data, sizes = run(func, args, kwargs)
    place(sizes, Placement(HOST, How.MADE, user_site()))
    return data, sizes
