"""Stand-ins for torch's classes whose constructors cannot be patched."""

from collections.abc import Callable
from typing import Any

from placewise._sim.core.frames import hide_own_frames
from placewise._sim.core.machine import state


def class_stand_in(original: type, construct: Callable[..., Any], *also: type) -> type:
    """A class that counts as `original` and is built by `construct`; `also` are its instances too.

    Outside a simulation it builds the original. Subclasses of it behave as subclasses of that.
    """

    class StandIn(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            try:
                if cls is not stand_in:
                    return super().__call__(*args, **kwargs)
                return (construct if state.machine else original)(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        def __instancecheck__(cls, value: object) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, kind: type) -> bool:
            if cls is not stand_in:
                return bool(super().__subclasscheck__(kind))
            return issubclass(kind, (original, *also))

    namespace = {"__module__": original.__module__, "__doc__": original.__doc__, "__slots__": ()}
    stand_in: type = StandIn(original.__name__, (original,), namespace)
    return stand_in
