"""`Stage.using`: there and back."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import placewise as pw

CPU = torch.device("cpu")


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def train_once(model, optimizer):
    batch = torch.arange(8.0, device=pw.resolve(model)).view(4, 2)
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("fails", [False, True])
def test_everything_returns(fails, elsewhere):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train_once(model, optimizer)
    state = optimizer.state[model[0].weight]
    before = [*model.parameters(), *model.buffers(), *state.values()]
    with (
        contextlib.suppress(KeyboardInterrupt),
        pw.Stage("train", elsewhere).using(model, optimizer),
    ):
        assert pw.check_same_device(model, optimizer, model[0].weight.grad) == elsewhere
        assert state["step"].is_cpu
        if fails:
            raise KeyboardInterrupt
    after = [*model.parameters(), *model.buffers(), *state.values()]
    assert list(map(id, after)) == list(map(id, before))
    assert pw.check_same_device(after, model[0].weight.grad) == CPU
    train_once(model, optimizer)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_new_values_gradients_and_state_come_back(options, gpu):
    model = network()
    twin, view = copy.deepcopy(model), model[0].weight.detach()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9, **options) for each in (model, twin)]
    for _ in range(2):
        with pw.Stage("train", gpu).using(model, optimizers[0]):
            train_once(model, optimizers[0])
        train_once(twin, optimizers[1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))
    torch.testing.assert_close(model[1].weight.grad, twin[1].weight.grad)
    assert torch.equal(view, model[0].weight)


def test_a_dry_run_on_meta_changes_nothing():
    model = network()
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    with pw.Stage("dry", "meta").using(model, optimizer):
        train_once(model, optimizer)
    torch.testing.assert_close(model.state_dict(), before)
    assert not optimizer.state


def test_each_tensor_returns_to_its_own_device(two_gpus):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).to(two_gpus[1]))
    with pw.Stage("train", two_gpus[0]).using(model):
        assert pw.resolve(model) == two_gpus[0]
        for layer in model:
            layer.register_buffer("added", torch.ones(1, device=two_gpus[0]))
    assert [pw.resolve(layer) for layer in model] == [CPU, two_gpus[1]]


def test_changes_made_inside_are_kept(gpu):
    model = network()
    with pw.Stage("train", gpu).using(model):
        model[1].running_mean = model[1].running_mean + 1
        model[0].weight.requires_grad = False
        model[0].bias.data = torch.ones(5, device=gpu)
        model[1].weight = nn.Parameter(torch.full((2,), 7.0, device=gpu))
        model.append(nn.Linear(2, 2).to(gpu))
        model.double()
    assert pw.resolve(model) == CPU
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert not model[0].weight.requires_grad
    assert model[1].running_mean.tolist() == [1, 1]
    assert (model[0].bias.tolist(), model[1].weight.tolist()) == ([1] * 5, [7, 7])


def test_stages_nest_under_inference_mode(gpu):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with pw.Stage("train", gpu).using(model, optimizer):
        train_once(model, optimizer)
        with torch.inference_mode(), pw.Stage("test", "cpu").using(model):
            assert model(torch.ones(2, 2)).is_cpu
        train_once(model, optimizer)
        assert pw.check_same_device(model, optimizer) == gpu
    assert model[1].num_batches_tracked == 3


def test_a_model_can_be_trained_after_a_stage_under_inference_mode(elsewhere):
    model = network()
    with torch.inference_mode(), pw.Stage("test", elsewhere).using(model):
        model(torch.ones(2, 2, device=elsewhere))
    assert not any(tensor.is_inference() for tensor in model.state_dict().values())
    train_once(model, torch.optim.SGD(model.parameters()))


def test_a_pending_backward_pass_survives(elsewhere):
    model = nn.Linear(2, 1)
    with torch.autocast("cpu"):
        loss = model(torch.ones(2)).sum() + model.weight.square().sum()
        with pw.Stage("test", elsewhere).using(model):
            assert model.weight.device == elsewhere
    loss.backward()
    assert model.bias.grad == 1


def test_ties_and_hooks_hold(elsewhere):
    first, second, calls = nn.Linear(2, 2), nn.Linear(2, 2), []
    second.weight = first.weight
    first.weight.register_hook(lambda grad: calls.append(grad.device))
    with pw.Stage("train", elsewhere).using(first, second):
        assert first.weight is second.weight
        first.weight.register_post_accumulate_grad_hook(lambda weight: calls.append("after"))
        first.weight.sum().backward()
    first.weight.sum().backward()
    assert calls == [elsewhere, "after", CPU, "after"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [lambda: nn.GRU(2, 2), lambda: nn.LazyLinear(2), lambda: torch.jit.script(nn.Linear(2, 2))],
    ids=["recurrent", "lazy", "scripted"],
)
def test_unusual_modules(make, gpu):
    model = make()
    with pw.Stage("train", gpu).using(model):
        there = model(torch.ones(1, 2, device=gpu))[0]
    assert there.device == gpu
    torch.testing.assert_close(model(torch.ones(1, 2))[0], there.cpu(), rtol=1e-2, atol=1e-2)


def test_a_move_that_fails_half_way_is_undone(elsewhere):
    class TooBig(torch.Tensor):
        def to(self, *args, **kwargs):
            raise torch.OutOfMemoryError("out of memory")

    model, outside = network(), pw.resolve()
    model[1].running_var = torch.ones(2).as_subclass(TooBig)
    stage = pw.Stage("train", elsewhere)
    with pytest.raises(torch.OutOfMemoryError, match=r"1\.running_var"), stage.using(model):
        pytest.fail("the body ran")
    assert (pw.resolve(model), pw.resolve()) == (CPU, outside)


def counting_ddp(model, calls):
    def count(state, bucket):
        calls.append(bucket.index())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, count)
    return wrapped


@pytest.mark.parametrize(("home", "away"), [("cpu", "meta"), ("cpu", "gpu"), ("gpu", "cpu")])
def test_ddp_keeps_its_hooks(home, away, request):
    if "gpu" in (home, away):
        request.getfixturevalue("gpu")
    calls = []
    with pw.init_distributed(home) as world:
        model = counting_ddp(network().to(world.device), calls)
        optimizer = torch.optim.SGD(model.parameters())
        for moved in (model, model.module, model):
            train_once(model, optimizer)
            with pw.Stage("test", away).using(moved, optimizer):
                assert pw.resolve(model) == pw.resolve(away)
    assert len(calls) == 3


def test_ddp_built_inside_a_stage_works_in_the_next_block(gpu):
    model, calls, stage = network(), [], pw.Stage("train", gpu)
    optimizer = torch.optim.SGD(model.parameters())
    with pw.init_distributed(gpu):
        with stage.using(model):
            wrapped = counting_ddp(model, calls)
        for _ in range(2):
            with stage.using(wrapped, optimizer):
                train_once(wrapped, optimizer)
    assert len(calls) == 2


def test_an_offloaded_model_is_refused(elsewhere):
    hooked, empty = nn.Linear(1, 1), nn.Linear(1, 1, device="meta")
    hooked._hf_hook = object()
    for model, device in (hooked, elsewhere), (empty, CPU):
        with pytest.raises(ValueError, match="offloaded"), pw.Stage("test", device).using(model):
            pytest.fail("the body ran")
    with pw.Stage("test", "cpu").using(hooked):
        assert pw.resolve(hooked) == CPU


def test_a_sharded_model_is_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_module

    with pw.init_distributed("cpu"):
        model = distribute_module(nn.Linear(2, 2), init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="sharded"), pw.Stage("test", "meta").using(model):
            pytest.fail("the body ran")


def test_using_takes_no_data():
    with pytest.raises(TypeError, match="not Tensor"), pw.Stage("test").using(torch.ones(1)):
        pytest.fail("the body ran")


def test_threads_that_share_a_model_do_not_pull_it_from_each_other(elsewhere):
    model, stage = nn.Linear(1, 1), pw.Stage("serve", elsewhere)
    entered, alone = threading.Event(), threading.Event()

    def stay(stage):
        with stage.using(model):
            entered.set()
            alone.wait(30)
            return pw.resolve(model)

    with ThreadPoolExecutor(1) as pool:
        with stage.using(model):
            with pytest.raises(RuntimeError, match="another thread"):
                pool.submit(stay, pw.Stage("test", "cpu")).result()
            other = pool.submit(stay, stage)
            assert entered.wait(30)
        alone.set()
        assert other.result() == elsewhere
    assert pw.resolve(model) == CPU


def test_a_model_made_under_inference_mode(elsewhere):
    with torch.inference_mode():
        model = network()
    with pw.Stage("test", elsewhere).using(model):
        assert pw.resolve(model) == elsewhere
    assert pw.resolve(model) == CPU
    assert pw.resolve(pw.to_device(model, elsewhere, "half")) == elsewhere


@pytest.mark.parametrize("cleared", [False, True])
def test_an_old_gradient_is_overwritten_only_if_it_was_accumulated_into(cleared, gpu):
    model = nn.Linear(1, 1)
    old = model.bias.grad = torch.ones(1)
    with pw.Stage("train", gpu).using(model):
        if cleared:
            model.zero_grad()
        (model.bias * 5).sum().backward()
    assert (old.item(), model.bias.grad.item()) == ((1, 5) if cleared else (6, 6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model(elsewhere):
    model, batch = torch.compile(nn.Linear(2, 2), backend="aot_eager"), torch.ones(2)
    before = model(batch)
    with pw.Stage("test", elsewhere).using(model):
        assert model(batch.to(elsewhere)).device == elsewhere
    assert torch.equal(model(batch), before)
