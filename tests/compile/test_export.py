"""`torch.export` on a GPU's module, and programs that are saved, loaded and moved."""

import io

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass

import placewise

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
GPU = torch.device("cuda:1")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("scale", torch.ones(2), persistent=False)

    def forward(self, x):
        offsets = torch.arange(2, device=x.device).to(x.dtype)
        return self.layer(x) * self.scale + offsets + torch.tensor([1.0, 2.0], device=x.device)


def exported(device, **options):
    model, x = Positions().to(device), torch.ones(3, 2, device=device)
    return torch.export.export(model, (x,), **options), model, x


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_program_names_its_gpu(any_gpu, strict):
    program, model, x = exported(any_gpu, strict=strict)
    assert repr(any_gpu) in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_program_is_saved_and_loaded(any_gpu):
    (program, model, x), file = exported(any_gpu), io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file)
    assert loaded.state_dict["layer.weight"].device == any_gpu
    torch.testing.assert_close(loaded.module()(x), model(x))


@pytest.mark.usefixtures("simulation")
class TestOnCuda:
    @pytest.mark.slow
    def test_a_program_is_decomposed_with_a_dynamic_size(self):
        program, model, _ = exported(GPU, dynamic_shapes=[{0: torch.export.Dim("batch")}])
        x = torch.randn(5, 2, device=GPU)
        torch.testing.assert_close(program.run_decompositions().module()(x), model(x))

    @pytest.mark.parametrize(("first", "then"), [("cpu", GPU), (GPU, "cuda:0"), (GPU, "cpu")])
    def test_only_the_pass_moves_the_devices_in_a_graph(self, first, then):
        program, model, x = exported(first)
        expected = model(x).to(then)
        with pytest.raises(RuntimeError, match=r"same device|device mismatch"):
            program.module().to(then)(x.to(then))
        moved = move_to_device_pass(program, then).module()
        torch.testing.assert_close(moved(x.to(then)), expected)

    def test_a_mistake_is_found_while_exporting(self):
        with pytest.raises(RuntimeError, match="device") as caught:
            torch.export.export(Positions(), (torch.ones(3, 2, device=GPU),))
        assert "self.layer(x)" in caught.value.__notes__[0]

    def test_ahead_of_time_compilation_is_not_simulated(self):
        import torch._inductor

        with pytest.raises(placewise.NotSimulatedError, match="AOTInductor"):
            torch._inductor.aoti_compile_and_package(exported(GPU)[0])
