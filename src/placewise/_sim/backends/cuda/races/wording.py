"""What a race's error says: both lines, both streams, and the call that is missing."""

from collections.abc import Callable

from placewise._sim.core.call import Refusal
from placewise._sim.core.frames import where

from .history import Access, Race
from .order import Queue, is_nccl

_OFF = "If the race is meant, pass races=False to simulate(), or --no-races"


def refusal_for(race: Race, name_of: Callable[[Queue], str]) -> Refusal:
    earlier, later = (
        "the host" if access.queue is None else name_of(access.queue) for access in race[:2]
    )
    if earlier == later:
        earlier = earlier.replace("the stream", "another stream", 1)
    whose = "the memory of a freed tensor" if race.freed else "memory"
    message = (
        f"Race: {_call(race.later)} {'writes' if race.later.writes else 'reads'} on {later} "
        f"{whose} that {_call(race.earlier)} may still be "
        f"{'writing' if race.earlier.writes else 'reading'} on {earlier}"
    )
    return Refusal(message, fix=f"{_fix(race)}. {_OFF}")


def _call(access: Access) -> str:
    return f"{access.name} at {where(access.site)}" if access.site else access.name


def _fix(race: Race) -> str:
    if race.earlier.queue and is_nccl(race.earlier.queue):
        return "keep the handle that async_op=True returns, and call its wait() first"
    if race.freed:
        return (
            "call tensor.record_stream(stream) with the stream that uses it, or keep the tensor "
            "alive until the stream that made it has called wait_stream on that one"
        )
    if race.later.queue is not None:
        return (
            "between the two, call second_stream.wait_stream(first_stream), or wait_event on an "
            "event that the first has recorded"
        )
    return (
        f"before the host {'refills' if race.later.writes else 'reads'} this pinned memory, call "
        "synchronize() on the copy's stream or on an event recorded after the copy, or drop "
        "non_blocking=True"
    )
