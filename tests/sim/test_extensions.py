"""The ways in which programs extend or compile torch."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import placewise

pytestmark = [
    pytest.mark.usefixtures("simulation"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
GPU = torch.device("cuda:1")


def gpu(*shape):
    return torch.ones(shape, device=GPU)


class Plain(torch.Tensor):
    pass


class Quiet(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


class Boxed:
    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda box: box.tensor, args), **(kwargs or {}))
        return cls(result + torch.zeros(result.shape, device=result.device))


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda outer: outer.inner, args), **(kwargs or {}))
        return tree_map_only(
            torch.Tensor, lambda t: cls(t + torch.zeros_like(t, device=t.device)), result
        )


class Traceable(Wrapper):
    def __tensor_flatten__(self):
        return ["inner"], None


def test_a_subclass_keeps_its_class_and_is_judged():
    tensor = torch.ones(2).as_subclass(Plain).to(GPU)
    result = nn.functional.relu(tensor) + gpu(2)
    assert (type(result), result.device) == (Plain, GPU)
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)


def test_a_subclass_that_turns_modes_off_raises_no_alarm():
    assert (gpu(2).as_subclass(Quiet).exp() + gpu(2)).device == GPU


def test_an_object_with_torch_function_goes_first():
    assert nn.functional.relu(torch.add(Boxed(gpu(2)), gpu(2))).tensor.device == GPU
    with pytest.raises(RuntimeError, match="same device"):
        torch.add(Boxed(gpu(2)), torch.ones(2))


@pytest.mark.parametrize("kind", [Wrapper, Traceable])
def test_a_wrapper_subclass(kind):
    wrapper = kind(torch.ones(2)).to(GPU).requires_grad_()
    assert wrapper.device == wrapper.inner.device == wrapper.double().inner.device == GPU
    (wrapper * gpu(2)).sum().backward()
    assert wrapper.grad.device == wrapper.grad.inner.device == GPU
    assert wrapper.cpu().inner.is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        wrapper + torch.ones(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(layout):
    matrix = torch.eye(2).to_sparse(layout=layout).to(GPU)
    assert matrix.device == matrix.values().device == (matrix * 2).device == GPU
    assert (matrix @ gpu(2, 2)).device == GPU and matrix.cpu().to_dense().is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        matrix @ torch.ones(2, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    rows = [torch.ones(1, 2), torch.ones(3, 2)]
    for nested in (
        torch.nested.nested_tensor(rows, layout=layout, device=GPU),
        torch.nested.nested_tensor(rows, layout=layout).to(GPU),
        torch.nested.as_nested_tensor([row.to(GPU) for row in rows], layout=layout),
    ):
        result = nn.Linear(2, 2).to(GPU)(nested).relu()
        assert result.device == result.unbind()[1].device == GPU
        assert result.to_padded_tensor(0.0).device == GPU
        assert result.cpu().unbind()[0].is_cpu


def shifted(x):
    return nn.functional.relu(x) + torch.arange(2, device=x.device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return shifted(self.layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "compiler",
    [
        torch.jit.script,
        lambda program: torch.jit.trace(program, gpu(2)),
        torch.fx.symbolic_trace,
        lambda program: torch.compile(program, fullgraph=True),
    ],
)
@pytest.mark.parametrize("program", [lambda: shifted, lambda: Net().to(GPU)])
def test_compiled_programs(compiler, program):
    original, given = program(), gpu(2).requires_grad_()
    result = compiler(original)(given)
    torch.testing.assert_close(result, original(given))
    assert torch.autograd.grad(result.sum(), given)[0].device == GPU


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_that_computes_with_sizes():
    traced = torch.jit.trace(lambda x: x * x.size(0) + x.new_ones(x.size(0)), gpu(2))
    assert (traced(gpu(3)).device, traced(gpu(3)).tolist()) == (GPU, [4, 4, 4])


def test_a_graph_from_make_fx():
    from torch.fx.experimental.proxy_tensor import make_fx

    assert make_fx(shifted)(gpu(2))(gpu(2)).device == GPU


@pytest.mark.parametrize("record", [False, True])
def test_a_higher_order_operator(record):
    with placewise.simulate(gpus=2, record=record):
        assert torch.cond(gpu(1).sum() > 0, shifted, torch.neg, (gpu(2),)).tolist() == [1, 2]


def test_compiled_code_is_judged():
    with pytest.raises(RuntimeError, match="same device"):
        torch.compile(lambda x: x + torch.ones(2))(gpu(2))


@torch.library.custom_op("placewise_tests::shift", mutates_args=())
def shift(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y + torch.ones(2, device=x.device)


shift.register_autograd(lambda ctx, gradient: (gradient * 2, gradient))


@torch.library.custom_op("placewise_tests::which", mutates_args=(), device_types="cpu")
def which(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x)


which.register_kernel("cuda")(lambda x: torch.ones(x.shape, device=x.device))


def test_custom_operators():
    given = gpu(2).requires_grad_()
    result = torch.ops.placewise_tests.shift(given, given)
    result.sum().backward()
    assert (result.device, given.grad.device, given.grad.tolist()) == (GPU, GPU, [3, 3])
    assert (which(gpu(1)).item(), which(torch.ones(1)).item()) == (1, 0)
    with pytest.raises(RuntimeError, match="same device"):
        shift(gpu(2), torch.ones(2))


def test_a_custom_operators_autocast_rule():
    @torch.library.custom_op("placewise_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    torch.library.register_autocast("placewise_tests::double", "cuda", torch.float16)
    with torch.autocast("cuda"):
        assert (double(gpu(2)).dtype, double(torch.ones(2)).dtype) == (torch.half, torch.float)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_profiler_takes_the_cuda_activity():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        gpu(2, 2) @ gpu(2, 2)
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")


def test_a_dispatch_mode_of_the_programs():
    from torch.utils.flop_counter import FlopCounterMode

    layer = nn.Linear(4, 4, bias=False).to(GPU)
    with FlopCounterMode(display=False) as counter:
        layer(gpu(4, 4)).sum().backward()
    assert (counter.get_total_flops(), layer.weight.grad.device) == (256, GPU)


def test_fake_tensors_keep_their_own_devices():
    with torch._subclasses.FakeTensorMode():
        assert (torch.ones(2, device=GPU) + 1).device == GPU
