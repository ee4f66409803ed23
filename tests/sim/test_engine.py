"""The engine shows its own faults, and keeps to its layers."""

import dataclasses
import sys

import pytest
import torch

import placewise
from placewise._sim.core.events import Watcher
from placewise._sim.core.machine import current
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.dispatch.plans import plans


@pytest.mark.parametrize("typo", [AttributeError, IndexError, TypeError])
def test_a_fault_in_a_rule_is_raised(simulation, monkeypatch, typo):
    def rule(*tensors):
        raise typo("in the rule")

    plan = plans[torch.atan2]
    faulty = dataclasses.replace(plan, needs=plan.needs._replace(rule=rule), row_dtypes=None)
    monkeypatch.setitem(plans.known, torch.atan2, faulty)
    x = torch.ones(2, device="cuda")
    with pytest.raises(typo, match="in the rule"):
        torch.atan2(x, x)


def test_a_second_handler_for_a_name_is_an_error():
    handlers, patches = Handlers(), TorchPatches()
    handlers("add")(print)
    patches.handle(handlers)
    with pytest.raises(ValueError, match="add"):
        patches.handle(handlers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("text", ["not supported on CPU", "\"exp\" not implemented for 'Half'"])
def test_a_hook_runs_once_whatever_its_error_says(simulation, text, dtype):
    calls = []

    def pack(tensor):
        calls.append(tensor)
        raise RuntimeError(text)

    x = torch.ones(2, device="cuda", dtype=dtype, requires_grad=True)
    with (
        torch.autograd.graph.saved_tensors_hooks(pack, print),
        pytest.raises(RuntimeError) as error,
    ):
        x.exp()
    assert (str(error.value), len(calls)) == (text, 1)


def test_what_starts_before_torch_loads_no_torch(python):
    modules = "options errors patching report.output children.delivery run.program"
    imports = "; ".join(f"import placewise._{name}" for name in modules.split())
    done = python("-c", f"{imports}; import placewise._cli, sys; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
def test_each_function_that_is_provided_for_cpu_builds_exists_in_a_cuda_build(monkeypatch):
    """Or a new name for it in torch would go unnoticed."""
    provide, absent = TorchPatches.provide, []

    def spy(self, owner, name, function):
        absent.extend([] if hasattr(owner, name) else [name])
        provide(self, owner, name, function)

    monkeypatch.setattr(TorchPatches, "provide", spy)
    with placewise.simulate():
        assert absent == ["_get_device_properties"]  # C++ adds it when the driver starts.


def test_a_jagged_cpu_tensor_works_while_every_operator_is_watched(simulation):
    class Thorough(Watcher):
        def needs_operators(self, tensors):
            return True

    current().watch(Thorough())
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert [len(part) for part in jagged.unbind()] == [2, 4]


def test_a_wrapper_of_meta_tensors_is_never_taken_to_be_on_a_gpu(monkeypatch):
    """torch keeps one for all jagged tensors, and may have made it before any simulation."""
    from torch.nested._internal import nested_tensor

    monkeypatch.setattr(nested_tensor, "_dummy_instance", None)
    nested_tensor._nt_view_dummy()
    for device in ("mps:0", "cuda:0"):
        with placewise.simulate(device=device[:-2]):
            rows = [torch.ones(length, 2, device=device) for length in (2, 3)]
            assert str(torch.nested.nested_tensor(rows, layout=torch.jagged).device) == device


@pytest.mark.parametrize("options", [{}, {"record": True}, {"values": False}])
def test_a_kernel_that_conjugates_for_itself_has_the_cpus_values(options):
    matrix = torch.randn(3, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    expected = torch.linalg.pinv(matrix)
    with placewise.simulate(**options):
        for _ in range(2):  # The first call takes the exact path.
            torch.testing.assert_close(torch.linalg.pinv(matrix.cuda()).cpu(), expected)
