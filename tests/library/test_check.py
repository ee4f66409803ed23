import collections
import dataclasses
import inspect
import re
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import placewise as pw


@dataclasses.dataclass
class Sample:
    boxes: object


def mismatch(text):
    return pytest.raises(pw.DeviceMismatchError, match=re.escape(text))


def test_the_common_device_is_returned(device):
    assert pw.check_same_device() is pw.check_same_device(1, {"a": "b"}, nn.ReLU()) is None
    assert pw.check_same_device([torch.ones(1, device=device)], n=3) == device


def test_each_side_is_named_by_its_path(elsewhere):
    model = nn.ModuleDict({"embed": nn.EmbeddingBag(3, 2, device=elsewhere)})
    with mismatch(f"batch['mask'] is on cpu, but model.embed.weight is on {elsewhere}"):
        pw.check_same_device(model=model, batch={"mask": torch.ones(1)})
    with mismatch("values[1]['x'][0].boxes is on cpu, but values[0].embed.weight"):
        pw.check_same_device(model, collections.UserDict(x=[Sample(torch.ones(1))]))


def test_two_gpus_differ(two_gpus):
    a, b = (torch.ones(1, device=gpu) for gpu in two_gpus)
    with mismatch("b is on cuda:1, but a is on cuda:0"):
        pw.check_same_device(a=a, b=b)


def test_a_cpu_scalar_is_a_mismatch(elsewhere):
    with mismatch("in test_a_cpu_scalar_is_a_mismatch: scale is on cpu"):
        pw.check_same_device(torch.ones(1, device=elsewhere), scale=torch.tensor(2.0))


def test_plain_attributes_count_unless_each_forward_remakes_them(elsewhere):
    model = nn.Sequential(prune.identity(nn.Linear(1, 1), "weight")).to(elsewhere)
    assert pw.check_same_device(model) == elsewhere
    model[0].table = torch.ones(1)
    with mismatch("model.0.table is on cpu"):
        pw.check_same_device(model=model)


def test_the_decorator_names_the_function_and_its_arguments(elsewhere):
    @pw.same_device
    def attend(query, /, key, *rest, mask=None, **extra):
        """Docs."""
        return "ran"

    here, there = torch.ones(1), torch.ones(1, device=elsewhere)
    assert attend(there, there, 1, mask=[there]) == "ran"
    assert (attend.__doc__, next(iter(inspect.signature(attend).parameters))) == ("Docs.", "query")
    for path, args, kwargs in [
        ("key", [here], {}),
        ("key", [], {"key": here}),
        ("rest[1]", [0, 0, here], {}),
        ("mask[0]", [0], {"mask": [here]}),
        ("bias", [0], {"bias": here}),
    ]:
        with mismatch(f"attend: {path} is on cpu, but query is on {elsewhere}"):
            attend(there, *args, **kwargs)


def test_a_method_checks_its_module(elsewhere):
    class Bag(nn.EmbeddingBag):
        @pw.same_device
        def forward(self, ids):
            return super().forward(ids)

    with mismatch(f"Bag.forward: ids is on cpu, but self.weight is on {elsewhere}"):
        Bag(3, 2, device=elsewhere)(torch.zeros(1, 1, dtype=torch.long))


@pytest.mark.parametrize("ignore", [["lengths"], "lengths"])
def test_ignored_arguments(ignore, elsewhere):
    pack = pw.same_device(ignore=ignore)(lambda x, lengths, y=None: "ran")
    here, there = torch.ones(1), torch.ones(1, device=elsewhere)
    assert pack(there, here) == pack(lengths=here, x=there) == "ran"
    with mismatch("y is on cpu"):
        pack(there, here, here)


def test_bad_uses_of_the_decorator():
    with pytest.raises(ValueError, match=r"'lenghts'.*x, lengths"):
        pw.same_device(ignore=["lenghts"])(lambda x, lengths: None)
    with pytest.raises(TypeError, match="ignore="):
        pw.same_device(["lengths"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.real_gpu  # What is counted is torch's own compilation.
def test_a_compiled_graph_is_not_broken():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        x: object

    class Model(nn.Linear):
        @pw.same_device(ignore=["lengths"])
        def forward(self, x, batch, lengths, **extra):
            device = pw.check_same_device(Sample(x), batch=batch)
            return add(super().forward(x), torch.ones(2, device=device))

    add = pw.same_device(lambda a, b: a + b)
    model = Model(2, 2)
    model.table = torch.ones(1)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def arguments(inner):
        nested = [Sample(inner), Slotted(torch.ones(1)), types.SimpleNamespace(x=torch.ones(1))]
        batch = {"nested": nested, "ordered": collections.OrderedDict(x=torch.ones(1)), "id": "a"}
        batch["itself"] = batch
        return torch.ones(2), batch, torch.ones(1, device="meta")

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        good = arguments(torch.ones(1))
        assert torch.equal(compiled(*good, more=[1]), model(*good))
    assert len(graphs) == 1
    with mismatch("batch['nested'][0].boxes is on meta"):
        torch.compile(model, backend=backend)(*arguments(torch.ones(1, device="meta")))
