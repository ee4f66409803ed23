"""`torch.compile`: Dynamo traces and sees the simulated devices, and its graphs run on them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import placewise

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
GPU = torch.device("cuda:1")
BACKENDS = ["inductor", pytest.param("aot_eager", marks=pytest.mark.slow)]


class Recorder:
    """A back end that keeps the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append((graph, [it.device for it in inputs if torch.is_tensor(it)]))
        return graph


def shifted(x):
    return x.relu() + torch.arange(2, device=x.device)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.full((2,), 2.0, device=gradient.device)


double = Double.apply


def test_a_back_end_gets_a_graph_that_names_the_gpu(any_gpu):
    backend = Recorder()
    result = torch.compile(shifted, backend=backend, fullgraph=True)(torch.ones(2, device=any_gpu))
    ((graph, devices),) = backend.graphs
    assert (result.device, result.tolist(), devices) == (any_gpu, [1, 2], [any_gpu])
    assert repr(any_gpu) in graph.code


def test_fullgraph_refuses_a_graph_break(any_gpu):
    def branching(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(torch._dynamo.exc.Unsupported, match="Data-dependent branching"):
        torch.compile(branching, fullgraph=True)(torch.ones(2, device=any_gpu))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mistake_gets_its_note(any_gpu, backend):
    def forgetful(x):
        offsets = torch.ones(2)
        return x + offsets

    with pytest.raises(RuntimeError, match="same device") as caught:
        torch.compile(forgetful, backend=backend)(torch.ones(2, device=any_gpu))
    note = caught.value.__notes__[0]
    assert note.startswith("placewise") and ("offsets = " in note or backend != "inductor")


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_gives_the_eager_gradients(any_gpu, backend):
    eager = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.GELU()).to(any_gpu)
    model, x = copy.deepcopy(eager), torch.randn(3, 2, device=any_gpu)
    for run in (eager, torch.compile(model, backend=backend, fullgraph=True)):
        run(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


@pytest.mark.usefixtures("simulation")
class TestOnCuda:
    def test_each_device_is_compiled_for_once(self):
        backend = Recorder()
        compiled = torch.compile(shifted, backend=backend)
        for device in ("cuda:0", "cuda:1", "cpu") * 2:
            assert str(compiled(torch.ones(2, device=device)).device) == device
        assert [str(devices[0]) for _, devices in backend.graphs] == ["cuda:0", "cuda:1", "cpu"]

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_every_spelling_of_a_device(self, backend):
        def moves(x):
            made = torch.tensor([1.0, 2.0], device="cuda"), torch.zeros(2, device=1), x.new_ones(2)
            moved = x.cpu(), x.cuda(), x.to("cuda:0"), x.cpu().type_as(x), x.cpu().to(x)
            return *made, *moved, x * x.is_cuda * x.get_device() * torch.cuda.is_available()

        x = torch.ones(2, device=GPU)
        compiled = torch.compile(moves, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(x), moves(x))

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_autocast_inside_and_outside(self, backend):
        def products(x):
            with torch.autocast("cuda", torch.bfloat16):
                inner = x @ x
            return inner, x @ x, (x @ x).softmax(0)

        with torch.autocast("cuda"):
            results = torch.compile(products, backend=backend)(torch.ones(2, 2, device=GPU))
        assert [it.dtype for it in results] == [torch.bfloat16, torch.float16, torch.float32]

    def test_dynamic_sizes_need_one_graph(self):
        backend = Recorder()
        compiled = torch.compile(lambda x: x.new_ones(len(x)) + x, backend=backend, dynamic=True)
        assert [compiled(torch.ones(n, device=GPU)).sum().item() for n in (2, 5)] == [4, 10]
        assert len(backend.graphs) == 1

    def test_checkpoints_and_autograd_functions(self):
        again = Double.apply

        def program(x):
            return checkpoint(shifted, again(double(Double.apply(x))), use_reentrant=False).sum()

        x = torch.ones(2, device=GPU, requires_grad=True)
        torch.compile(program, fullgraph=True)(x).backward()
        assert (x.grad.device, x.grad.tolist()) == (GPU, [8, 8])

    @pytest.mark.slow
    def test_an_optimizers_step(self):
        weights = [torch.ones(2, device=GPU, requires_grad=True) for _ in range(2)]
        steps = [torch.optim.Adam([weight], lr=0.1).step for weight in weights]
        for weight, step in zip(weights, (steps[0], torch.compile(steps[1])), strict=True):
            weight.sum().backward()
            step()
        torch.testing.assert_close(*weights)

    def test_a_default_device(self):
        with GPU:
            assert torch.compile(lambda: torch.ones(2) + 1, fullgraph=True)().device == GPU

    def test_only_a_graph_for_the_cpu_reaches_inductor(self, monkeypatch):
        import torch._inductor.compile_fx as inductor

        def generate(*_, **__):
            raise LookupError("generating code")

        monkeypatch.setattr(inductor, "_compile_fx_main", generate)
        assert torch.compile(shifted)(torch.ones(2, device=GPU)).tolist() == [1, 2]
        with pytest.raises(Exception, match="generating code"):
            torch.compile(shifted)(torch.ones(2))

    def test_the_cpu_has_the_graphs_that_it_has_without_a_simulation(self):
        backend = Recorder()
        torch.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), backend=backend)(torch.ones(2))
        ((graph, _),) = backend.graphs
        calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        assert calls == [nn.functional.linear, nn.functional.relu]


@pytest.mark.slow
def test_a_large_model_trains_without_values():
    with placewise.simulate(values=False):
        layer = nn.Linear(65536, 65536, device="cuda")
        torch.compile(layer, fullgraph=True)(layer.bias).sum().backward()
        assert (layer.weight.grad.is_cuda, layer.weight.grad.shape) == (True, layer.weight.shape)


def test_compiled_code_follows_the_machine():
    compiled = torch.compile(lambda x: x + torch.cuda.device_count(), backend="eager")
    before = torch.cuda.device_count()
    for gpus in (1, 2):
        with placewise.simulate(gpus=gpus):
            assert compiled(torch.zeros(())).item() == gpus
    assert compiled(torch.zeros(())).item() == before


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_simulation_imports_no_compiler(python, device):
    result = python(
        "-c",
        "import sys, torch, placewise\n"
        f"with placewise.simulate(device='{device}'): torch.ones(1, device='{device}') + 1\n"
        "print({'torch._dynamo', 'torch._inductor', 'triton'} & set(sys.modules))",
    )
    assert result.stdout == "set()\n", result.stderr
