"""What a simulation is asked to be, checked before anything starts."""

from dataclasses import dataclass

from .models import MODELS, model_key, size_in_bytes

_MOST_GPUS = 64  # C10_COMPILE_TIME_MAX_GPUS


@dataclass(frozen=True)
class Options:
    """Build these with `checked`. `model` is a key of `MODELS`, and `memory` is in bytes."""

    gpus: int
    model: str
    memory: int
    keep_going: bool
    record: bool
    device: str = "cuda"  # the back end, by its device type
    races: bool = True

    @classmethod
    def checked(
        cls,
        gpus: int = 1,
        model: str = "A100",
        memory: int | str | None = None,
        keep_going: bool = False,
        record: bool = False,
        races: bool = True,
    ) -> "Options":
        if isinstance(gpus, bool) or not isinstance(gpus, int):
            hint = "; as a decorator, write @simulate()" if callable(gpus) else ""
            raise TypeError(f"gpus must be a whole number, not {gpus!r}{hint}")
        if not 1 <= gpus <= _MOST_GPUS:
            raise ValueError(f"gpus must be from 1 to {_MOST_GPUS}, not {gpus}")
        key = model_key(model)
        size = MODELS[key].memory if memory is None else size_in_bytes(memory)
        return cls(
            gpus, key, size, bool(keep_going), bool(record) or memory is not None, races=bool(races)
        )
