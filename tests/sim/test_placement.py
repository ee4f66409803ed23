"""Tensors are made on, moved to and reported on simulated GPUs, in every spelling."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import placewise

pytestmark = pytest.mark.usefixtures("simulation")


def gpu(*shape, index=0, **options):
    return torch.ones(shape or (2,), device=f"cuda:{index}", **options)


def cpu(*shape):
    return torch.ones(shape or (2,))


def in_context(context, make):
    with context:
        return make()


WHERE = {
    "cuda:0": [
        lambda: torch.zeros(2, device="cuda"),
        lambda: torch.tensor([1.0], device=0),
        lambda: cpu().cuda(),
        lambda: cpu().to("cuda", torch.half, True),
        lambda: cpu().type("torch.cuda.FloatTensor"),
        lambda: cpu().type(torch.cuda.LongTensor),
        lambda: torch.cuda.FloatTensor([1, 2]),
        lambda: gpu(index=1).cuda(),
        lambda: in_context(torch.device("cuda"), lambda: nn.Linear(2, 2).weight),
        lambda: torch.normal(0, 1, (2,), device="cuda"),
        lambda: torch.empty_like(torch.ones(2, device="meta"), device="cuda"),
        lambda: torch.zeros(2, out=gpu()),
    ],
    "cuda:1": [
        lambda: cpu().to(1),
        lambda: cpu().cuda(1),
        lambda: cpu().to(device=torch.device(1)),
        lambda: cpu().to(gpu(index=1)),
        lambda: cpu().type_as(gpu(index=1)),
        lambda: gpu(index=1).type(torch.cuda.HalfTensor),
        lambda: gpu(index=1).double(),
        lambda: gpu(index=1).new_zeros(3),
        lambda: gpu(index=1).new_tensor([1]),
        lambda: gpu(index=1).new(3, 3),
        lambda: gpu(index=1).new([1.0]),
        lambda: gpu(index=1).set_(),
        lambda: gpu(2, 2, index=1).T[0],
        lambda: torch.Tensor(gpu(index=1)),
        lambda: torch.as_tensor(gpu(index=1)),
        lambda: torch.as_tensor(cpu(), device="cuda:1"),
        lambda: torch.asarray(cpu(), device="cuda:1"),
        lambda: torch.randn_like(gpu(), device=1),
        lambda: torch.ops.aten.ones([2], device=torch.device("cuda:1")),
        lambda: torch.ops.aten._to_copy(cpu(), device=torch.device("cuda:1")),
        lambda: in_context(torch.cuda.device(1), lambda: cpu().cuda()),
        lambda: torch.sparse_coo_tensor(
            torch.tensor([[0]]), gpu(1, index=1), check_invariants=True
        ),
        lambda: gpu(index=1).to_sparse().coalesce().indices(),
        lambda: nn.Linear(2, 2).to(1).weight,
        lambda: nn.Linear(2, 2).to(gpu(index=1)).bias,
        lambda: nn.BatchNorm1d(2, device="meta").to_empty(device="cuda:1").running_mean,
        lambda: copy.deepcopy(gpu(index=1)),
        lambda: pickle.loads(pickle.dumps(gpu(index=1))),
        lambda: torch.from_dlpack(gpu(index=0)).to(1),
        lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(gpu(index=1))),
        lambda: gpu(index=1).max(0).indices,
    ],
    "cpu": [
        lambda: gpu().cpu(),
        lambda: gpu().to("cpu"),
        lambda: gpu().type(torch.FloatTensor),
        lambda: gpu().new_zeros(2, device="cpu"),
        lambda: cpu().new_zeros(gpu(1, dtype=torch.long)[0]),
        lambda: cpu(3).roll(gpu(1, dtype=torch.long)[0].item()),
        lambda: cpu(3, 3)[gpu(1, dtype=torch.long)[0], [0, 1]],
        lambda: cpu().copy_(gpu()),
        lambda: cpu().view_as(gpu()),
        lambda: torch.arange(gpu(1)[0]),
        lambda: torch.tensor([gpu()[0], gpu()[1]]),
        lambda: torch.broadcast_tensors(cpu(), gpu())[0],
        lambda: nn.utils.rnn.pack_sequence([gpu(2, 2)]).batch_sizes,
        lambda: nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_sequence([gpu(2, 2)]))[1],
    ],
    "meta": [lambda: gpu().to("meta"), lambda: torch.zeros_like(gpu(), device="meta") + 1],
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("device", "make"), [(d, m) for d in WHERE for m in WHERE[d]])
def test_a_tensor_is_where_cuda_would_put_it(device, make):
    tensor = make()
    assert tensor.device == torch.device(device)
    assert tensor.is_cuda == device.startswith("cuda")
    assert tensor.is_cpu == (device == "cpu")
    assert type(tensor) in (torch.Tensor, nn.Parameter)


def test_a_move_copies_and_a_move_to_the_same_device_does_not():
    host = cpu()
    moved = host.cuda()
    moved += 1
    assert host.tolist() == [1, 1]
    assert moved.to("cuda") is moved
    assert moved.cuda(0) is moved
    assert moved.to("cuda", copy=True).data_ptr() != moved.data_ptr()


def test_how_a_tensor_describes_itself():
    tensor = gpu(index=1)
    assert repr(tensor) == "tensor([1., 1.], device='cuda:1')"
    assert (tensor.get_device(), tensor.type()) == (1, "torch.cuda.FloatTensor")
    assert tensor.untyped_storage().device == tensor.device
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor, torch.FloatTensor)
    assert isinstance(cpu(), torch.FloatTensor)
    assert not hasattr(tensor, "__cuda_array_interface__")


def test_the_default_device_can_be_a_gpu():
    torch.set_default_device("cuda:1")
    try:
        assert torch.ones(1).device == torch.get_default_device() == torch.device("cuda:1")
        assert nn.functional.relu(torch.ones(1, device="cpu")).is_cpu
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_default_tensor_type_can_be_a_gpus():
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        assert torch.ones(1).is_cuda and torch.Tensor([1]).is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).is_cpu


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_remembers_devices_and_sharing(zipped):
    weights, file = gpu(4, index=1), io.BytesIO()
    torch.save([weights, weights[1:], cpu()], file, _use_new_zipfile_serialization=zipped)

    def load(**options):
        return torch.load(io.BytesIO(file.getvalue()), **options)

    whole, part, host = load()
    assert [str(t.device) for t in (whole, part, host)] == ["cuda:1", "cuda:1", "cpu"]
    assert whole.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()
    assert all(t.is_cpu for t in load(map_location="cpu"))
    assert load(map_location={"cuda:1": "cuda:0"})[0].device.index == 0
    assert b"placewise" not in file.getvalue()
    with placewise.simulate(gpus=1), pytest.raises(RuntimeError, match="on CUDA device 1 but"):
        load()


def test_pinned_memory():
    assert cpu().pin_memory().is_pinned() and not cpu().is_pinned()
    assert torch.empty(2, pin_memory=True)[1:].is_pinned()
    assert not cpu().pin_memory().cuda(non_blocking=True).is_pinned()
    loader = torch.utils.data.DataLoader([cpu(), cpu()], pin_memory=True)
    assert all(batch.is_pinned() for batch in loader)


def test_numpy():
    np = pytest.importorskip("numpy")
    array = np.ones(2, dtype=np.float32)
    for moved in (torch.as_tensor(array, device="cuda"), torch.from_numpy(array).cuda()):
        moved += 1
        assert moved.numpy(force=True).tolist() == [2, 2]
    assert array.tolist() == [1, 1]
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        np.asarray(gpu())
    with pytest.raises((RuntimeError, BufferError), match="Unsupported device"):
        np.from_dlpack(gpu())


def test_each_thread_has_gpus_and_a_current_device_of_its_own():
    torch.cuda.set_device(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(1).cuda().device.index).result() == 0
        with pytest.raises(RuntimeError, match="same device"):
            pool.submit(lambda: gpu() + cpu()).result()
    assert torch.cuda.current_device() == 1


def test_threads_that_are_older_than_the_simulation_join_it(simulation):
    simulation.stop()
    go, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait() and seen.append(gpu().device))
    thread.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with placewise.simulate():
            seen.append(pool.submit(gpu).result().device)
            go.set()
            thread.join()
        assert pool.submit(torch._C._len_torch_function_stack).result() == 0
    assert seen == [torch.device("cuda:0")] * 2


def optimizers():
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and kind.__base__ in (torch.optim.Optimizer, torch.optim.Adam):
            options = kind.__init__.__code__.co_varnames
            yield kind, {}
            for flag in ("foreach", "fused"):
                if flag in options:
                    yield kind, {flag: True}
            if "foreach" in options:
                yield kind, {"foreach": False}


@pytest.mark.parametrize(("kind", "options"), list(optimizers()))
def test_every_optimizer_trains_as_on_the_cpu(kind, options):
    if kind is torch.optim.Adagrad and "fused" in options and torch.__version__ < "2.11":
        pytest.skip("this torch has fused Adagrad for the CPU alone")

    def train(*devices):
        torch.manual_seed(0)
        sparse = kind is torch.optim.SparseAdam
        tables = [nn.Embedding(4, 3, sparse=sparse).to(device) for device in devices]
        optimizer = kind([table.weight for table in tables], lr=0.01, **options)

        def closure():
            optimizer.zero_grad()
            rows = [table(torch.arange(3, device=table.weight.device)) for table in tables]
            loss = sum(row.square().sum().cpu() for row in rows)
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        assert [table.weight.device for table in tables] == list(map(torch.device, devices))
        return [table.weight.detach().cpu() for table in tables]

    second = "cuda:0" if kind is torch.optim.LBFGS else "cuda:1"  # It wants one device.
    torch.testing.assert_close(train("cuda:0", second), train("cpu", "cpu"))


def test_a_gpu_has_a_random_stream_of_its_own():
    torch.manual_seed(1)
    first, host = torch.rand(3, device="cuda"), torch.rand(3)
    torch.manual_seed(1)
    nn.functional.dropout(gpu(9, index=1))
    assert torch.equal(torch.rand(3), host)
    saved = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(3, device="cuda"), first)
    assert not torch.equal(torch.rand(3, device="cuda"), first)
    torch.cuda.set_rng_state(saved)
    assert torch.equal(gpu(3).uniform_(), first)
    assert torch.cuda.initial_seed() == 1


def test_generators_keep_their_device():
    generator = torch.Generator("cuda:1").manual_seed(3)
    twins = generator.clone_state(), pickle.loads(pickle.dumps(generator))
    drawn = torch.rand(2, generator=generator, device="cuda:0")
    for twin in twins:
        assert isinstance(twin, torch.Generator) and twin.device == torch.device("cuda:1")
        assert torch.equal(torch.rand(2, generator=twin, device="cuda:0"), drawn)
    assert b"placewise" not in pickle.dumps(generator)
    assert isinstance(torch.default_generator, torch.Generator)


def test_the_random_state_of_a_real_gpu_loads():
    torch.cuda.set_rng_state(torch.tensor([7, 8]).view(torch.uint8))
    assert (torch.cuda.initial_seed(), torch.cuda.default_generators[0].get_offset()) == (7, 8)
