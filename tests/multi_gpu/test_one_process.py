"""Several GPUs in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.cuda import comm, nccl

import placewise as pw


@pytest.fixture(autouse=True)
def _three_gpus():
    with pw.simulate(gpus=3):
        yield


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def assert_same_gradients(model, expected):
    for parameter, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert parameter.grad.device == parameter.device
        torch.testing.assert_close(parameter.grad.cpu(), other.grad)


def placed(tensors):
    return [(tensor.get_device(), tensor.tolist()) for tensor in tensors]


@pytest.mark.filterwarnings("ignore:Using -1 to represent CPU")  # torch warns itself.
@pytest.mark.parametrize("start", ["cpu", "cuda:0", "cuda:2"])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_data_parallel_computes_what_one_device_does(start, rows):
    expected, model = new_model(), nn.DataParallel(new_model().cuda(), output_device=1)
    seen = []
    model.module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].get_device()))
    batch = torch.randn(rows, 4, requires_grad=True)
    moved = batch.detach().to(start).requires_grad_()
    output = model(moved)
    output.square().sum().backward()
    expected(batch).square().sum().backward()

    assert output.device == torch.device("cuda:1")
    assert sorted(seen) == list(range(min(rows, 3)))
    assert_same_gradients(model, expected)
    assert moved.grad.device == moved.device
    torch.testing.assert_close(moved.grad.cpu(), batch.grad)


def test_data_parallel_carries_autocast_and_keeps_the_first_replicas_statistics():
    model = nn.DataParallel(nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1)).cuda())
    with torch.autocast("cuda"):
        assert model(torch.arange(6.0).view(6, 1)).dtype == torch.float16
    assert model.module[0].running_mean.tolist() == [0.5]


def test_data_parallel_runs_a_recurrent_layer():
    layer = nn.LSTM(2, 3, batch_first=True)
    model = nn.DataParallel(copy.deepcopy(layer).cuda())
    batch = torch.randn(6, 4, 2)
    model(batch)[0].sum().backward()
    layer(batch)[0].sum().backward()
    assert_same_gradients(model, layer)


def test_a_tensor_that_replicas_do_not_get_is_named():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(4, device="cuda:0")

        def forward(self, batch):
            return batch * self.scale

    with pytest.raises(RuntimeError, match=r"(?s)replica 1 on device 1.*cuda:1 and cuda:0.*scale"):
        nn.DataParallel(Scaled())(torch.ones(3, 4))


def test_data_parallel_wants_the_model_on_its_first_gpu():
    with pytest.raises(RuntimeError, match="must have its parameters and buffers on device cuda:0"):
        nn.DataParallel(new_model().cuda(1))(torch.ones(3, 4))


def test_data_parallel_follows_the_number_of_gpus():
    for gpus in (2, 4):
        with pw.simulate(gpus=gpus):
            assert nn.DataParallel(new_model().cuda())(torch.ones(4, 4)).shape == (4, 2)


def test_a_model_split_by_hand():
    expected, model, batch = new_model(), new_model(), torch.randn(3, 4)
    first, second = model[:2].cuda(0), model[2].cuda(1)
    second(first(batch.cuda(0)).cuda(1)).sum().backward()
    expected(batch).sum().backward()
    assert_same_gradients(model, expected)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        model(batch.cuda(0))


def test_scatter_gather_and_broadcast():
    parts = comm.scatter(torch.arange(3), [2, 0], chunk_sizes=[1, 2])
    assert placed(parts) == [(2, [0]), (0, [1, 2])]
    assert placed([comm.gather(parts, destination="cpu"), comm.gather(parts)]) == [
        (-1, [0, 1, 2]),
        (0, [0, 1, 2]),
    ]
    copies = comm.broadcast(parts[0], [2, 1])
    assert placed(copies) == [(2, [0]), (1, [0])]
    assert copies[0] is parts[0]
    assert placed([comm.reduce_add([parts[0] + 1, copies[1] + 2], 1)]) == [(1, [3])]


def test_scatter_gather_and_broadcast_into_given_tensors():
    out = [torch.zeros(1, device=1), torch.zeros(1, device=2)]
    assert placed(comm.broadcast(torch.ones(1), out=out)) == [(1, [1]), (2, [1])]
    assert placed(comm.scatter(torch.arange(2.0), out=out)) == [(1, [0]), (2, [1])]
    assert placed([comm.gather(out, out=torch.zeros(2, device=0))]) == [(0, [0, 1])]


def test_nccl_in_one_process():
    def each(*values):
        return [torch.tensor(values, device=index) * (index + 1) for index in range(2)]

    tensors, wholes, halves = each(1, 2), each(0, 0, 0, 0), each(0)
    nccl.all_gather(tensors, wholes)
    nccl.reduce_scatter(tensors, halves)
    assert placed(wholes + halves) == [(0, [1, 2, 2, 4]), (1, [1, 2, 2, 4]), (0, [3]), (1, [6])]
    nccl.broadcast(tensors, root=1)
    nccl.all_reduce(tensors)
    assert placed(tensors) == [(0, [4, 8]), (1, [4, 8])]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: comm.gather([x, x.cpu()]), "tensor at index 1 has device 'cpu'"),
        (lambda x: comm.gather([x[None], x[None, :1]]), "index 1 has invalid shape"),
        (lambda x: comm.broadcast_coalesced([x], [1, 0]), r"must be on devices\[0\]: 1"),
        (lambda x: comm.broadcast(x, out=[x[:1]]), "same shape as the source"),
        (lambda x: comm.scatter(x, [0, 1], chunk_sizes=[2]), "of same length"),
        (lambda x: comm.scatter(x, [0, 3]), "invalid device ordinal"),
        (lambda x: nccl.all_reduce([x, x]), "inputs must be on unique devices"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, device=0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("affine", [True, False])
def test_the_operators_of_sync_batch_norm_add_up_to_batch_norm(dtype, affine):
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(3, affine=affine).cuda()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    batch = torch.randn(5, 3, 2, 2, device=0).to(dtype).requires_grad_()
    upstream = torch.randn_like(batch)
    running = layer.running_mean.clone(), layer.running_var.clone()
    expected = layer(batch)
    expected.backward(upstream)

    with torch.no_grad():
        stats = [torch.batch_norm_stats(part, layer.eps) for part in batch.split([1, 4])]
        counts = torch.tensor([4.0, 16.0], device=0)
        rows = map(torch.stack, zip(*stats, strict=True))
        both = torch.batch_norm_gather_stats_with_counts(
            batch, *rows, *running, layer.momentum, layer.eps, counts
        )
        output = torch.batch_norm_elemt(batch, layer.weight, layer.bias, *both, layer.eps)
        common = upstream, batch, *both, layer.weight
        sums = torch.batch_norm_backward_reduce(*common, True, affine, affine)
        gradient = torch.batch_norm_backward_elemt(*common, *sums[:2], counts.int())

    tolerance = {"atol": 5e-3, "rtol": 5e-3} if dtype == torch.float16 else {}
    torch.testing.assert_close((output, gradient), (expected, batch.grad), **tolerance)
    torch.testing.assert_close(running, (layer.running_mean, layer.running_var), **tolerance)
    if affine:
        torch.testing.assert_close(sums[2:], (layer.weight.grad, layer.bias.grad), **tolerance)


def test_the_operators_of_sync_batch_norm_want_a_gpu():
    batch, channels = torch.ones(2, 3), torch.ones(3, device=0)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.batch_norm_stats(batch, 1e-5)
    with pytest.raises(RuntimeError, match="wrapper_CUDA__batch_norm_elemt"):
        torch.batch_norm_elemt(batch, None, None, channels, channels, 1e-5)
