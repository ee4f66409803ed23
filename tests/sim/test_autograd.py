"""Gradients arrive on their tensor's device, wherever Python meets them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import placewise

pytestmark = pytest.mark.usefixtures("simulation")
GPU0, GPU1, CPU = map(torch.device, ("cuda:0", "cuda:1", "cpu"))


def leaf(device, *shape):
    return torch.ones(shape, device=device, requires_grad=True)


def test_gradients_flow_back_across_devices():
    host, first, second, scalar = leaf(CPU, 2), leaf(GPU0, 2), leaf(GPU1, 2), leaf(CPU)
    leaves = host, first, second, scalar

    def loss():
        return (((host.cuda() + first).to(GPU1) + second) * scalar).sum()

    loss().backward()
    for gradients in ([t.grad for t in leaves], torch.autograd.grad(loss(), leaves)):
        assert [g.device for g in gradients] == [CPU, GPU0, GPU1, CPU]
        assert [g.sum().item() for g in gradients] == [2, 2, 2, 6]


def test_hooks_see_each_gradient_on_its_device():
    host, seen = leaf(CPU, 2), []
    first = host.cuda()
    second = first.to(GPU1)
    for tensor in (host, first, second):
        tensor.register_hook(lambda g: seen.append(g.device) or g + torch.ones(2, device=g.device))
    second.sum().backward()
    assert seen == [GPU1, GPU0, CPU]
    assert host.grad.tolist() == [4, 4]


def test_a_hook_follows_its_parameter_to_the_gpu():
    layer, seen = nn.Linear(2, 2), []
    layer.weight.register_hook(lambda g: seen.append(g.device))
    layer.register_full_backward_hook(lambda _, gi, go: seen.extend(g.device for g in gi + go))
    layer.to(GPU1)(leaf(GPU1, 2)).sum().backward()
    assert seen == [GPU1] * 3


def test_a_hook_on_a_node_raises_no_alarm():
    weight = leaf(GPU0, 2)
    result = weight * 2
    result.grad_fn.register_prehook(lambda gradients: (gradients[0] * weight.detach() * 3,))
    result.exp().log().sum().backward()
    assert weight.grad.tolist() == pytest.approx([6, 6])


def test_a_hook_may_not_change_the_device():
    weight = leaf(GPU0, 2)
    weight.register_hook(lambda gradient: gradient.cpu())
    with pytest.raises(RuntimeError, match=r"changed the type of value \(was torch.cuda.Float"):
        weight.sum().backward()


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, tensor, back):
        ctx.back = back
        return tensor.to(GPU1) * factor

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.device == GPU1
        return None, gradient.to(ctx.back), None


def test_a_custom_function_must_return_gradients_where_its_inputs_were():
    weight, scalar = leaf(GPU0, 2), leaf(GPU0)
    Send.apply(2, weight, GPU0).sum().backward()
    Send.apply(2, scalar, CPU).backward()  # The engine moves a scalar.
    assert weight.grad.device == scalar.grad.device == GPU0
    message = (
        "SendBackward returned an invalid gradient at index 0 - expected device cuda:0 but got"
    )
    with pytest.raises(RuntimeError, match=message):
        Send.apply(2, weight, CPU).sum().backward()


def test_cpu_work_in_a_watched_backward_stays_on_the_cpu():
    class Lost(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor * 2)
        backward = staticmethod(lambda ctx, gradient: gradient.cpu() * torch.ones(2))

    with placewise.simulate(record=True), pytest.raises(RuntimeError, match="invalid gradient"):
        Lost.apply(leaf(GPU0, 2)).sum().backward()


def test_given_gradients_are_checked():
    weight = leaf(GPU0, 2)
    with pytest.raises(RuntimeError, match="expected device cuda:0 but got cpu"):
        (weight * 2).backward(torch.ones(2))
    with pytest.raises(RuntimeError, match="device type 'cpu' to a tensor with device type 'cuda'"):
        weight.grad = torch.ones(2)
    with pytest.raises(
        RuntimeError, match="index '1' to a tensor located on device with index '0'"
    ):
        weight.grad = torch.ones(2, device=GPU1)


def test_module_to_moves_gradients_that_nobody_has_read():
    layer = nn.Linear(2, 2).cuda()
    layer(leaf(GPU0, 2)).sum().backward()
    assert layer.cpu().weight.grad.device == CPU


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_gpus_random_numbers(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.LayerNorm(8)).to(GPU1)

    def gradient(run):
        torch.manual_seed(0)
        given = leaf(GPU1, 4, 8)
        run(given).square().sum().backward()
        return given.grad

    replayed = gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(replayed, gradient(block))


def test_checkpointing_under_autocast():
    block = nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1), nn.Linear(2, 2)).cuda()
    with torch.autocast("cuda"):
        result = checkpoint(block, leaf(GPU0, 2, 2), use_reentrant=False)
    result.sum().backward()
    assert (result.dtype, block[0].weight.grad.device) == (torch.float16, GPU0)


@pytest.mark.parametrize("pinned", [True, False])
def test_activations_can_be_parked_on_the_cpu(pinned):
    weight = leaf(GPU0, 2)
    with torch.autograd.graph.save_on_cpu(pin_memory=pinned):
        loss = weight.exp().square().sum()
    loss.backward()
    torch.testing.assert_close(weight.grad, 2 * (2 * weight.detach()).exp())


def test_saved_results_are_on_the_gpu_when_packed():
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.device), lambda _: None):
        leaf(GPU1, 2).exp().softmax(dim=0)
    assert seen == [GPU1, GPU1]


@pytest.mark.parametrize("forward", [torch.exp, torch.sin, lambda x: x @ x])
@pytest.mark.parametrize("device", [CPU, GPU0])
def test_a_saved_tensor_must_come_back_to_its_gpu(forward, device):
    with saved_tensors_hooks(lambda t: t.to(device), lambda t: t):
        loss = forward(leaf(GPU1, 2)).sum()
    with pytest.raises(RuntimeError, match=f"(?s)cuda:1 and {device}!.*unpack hook move"):
        loss.backward()


def test_the_hooks_of_one_saved_tensor_are_checked_too():
    y = leaf(GPU0, 2).sin()
    y.grad_fn._raw_saved_self.register_hooks(lambda t: t.cpu(), lambda t: t)
    assert y.grad_fn._saved_self.is_cpu
    with pytest.raises(RuntimeError, match="SinBackward0 saved this tensor on cuda:0"):
        y.sum().backward()


def test_what_may_be_unpacked_to_the_cpu():
    class Moves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x / 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cuda()

    x, two = leaf(GPU0, 2), torch.tensor(2.0, device=GPU0)
    with saved_tensors_hooks(lambda t: t.cpu(), lambda t: t):
        loss = (Moves.apply(x)[torch.tensor([1], device=GPU0)] * two).sum()
    with torch.autograd.graph.save_on_cpu():
        loss = loss.square()
    loss.backward()
    assert x.grad.tolist() == [0, 4]


def moved_in_between(layer, shape, start, *stops):
    given = leaf(start, *shape)
    loss = layer.to(start)(given).square().sum()
    for device in stops:
        layer.to(device)
    loss.backward()
    return given.grad


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("start, stop", [(GPU0, CPU), (CPU, GPU0), (GPU0, GPU1)])
@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(2), lambda: nn.Conv1d(2, 2, 1)])
def test_a_module_must_be_in_backward_where_it_was_in_forward(make, start, stop, trained):
    layer = make().requires_grad_(trained)
    with pytest.raises(RuntimeError, match=f"(?s){start} and {stop}!.*only after backward"):
        moved_in_between(layer, (2, 2), start, stop)
    assert moved_in_between(layer, (2, 2), start, stop, start).device == start
    assert moved_in_between(layer, (2, 2), stop).device == stop


def test_a_linear_layer_keeps_its_old_weight_and_gets_gradients_on_the_old_device():
    layer = nn.Linear(2, 2)
    assert moved_in_between(layer, (2, 2), GPU0, CPU).device == GPU0
    assert (layer.weight.device, layer.weight.grad.device) == (CPU, GPU0)
    with pytest.raises(RuntimeError, match=r"(?s)cuda:0 and cpu!.*was on cuda:0 in forward"):
        moved_in_between(layer, (2, 2), GPU0, CPU)


@pytest.mark.parametrize("trained", [True, False])
def test_a_hook_may_bring_an_offloaded_module_back(trained):
    layer = nn.LayerNorm(2).requires_grad_(trained)
    layer.register_forward_pre_hook(lambda *_: layer.cuda() and None)
    layer.register_forward_hook(lambda *_: layer.cpu() and None)
    layer.register_full_backward_pre_hook(lambda *_: layer.cuda() and None)
    given = leaf(GPU0, 2)
    for loss in [layer(given).sum() for _ in range(3)]:
        loss.backward()
        layer.cpu()
    assert given.grad.device == GPU0


@pytest.mark.parametrize("trained", [True, False])
def test_a_graph_from_before_a_move_does_not_count_against_a_later_one(trained):
    layer = nn.LayerNorm(2).requires_grad_(trained)
    earlier = layer(leaf(CPU, 2))
    assert moved_in_between(layer, (2, 2), GPU0).device == GPU0
    assert earlier.is_cpu


def test_a_forward_in_another_thread_is_not_taken_for_an_older_one():
    layer = nn.LayerNorm(2)
    earlier = layer(leaf(CPU, 2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(layer.cuda(), leaf(GPU0, 2)).result().sum().backward()
    assert layer.weight.grad.device == GPU0 != earlier.device


def test_a_gradient_must_follow_its_leaf():
    weight = leaf(CPU, 2)
    weight.sum().backward()
    weight.data = weight.data.cuda()
    with pytest.raises(RuntimeError, match=r"(?s)cuda:0 and cpu!.*move .grad along"):
        weight.sum().backward()
    weight.grad.data = weight.grad.cuda()
    weight.sum().backward()
    weight.grad.data = weight.grad.cpu()
    with pytest.raises(RuntimeError, match="cuda:0 and cpu!"):
        weight.sum().backward()


def test_formulas_that_need_no_moved_tensor_raise_no_alarm():
    weight, scalar, index = leaf(GPU0, 2), leaf(GPU0), torch.tensor([1], device=GPU0)
    loss = (weight.gather(0, index) * scalar + weight.exp()).sum()
    weight.data, scalar.data = weight.cpu(), scalar.cpu()
    loss.backward()
    assert weight.grad.tolist() == pytest.approx([torch.e, torch.e + 2])


def test_a_saved_tensor_of_which_only_the_size_is_read_may_be_anywhere():
    signal = leaf(GPU0, 4)
    with saved_tensors_hooks(lambda t: t.cpu(), lambda t: t):
        spectrum = torch.fft.rfft(signal)
    spectrum.real.sum().backward()
    assert signal.grad.tolist() == pytest.approx([3, 0, 1, 0], abs=1e-6)


def to_cpu(gradients, *_):
    return tuple(gradient.cpu() for gradient in gradients)


@pytest.mark.parametrize("way", ["register_hook", "register_prehook"])
def test_a_hook_of_a_node_may_not_change_the_device(way):
    result = leaf(GPU0, 2).sin()
    getattr(result.grad_fn, way)(to_cpu)
    with pytest.raises(RuntimeError, match="hook 'to_cpu' has changed the type of value"):
        result.sum().backward()
    for weight in (leaf(CPU, 2), leaf(GPU0, 2)):  # Here the node is on the CPU.
        result = weight.cpu().sin()
        getattr(result.grad_fn, way)(to_cpu)
        result.cuda().sum().backward()
        assert weight.grad.device == weight.device


@pytest.mark.parametrize("way", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_hook_of_a_module_may_not_change_the_device(way):
    layer = nn.Tanh()
    getattr(layer, way)(lambda _, gradients, *__: to_cpu(gradients))
    layer(leaf(CPU, 2)).cuda().sum().backward()
    with pytest.raises(RuntimeError, match=r"was torch.cuda.FloatTensor got torch.FloatTensor"):
        layer(leaf(GPU0, 2)).sum().backward()


def test_a_hook_may_not_hand_a_formula_a_gradient_on_another_gpu():
    result = leaf(GPU0, 2).sin()
    result.register_hook(lambda gradient: gradient.to(GPU1))
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1!"):
        result.sum().backward()


def test_gradients_between_edges_are_on_the_gpu():
    """As torch's pipelines compute those of the weights apart from those of the inputs."""
    weight, x, kept = leaf(GPU1, 2), leaf(GPU1, 2), []
    y = weight * x
    y.grad_fn.register_prehook(kept.extend)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    [gradient] = torch.autograd.grad([get_gradient_edge(y)], [get_gradient_edge(weight)], kept[:1])
    assert gradient.device == GPU1


def function(x):
    return (x.sin() * torch.arange(3, device=x.device)).sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.func.grad(function)(x),
        lambda x: torch.func.vmap(torch.func.grad(function))(x.expand(2, 3)),
        lambda x: torch.func.hessian(function)(x),
        lambda x: torch.func.jvp(function, (x,), (x,))[1],
        lambda x: torch.func.functionalize(function)(x),
        lambda x: torch.func.grad(lambda y: function(y.cpu()))(x),
        lambda x: torch.autograd.functional.hessian(function, x, vectorize=True),
        lambda x: torch.autograd.functional.jacobian(
            function, x, vectorize=True, strategy="forward-mode"
        ),
    ],
)
def test_function_transforms(transform):
    result = transform(torch.ones(3, device=GPU1))
    assert result.device == GPU1
    torch.testing.assert_close(result.cpu(), transform(torch.ones(3)))


def test_a_mistake_under_vmap_is_caught():
    with pytest.raises(RuntimeError, match="same device"):
        torch.vmap(lambda x: x + torch.ones(3))(torch.ones(2, 3, device=GPU0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3, device=GPU1), torch.ones(3, device=GPU1))
        assert forward_ad.unpack_dual(function(dual)).tangent.device == GPU1
    assert torch.autograd.gradcheck(
        function, leaf(GPU0, 3).double(), check_batched_grad=True, check_forward_ad=True
    )
