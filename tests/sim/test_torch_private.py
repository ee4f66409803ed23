"""What the simulator assumes of torch. After an upgrade, a failure here names what changed."""

import gc

import torch
from torch.overrides import TorchFunctionMode

from placewise._sim.core import torch_private


def test_a_storage_keeps_its_python_attributes():
    tensor = torch.ones(2)
    tensor.untyped_storage().mark = 1
    gc.collect()
    assert tensor[1:].untyped_storage().mark == 1


def test_a_mode_is_popped_while_it_handles_a_call_and_stays_on_in_backward():
    depths = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            depths.append(torch_private.function_depth())
            return func(*args, **(kwargs or {}))

    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: depths.append(torch_private.function_depth()))
    seed = torch.ones(())
    with Mode():
        result = leaf.exp()
        assert depths == [0]
        torch.autograd.Variable._execution_engine.run_backward(
            (result,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    assert depths == [0, 1]


def test_nothing_else_uses_the_dispatch_key_that_autocast_borrows():
    assert not torch._C._dispatch_get_registrations_for_dispatch_key("AutocastIPU")


def test_a_cpu_generators_state_opens_with_its_seed():
    state = torch.Generator().manual_seed(7).get_state()
    assert state[:8].view(torch.int64).item() == 7


def test_a_fake_mode_is_noticed():
    with torch._subclasses.FakeTensorMode():
        assert torch_private.faking()
    assert not torch_private.faking()


def test_functorchs_wrappers_can_be_opened():
    outer, seen = torch.ones(2), []
    torch.vmap(lambda inner: seen.append(torch_private.unwrapped(inner)) or inner)(outer)
    assert seen[0] is outer
