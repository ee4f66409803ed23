"""`to_device` beside its peers, and the cost of `@same_device`."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import optree
import torch
from accelerate.utils import recursively_apply, send_to_device
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils import _pytree

import placewise as pw

from .timing import Row, Work, best_times

SIZES = (3, 100, 10_000)


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    boxes: torch.Tensor


def rows() -> Iterator[Row]:
    for size in SIZES:
        times = best_times(_moves(_batch(size), torch.device("cpu")))
        yield _against_fastest(f"to_device, nothing to move, {size:,} tensors", times)
    for size in SIZES:
        times = best_times(_casts(_batch(size)))
        yield _against_fastest(f"to_device, a cast, {size:,} tensors", times)
    for size in SIZES:
        times = best_times(_moves(_batch(size), torch.device("meta")))
        yield _against_fastest(f"to_device, to meta, {size:,} tensors", times)
    yield from _growth()
    yield _check()


def _batch(size: int) -> object:
    """A dict of three tensors, or a list of dicts of four."""
    if size == 3:
        return {name: torch.ones(4) for name in ("image", "mask", "label")}
    return [{name: torch.ones(4) for name in "abcd"} for _ in range(size // 4)]


def _moves(batch: object, device: torch.device) -> dict[str, Work]:
    def move(leaf):
        return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf

    return {
        "placewise": partial(pw.to_device, batch, device),
        "optree": partial(optree.tree_map, move, batch),
        "pytree": partial(_pytree.tree_map, move, batch),
        "accelerate": partial(send_to_device, batch, device),
        "Lightning": partial(move_data_to_device, batch, device),
    }


def _casts(batch: object) -> dict[str, Work]:
    device, dtype = torch.device("cpu"), torch.float16

    def cast(leaf):
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.to(device, dtype) if is_float else leaf

    return {
        "placewise": partial(pw.to_device, batch, device, dtype),
        "optree": partial(optree.tree_map, cast, batch),
        "pytree": partial(_pytree.tree_map, cast, batch),
        "accelerate": partial(recursively_apply, cast, batch),
        "Lightning": partial(apply_to_collection, batch, torch.Tensor, cast),
    }


def _against_fastest(work: str, times: dict[str, float]) -> Row:
    ours = times["placewise"]
    theirs, peer = min((time, name) for name, time in times.items() if name != "placewise")
    return Row(work, f"{peer}, the fastest of {len(times) - 1} libraries", ours / theirs, ours)


def _growth() -> Iterator[Row]:
    def samples(size):
        return [Sample(torch.ones(4), torch.ones(4)) for _ in range(size // 2)]

    move = partial(pw.to_device, device="meta")
    for work, call, make in (
        ("to_device, 100,000 tensors in dicts", move, _batch),
        ("to_device, 100,000 tensors in dataclasses", move, samples),
        ("check_same_device, 100,000 tensors", pw.check_same_device, _batch),
    ):
        works = {"small": partial(call, make(10_000)), "large": partial(call, make(100_000))}
        times = best_times(works, rounds=3)
        ratio = times["large"] / 10 / times["small"]
        yield Row(work, "10,000 tensors, per tensor", ratio, times["large"])


def _check() -> Row:
    def bare(query, key, value):
        return query

    tensors = [torch.ones(4) for _ in range(3)]
    times = best_times(
        {
            "bare": partial(bare, *tensors),
            "checked": partial(pw.same_device(bare), *tensors),
            "addition": partial(torch.add, *tensors[:2]),
        }
    )
    extra = times["checked"] - times["bare"]
    work = "@same_device, three tensors: added time"
    return Row(work, "one tiny addition", extra / times["addition"], extra)
