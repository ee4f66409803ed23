"""`to_device` and `check_same_device` over random nests of containers."""

import collections
import dataclasses
import types

import torch
from hypothesis import given
from hypothesis import strategies as st

import placewise as pw

Pair = collections.namedtuple("Pair", "x y")
Box = dataclasses.make_dataclass("Box", ["x"], frozen=True)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
POOL = [torch.ones(2, dtype=dtype) for dtype in DTYPES]

leaves = st.sampled_from(POOL) | st.none() | st.integers() | st.text(max_size=2)


def plain(children):
    lists = st.lists(children, max_size=3)
    mappings = st.dictionaries(st.sampled_from("abc"), children)
    tuples = lists.map(tuple) | st.builds(Pair, children, children)
    return lists | tuples | mappings | mappings.map(collections.OrderedDict)


def anything(children):
    mappings = st.dictionaries(st.sampled_from("abc"), children)
    return (
        plain(children)
        | st.lists(children, max_size=3).map(collections.deque)
        | mappings.map(collections.UserDict)
        | mappings.map(lambda items: types.SimpleNamespace(**items))
        | st.builds(Box, children)
    )


def unfold(value, tensors):
    """The value's types, keys and plain leaves. Its tensors are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return torch.Tensor
    if isinstance(value, collections.abc.Mapping):
        entries = value.items()
    elif isinstance(value, list | tuple | collections.deque):
        entries = enumerate(value)
    elif isinstance(value, Box | types.SimpleNamespace):
        entries = vars(value).items()
    else:
        return value
    return type(value), [(key, unfold(child, tensors)) for key, child in entries]


@given(
    batch=st.recursive(leaves, plain) | st.recursive(leaves, anything),
    device=st.sampled_from([None, "cpu", "meta"]),
    dtype=st.sampled_from([None, torch.float16, torch.float32]),
)
def test_only_the_tensors_differ(batch, device, dtype):
    before, after, moved = [], [], []
    shape = unfold(batch, before)
    result = pw.to_device(batch, device, dtype)

    assert unfold(result, moved) == shape == unfold(batch, after)
    assert list(map(id, after)) == list(map(id, before))
    assert len(set(map(id, moved))) == len(set(map(id, before)))
    for old, new in zip(before, moved, strict=True):
        assert new.device.type == (device or "cpu")
        assert new.dtype == (dtype if dtype and old.is_floating_point() else old.dtype)
    assert pw.check_same_device(result) == (moved[0].device if moved else None)


@given(batch=st.recursive(leaves, plain), dtype=st.sampled_from([None, torch.float16]))
def test_the_short_cut_agrees_with_the_full_traversal(batch, dtype):
    short, full = [], []
    shape = unfold(pw.to_device(batch, "meta", dtype), short)
    assert unfold(pw.to_device(Box(batch), "meta", dtype).x, full) == shape
    assert [(t.device, t.dtype) for t in short] == [(t.device, t.dtype) for t in full]
