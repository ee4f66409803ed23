"""`to_device` on tensors and containers."""

import argparse
import collections
import dataclasses
import functools
import gc
import types
import typing
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils import _pytree

import placewise as pw

Pair = collections.namedtuple("Pair", "x y")


class Once:
    """Counts its constructions."""

    made = 0

    def __init__(self, x):
        Once.made += 1
        self.x = x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(typing.Generic[typing.AnyStr]):
    x: object

    def __post_init__(self):
        Once.made += 1


@pw.register
class Registered(Once):
    pass


class Heir(Registered):
    __slots__ = ("unset",)


class Flattened(Once):
    pass


class Hidden:
    def __init__(self, x):
        self.get = lambda: x


_pytree.register_pytree_node(Flattened, lambda v: ([v.x], None), lambda xs, _: Flattened(*xs))
_pytree.register_pytree_node(Hidden, lambda v: ([v.get()], None), lambda xs, _: Hidden(*xs))


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x):
        Once.made += 1
        self._store = {"x": x}

    def __getitem__(self, key):
        return self._store[key]

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return 1


class AttributeDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Point(tuple):
    def __new__(cls, x):
        Once.made += 1
        return super().__new__(cls, (x, 0))


def by_key(batch):
    return batch["x"]


def by_attribute(batch):
    return batch.x


def first(batch):
    return next(iter(batch))


CONTAINERS = {
    "bare": (lambda x: x, lambda x: x),
    "dict": (lambda x: {"x": x}, by_key),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), by_key),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), by_key),
    "Counter": (lambda x: collections.Counter({"x": x}), by_key),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), by_key),
    "UserDict": (lambda x: collections.UserDict(x=x), by_key),
    "mappingproxy": (lambda x: types.MappingProxyType({"x": x}), by_key),
    "dict values": (lambda x: {"x": x}.values(), first),
    "dict items": (lambda x: collections.OrderedDict(x=x).items(), lambda batch: first(batch)[1]),
    "own mapping": (ReadOnly, by_key),
    "attribute dict": (AttributeDict, by_attribute),
    "list": (lambda x: [x], first),
    "UserList": (lambda x: collections.UserList([x]), first),
    "deque": (lambda x: collections.deque([x], 3), first),
    "tuple": (lambda x: (x,), first),
    "own tuple": (Point, first),
    "named tuple": (lambda x: Pair(x, 1), by_attribute),
    "structseq": (lambda x: torch.return_types.max((x, x)), lambda batch: batch.values),
    "set": (lambda x: {x}, first),
    "frozenset": (lambda x: frozenset({x}), first),
    "set of dataclasses": (lambda x: {Frozen(x)}, lambda batch: first(batch).x),
    "dataclass": (Frozen, by_attribute),
    "SimpleNamespace": (lambda x: types.SimpleNamespace(x=x), by_attribute),
    "Namespace": (lambda x: argparse.Namespace(x=x), by_attribute),
    "registered": (Registered, by_attribute),
    "subclass of registered": (Heir, by_attribute),
    "pytree": (Flattened, by_attribute),
    "pytree with hidden contents": (Hidden, lambda batch: batch.get()),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_containers(wrap, unwrap, elsewhere):
    tensor = torch.ones(2)
    batch = wrap(tensor)
    made = Once.made
    moved = pw.to_device(batch, elsewhere, "bfloat16")
    assert type(moved) is type(batch)
    assert (unwrap(moved).device, unwrap(moved).dtype) == (elsewhere, torch.bfloat16)
    assert unwrap(batch) is tensor
    assert Once.made == made
    assert pw.check_same_device(moved) == elsewhere


def test_metadata_and_order_survive():
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.move_to_end("weight")
    default, queue = collections.defaultdict(list, x=torch.ones(1)), collections.deque([state], 3)
    moved_default, moved_queue = pw.to_device([default, queue], "meta")
    assert moved_default.default_factory is list
    assert moved_queue.maxlen == 3
    assert list(moved_queue[0]) == list(state)
    assert moved_queue[0]._metadata == state._metadata


@pytest.mark.parametrize("extra", [None, Frozen(torch.ones(1))])
def test_editing_the_result_never_reaches_the_input(extra):
    batch = {"x": torch.ones(1), "names": ["a"], "extra": extra}
    moved = pw.to_device(batch, "cpu")
    assert moved.pop("x") is batch["x"]
    moved["names"].clear()
    assert batch["names"] == ["a"]


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("wrap", [list, collections.deque])
def test_a_cast_leaves_other_dtypes(dtype, wrap, device):
    batch = wrap([torch.ones(2).to(dtype), torch.ones(2, dtype=torch.float64)])
    assert [t.dtype for t in pw.to_device(batch, device, torch.float16)] == [dtype, torch.float16]


@pytest.mark.parametrize("name", ["float16", "torch.float16", "half", "FP16"])
def test_no_device_leaves_each_tensor_where_it_is(name, elsewhere):
    moved = pw.to_device([torch.ones(1), torch.ones(1, device=elsewhere)], None, name)
    assert [t.device for t in moved] == [torch.device("cpu"), elsewhere]
    assert {t.dtype for t in moved} == {torch.float16}


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64, "long", "flaot16", "nn"])
def test_a_dtype_must_be_floating(dtype):
    with pytest.raises(ValueError, match="floating"):
        pw.to_device([], "cpu", dtype)


@pytest.mark.parametrize("arguments", [("cpu", 16), (["cpu"],), (True,), (torch.float16,)])
def test_wrong_types(arguments):
    with pytest.raises(TypeError):
        pw.to_device([], *arguments)


def test_sharing_is_kept(elsewhere):
    tensor = torch.ones(1)
    shared = [tensor]
    moved = pw.to_device([tensor, shared, Frozen(tensor), Frozen(shared)], elsewhere)
    assert moved[0] is moved[1][0] is moved[2].x
    assert moved[1] is moved[3].x


def test_a_cycle_through_tuples():
    inner = [torch.ones(1)]
    outer = (inner,)
    inner.append((outer,))
    moved = pw.to_device(outer, "meta")
    assert moved[0][0].is_meta
    assert moved[0][1][0] is moved


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x, x), lambda x: Pair(x, 0)])
def test_any_depth(wrap):
    batch = torch.ones(1)
    for _ in range(3000):
        batch = wrap(batch)
    moved = pw.to_device(batch, "meta")
    assert pw.check_same_device(moved) == torch.device("meta")


def test_gradients_flow(device):
    weight = torch.nn.Parameter(torch.ones(2))
    moved = pw.to_device({"w": weight}, device, torch.float64)["w"]
    assert (moved.device, moved.dtype) == (device, torch.float64)
    (moved * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]


def test_nothing_waits_for_the_garbage_collector():
    gc.disable()
    try:
        moved = weakref.ref(pw.to_device(Frozen([torch.ones(1)]), "meta").x[0])
        assert moved() is None
    finally:
        gc.enable()


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(elsewhere):
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = pw.to_device(packed, elsewhere)
    assert moved.batch_sizes is packed.batch_sizes
    assert moved.data.device == moved.unsorted_indices.device == elsewhere
    assert pw.check_same_device(moved) == elsewhere
    if elsewhere.type != "meta":
        assert pad_packed_sequence(moved)[1].tolist() == [1, 3]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("wrap", [list, collections.deque])
def test_a_copy_to_the_cpu_always_blocks(wrap, gpu):
    torch.cuda.set_sync_debug_mode("error")
    try:
        on_gpu = pw.to_device(wrap([torch.ones(4).pin_memory()]), gpu, non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            pw.to_device(on_gpu, "cpu", non_blocking=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_error_names_the_leaf():
    batch = {"fine": torch.ones(1), "rows": [Pair(0, torch.ones(1, device="meta"))]}
    with pytest.raises(NotImplementedError) as raised:
        pw.to_device(batch, "cpu")
    assert "data['rows'][0].y" in str(raised.value)


def test_an_unknown_holder_of_tensors_gets_one_warning():
    class Cache(Once):
        pass

    assert pw.to_device(empty := Cache("no tensors"), "meta") is empty
    cache = Cache([Once(torch.ones(1))])
    with pytest.warns(UserWarning, match=r"data\['past'\].*register\(Cache\)") as caught:
        assert pw.to_device({"past": cache}, "meta")["past"] is cache
    assert [warning.filename for warning in caught] == [__file__]
    assert pw.to_device(cache, "meta") is cache

    pw.register(Cache)
    assert pw.to_device(Cache(torch.ones(1)), "meta").x.is_meta


def test_an_iterator_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="list_reverseiterator.*in a list"):
        pw.to_device(reversed([torch.ones(1)]), "meta")


def test_the_warning_sees_into_types_written_in_c():
    class Partial(functools.partial):
        pass

    with pytest.warns(UserWarning, match="Partial"):
        pw.to_device(Partial(torch.add, torch.ones(1)), "meta")


@pytest.mark.parametrize("value", [Once(0), functools.partial, object])
def test_register_refuses_what_it_cannot_copy(value):
    with pytest.raises(TypeError):
        pw.register(value)


class InPlace:
    """Changes itself, casts everything, and keeps its lengths on the CPU."""

    def __init__(self, x):
        self.inner = Once({"x": x, "ids": torch.ones(1, dtype=torch.long)})
        self.lengths = torch.ones(1, dtype=torch.long)
        self.device = None

    def to(self, device, dtype=None):
        self.device = device
        for key, tensor in self.inner.x.items():
            self.inner.x[key] = tensor.to(device, dtype)


def test_a_to_method_decides_what_moves_and_nothing_else_shows(elsewhere):
    tensor = torch.ones(1)
    batch = {"x": tensor, "own": InPlace(tensor)}
    batch["own"].batch = batch
    moved = pw.to_device(batch, elsewhere, torch.float16)
    own = moved["own"]
    assert own.device == own.inner.x["ids"].device == elsewhere
    assert own.inner.x["ids"].dtype == torch.long
    assert own.inner.x["x"] is moved["x"]
    assert own.lengths.is_cpu
    assert own.batch is moved
    assert batch["own"].device is None
    assert batch["own"].inner.x["x"] is tensor


def test_a_to_method_that_assigns_to_data(gpu):
    class Overwriter(Once):
        def to(self, device):
            self.x.data = self.x.data.to(device)
            return self

    batch = Overwriter(torch.ones(1))
    assert pw.to_device(batch, gpu).x.device == gpu
    assert batch.x.is_cpu


def test_a_to_method_that_fails_is_named():
    class Stuck:
        def to(self, device):
            raise KeyError(device)

    with pytest.raises(KeyError, match=r"while moving data\[0\]"):
        pw.to_device([Stuck()], "cpu")
