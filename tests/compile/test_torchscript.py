"""Scripted modules and traces are checked like other code, and keep the devices written in them."""

import copy
import io
import zipfile

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
GPU = torch.device("cuda:1")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, scale: float = 2.0):
        return self.layer(x) * scale + torch.arange(2, device=x.device)


class Forgetful(nn.Module):
    def forward(self, x):
        offsets = torch.ones(2)
        return x + offsets


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.norm, self.rnn = nn.BatchNorm1d(2), nn.GRU(2, 2)

    def forward(self, x):
        self.calls += 1
        rows: list[torch.Tensor] = []
        for row in self.rnn(self.norm(x))[0]:
            rows.append(row.to(torch.float16).type_as(x) + torch.tensor([1, 2], device=x.device))
        stacked = torch.stack(rows).contiguous(memory_format=torch.contiguous_format)
        stacked[stacked > 2] = 0.0
        values, _ = stacked.max(0)
        return {"values": values, "host": values.cpu(), "back": values.cpu().to(x.device)}


def test_a_scripted_module_trains(any_gpu):
    eager = Busy().to(any_gpu)
    scripted, x = torch.jit.script(copy.deepcopy(eager)), torch.randn(3, 2, device=any_gpu)
    results = [model(x) for model in (eager, scripted)]
    torch.testing.assert_close(*results)
    assert [it.device.type for it in results[1].values()] == [any_gpu.type, "cpu", any_gpu.type]
    for result in results:
        result["back"].sum().backward()
    torch.testing.assert_close(scripted.norm.weight.grad, eager.norm.weight.grad)
    assert scripted.calls == 1


def test_a_mistake_in_a_scripted_module_names_its_lines(any_gpu):
    with pytest.raises(RuntimeError, match="same device") as caught:
        torch.jit.script(Forgetful())(torch.ones(2, device=any_gpu))
    assert "offsets = torch.ones(2)" in caught.value.__notes__[0]
    assert any("return x + offsets" in str(entry.statement) for entry in caught.traceback)


@pytest.mark.usefixtures("simulation")
class TestOnCuda:
    def test_arguments_are_bound_as_torchscript_binds_them(self):
        scripted, x = torch.jit.script(Positions().to(GPU)), torch.ones(2, device=GPU)
        assert torch.equal(scripted(x), scripted(scale=2, x=x))
        with pytest.raises(RuntimeError, match="missing value"):
            scripted()
        with pytest.raises(RuntimeError, match="same device"):
            scripted(x.cpu())

    def test_a_script_may_be_the_first_to_use_the_gpu(self):
        unit = torch.jit.CompilationUnit("def f(x):\n    y = x.cuda()\n    return y, y.is_cuda\n")
        moved, is_cuda = unit.f(torch.ones(1))
        assert (str(moved.device), is_cuda) == ("cuda:0", True)

    @pytest.mark.parametrize(("first", "then"), [("cpu", GPU), (GPU, "cuda:0"), (GPU, "cpu")])
    def test_a_trace_keeps_the_device_it_was_made_on(self, first, then):
        traced = torch.jit.trace(Positions().to(first), torch.ones(2, device=first))
        assert f'torch.device("{first}")' in traced.code
        with pytest.raises(RuntimeError, match="same device"):
            traced.to(then)(torch.ones(2, device=then))

    def test_a_trace_keeps_a_move_that_had_nothing_to_do(self):
        traced = torch.jit.trace(lambda x: x.to(GPU) + 1, torch.ones(2, device=GPU))
        assert traced(torch.ones(2)).device == GPU

    def test_a_trace_that_names_no_device_runs_on_any(self):
        def portable(x, y):
            return x.new_ones(2) + torch.zeros_like(x) + y.type_as(x) * x.size(0) / 2

        traced = torch.jit.trace(portable, (torch.ones(2, device=GPU), torch.ones(2)))
        for device in ("cpu", "cuda:0"):
            result = traced(torch.ones(2, device=device), torch.ones(2))
            assert (str(result.device), result.tolist()) == (device, [2, 2])

    def test_a_trace_of_a_script(self):
        scripted, x = torch.jit.script(Positions().to(GPU)), torch.ones(2, device=GPU)
        traced = torch.jit.trace(nn.Sequential(scripted, nn.ReLU()), x)
        torch.testing.assert_close(traced(x), scripted(x).relu())

    @pytest.mark.parametrize("place", [None, "cpu", "cuda:0"])
    def test_saving_and_loading(self, place, tmp_path):
        torch.jit.save(torch.jit.script(Positions().to(GPU)), tmp_path / "m.pt", {"note": "a"})
        extra = {"note": ""}
        loaded = torch.jit.load(tmp_path / "m.pt", place, extra)
        device = torch.device(place or GPU)
        assert loaded.layer.weight.device == loaded(torch.ones(2, device=device)).device == device
        assert extra == {"note": b"a"}

    def test_a_traces_constants_are_loaded_onto_the_gpu(self):
        table, file = torch.ones(2, device=GPU), io.BytesIO()
        torch.jit.save(torch.jit.trace(lambda x: x + table, table + 1), file)
        for place in (None, GPU):
            assert torch.jit.load(io.BytesIO(file.getvalue()), place)(table).tolist() == [2, 2]

    def test_a_file_whose_storages_name_a_gpu(self):
        saved, changed = torch.jit.script(Positions()).save_to_buffer(), io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(changed, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))
        changed.seek(0)
        assert torch.jit.load(changed).layer.bias.device == GPU

    @pytest.mark.parametrize("name", ["deepcopy", "freeze", "optimize_for_inference"])
    def test_a_derived_module_stays_on_its_gpu(self, name):
        model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).to(GPU).eval()
        derived = getattr(torch.jit, name, copy.deepcopy)(torch.jit.script(model))
        x = torch.randn(1, 1, 2, 2, device=GPU)
        torch.testing.assert_close(derived(x), model(x))

    def test_work_that_is_forked_raises_no_alarm(self):
        text = "def f(x):\n    return torch.jit.wait(torch.jit.fork(torch.neg, x)) + x\n"
        assert torch.jit.CompilationUnit(text).f(torch.ones(1, device=GPU)).device == GPU

    def test_a_method_of_a_class_written_in_cpp(self):
        torch.ones(1, device=GPU)
        assert torch.classes.profiling._ScriptProfile()._dump_stats() == []

    def test_autocast_reaches_a_trace(self):
        x = torch.ones(2, device=GPU)
        traced = torch.jit.trace(nn.Linear(2, 2).to(GPU), x)
        with torch.autocast("cuda"):
            assert traced(x).dtype == torch.float16

    def test_make_fx_writes_down_each_device(self):
        def both(x):
            return (x + torch.ones(2, device=x.device)).cpu() + torch.ones(2)

        graph = make_fx(both)(torch.ones(2, device=GPU))
        named = [
            str(node.kwargs["device"]) for node in graph.graph.nodes if "device" in node.kwargs
        ]
        assert named == ["cuda:1", "cpu", "cpu"]
        assert graph(torch.ones(2, device=GPU)).tolist() == [3, 3]
