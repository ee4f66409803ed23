"""Random programs of streams and events, against a search of every order that a GPU may take."""

import random

import pytest
import torch

STREAMS, EVENTS, CELLS = range(3), range(2), range(6)
VIEWS = [slice(0, 2), slice(1, 3), slice(4, 6), slice(0, 4, 2), slice(1, 5, 2), slice(2, 6, 3)]
DENSE = VIEWS[:3]
KINDS = {
    **dict.fromkeys(("read", "write", "record", "wait_event"), 3),
    "wait_stream": 5,
    "upload": 1,
    "download": 1,
    "host_read": 1,
    "host_write": 1,
    **dict.fromkeys(("sync_stream", "sync_event", "item"), 1),
    "sync_all": 0.3,
}


def random_program(seed):
    """Each step is a kind, a stream, an event or another stream, a GPU view and a pinned view."""
    rng = random.Random(seed)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(4, 14))
    others = {"wait_stream": STREAMS}
    return [
        (kind, *map(rng.choice, (STREAMS, others.get(kind, EVENTS), VIEWS, DENSE)))
        for kind in kinds
    ]


def touched(kind, view, pinned):
    """The cells that a step reads, and those that it writes."""
    gpu, host = {("gpu", n) for n in CELLS[view]}, {("host", n) for n in CELLS[pinned]}
    none = set()
    return {
        "read": (gpu, none),
        "item": ({min(gpu)}, none),
        "write": (none, gpu),
        "upload": (host, gpu),
        "download": (gpu, host),
        "host_read": (host, none),
        "host_write": (none, host),
    }.get(kind, (none, none))


def searched(program):
    """The steps that, in some order of execution, run ahead of an earlier one that they clash with.

    The host issues steps in turn. A stream runs its own in turn, each once what it awaits has run.
    """
    queues, awaits, recorded, blockers = [[] for _ in STREAMS], {}, {}, {}
    for number, (kind, stream, other, _, _) in enumerate(program):
        if kind == "record":
            recorded[other] = number
        event = [recorded[other]] if other in recorded else []
        if kind.startswith("wait"):
            awaits[number] = event if kind == "wait_event" else list(queues[other])
        if not kind.startswith(("sync", "host")):
            queues[stream].append(number)
        blockers[number] = {
            "sync_event": event,
            "sync_stream": list(queues[stream]),
            "item": list(queues[stream]),
            "sync_all": [n for queue in queues for n in queue],
        }.get(kind, [])
    queued = {n for queue in queues for n in queue}
    cells = [touched(kind, view, pinned) for kind, _, _, view, pinned in program]

    def clash(a, b):
        return cells[a][1] & (cells[b][0] | cells[b][1]) or cells[b][1] & cells[a][0]

    racy, seen, states = set(), set(), [(0, frozenset())]
    while states:
        if (state := states.pop()) in seen:
            continue
        seen.add(state)
        issued, done = state
        heads = [next((n for n in queue if n not in done), len(program)) for queue in queues]
        moves = [(issued, n) for n in heads if n < issued and done.issuperset(awaits.get(n, ()))]
        if issued < len(program) and done.issuperset(blockers.get(issued - 1, ())):
            moves.append((issued + 1, None if issued in queued else issued))
        for after, ran in moves:
            if ran is not None and any(n not in done and clash(n, ran) for n in range(ran)):
                racy.add(ran)
            states.append((after, done if ran is None else done | {ran}))
    return racy


def detected(program):
    """The steps that raise, up to the first `item` among them, whose sync then never happens."""
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    events = [torch.cuda.Event() for _ in EVENTS]
    gpu, host = torch.zeros(len(CELLS), device="cuda"), torch.zeros(len(CELLS), pin_memory=True)
    torch.cuda.synchronize()
    actions = {
        "read": lambda other, view, pinned: view.sum(),
        "item": lambda other, view, pinned: view[0].item(),
        "write": lambda other, view, pinned: view.fill_(1),
        "upload": lambda other, view, pinned: view.copy_(pinned, non_blocking=True),
        "download": lambda other, view, pinned: pinned.copy_(view, non_blocking=True),
        "host_read": lambda other, view, pinned: pinned.sum(),
        "host_write": lambda other, view, pinned: pinned.fill_(2),
        "record": lambda other, *_: events[other].record(),
        "wait_event": lambda other, *_: events[other].wait(),
        "wait_stream": lambda other, *_: torch.cuda.current_stream().wait_stream(streams[other]),
        "sync_stream": lambda *_: torch.cuda.current_stream().synchronize(),
        "sync_event": lambda other, *_: events[other].synchronize(),
        "sync_all": lambda *_: torch.cuda.synchronize(),
    }
    racy = set()
    for number, (kind, stream, other, view, pinned) in enumerate(program):
        try:
            with torch.cuda.stream(streams[stream]):
                actions[kind](other, gpu[view], host[pinned])
        except RuntimeError as error:
            assert str(error).startswith("Race")
            racy.add(number)
            if kind == "item":
                del program[number + 1 :]
    torch.cuda.synchronize()
    return racy


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 3000), marks=pytest.mark.slow)], ids=str
)
def test_a_step_raises_exactly_if_some_order_makes_it_race(simulation, seeds):
    with_races = 0
    for seed in seeds:
        program = random_program(seed)
        found = detected(program)
        assert found == searched(program), (seed, program)
        with_races += bool(found)
    assert 0.25 < with_races / len(seeds) < 0.75
