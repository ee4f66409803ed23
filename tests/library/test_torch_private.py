"""What the library assumes of torch's private API. A failure here means that torch has changed."""

import pytest
import torch
from torch import nn

from placewise import _torch_private as private


def test_pytree_nodes():
    node = private.pytree_node(dict)
    children, context = node.flatten_fn({"a": 1})
    assert node.unflatten_fn([children[0] + 1], context) == {"a": 2}
    assert private.pytree_node(complex) is None


@pytest.mark.slow
def test_the_mark_of_a_constant_result():
    ours = private.constant_when_compiled(lambda: 0)
    assert vars(ours) == vars(torch.compiler.assume_constant_result(lambda: 0))


def test_a_modules_tables_are_live():
    module, weight, mean = nn.BatchNorm1d(1), nn.Parameter(torch.ones(1)), torch.ones(1)
    tables = {name: table for table, name, *_ in private.module_tensors(module, private.REGISTERED)}
    tables["weight"]["weight"], tables["running_mean"]["running_mean"] = weight, mean
    assert module.weight is weight
    assert module.running_mean is mean


def test_modules_convert_through_one_method():
    assert not private.overrides_apply(nn.Linear(1, 1))
    module = nn.GRU(1, 1)
    assert private.overrides_apply(module)
    private.call_apply(module, lambda tensor: tensor.double())
    assert module.weight_ih_l0.dtype == torch.float64


def test_which_tensors_take_new_data():
    jagged = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    assert private.has_inner_tensors(jagged)
    assert private.accepts_data(torch.ones(1), torch.ones(2).double())
    assert not private.accepts_data(torch.ones(1), torch.ones(1, device="meta"))


def test_a_swap_there_and_back_keeps_the_gradient_accumulator():
    weight, other = nn.Parameter(torch.ones(1)), torch.ones(2, device="meta")
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    private.swap_contents(weight, other)
    assert (type(weight), weight.is_meta, other.is_cpu) == (nn.Parameter, True, True)
    private.swap_contents(weight, other)
    assert torch.autograd.graph.get_gradient_edge(weight).node is accumulator
    assert accumulator.variable is weight
