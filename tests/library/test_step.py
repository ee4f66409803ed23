"""`Stage.backward`, `Stage.step` and the scaler's state."""

import copy
import itertools

import pytest
import torch
from torch import nn

import placewise as pw

SCALER = {"init_scale": 2.0**17, "growth_interval": 2}


def fp16_stage(device, **options):
    return pw.Stage("train", device, "fp16", scaler_options={"init_scale": 4.0, **options})


def parameter(device, value=0.0):
    weight = nn.Parameter(torch.full((1,), value, device=device))
    return weight, torch.optim.SGD([weight], lr=1)


def two_optimizers(model, fused):
    first = torch.optim.Adam(model[0].parameters(), fused=fused)
    return first, torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_a_stage_ends_where_a_loop_by_hand_does(max_norm, fused, device):
    ours = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    steps = torch.randn(16, 2, 8, 4).to(device)

    stage = pw.Stage("train", device, "fp16", scaler_options=SCALER)
    optimizers, stepped = two_optimizers(ours, fused), []
    for batches in steps:
        for batch in batches:
            with stage.autocast():
                loss = (ours(batch).float() - 4).square().mean() / 2
            stage.backward(loss)
        stepped.append(bool(stage.step(*optimizers, max_norm=max_norm)))

    scaler = torch.amp.GradScaler(device.type, **SCALER)
    optimizers, scales = two_optimizers(theirs, fused), [scaler.get_scale()]
    for batches in steps:
        for batch in batches:
            with torch.autocast(device.type, torch.float16):
                loss = (theirs(batch).float() - 4).square().mean() / 2
            scaler.scale(loss).backward()
        if max_norm:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            parts = (list(theirs[0].parameters()), list(theirs[2].parameters()))
            finite = [part for part in parts if all(p.grad.isfinite().all() for p in part)]
            nn.utils.clip_grad_norm_([p for part in finite for p in part], max_norm)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())

    changes = [after / before for before, after in itertools.pairwise(scales)]
    assert set(changes) == {0.5, 1, 2}
    assert stepped == [change >= 1 for change in changes]
    assert stage.state_dict() == scaler.state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
    assert not torch.equal(ours[0].weight, start[0].weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("caller_unscales", [False, True])
def test_clipping_sees_true_gradients(precision, caller_unscales, device):
    stage = pw.Stage("train", device, precision)
    (a, first), (b, second) = parameter(device), parameter(device)
    stage.backward((3 * a + 4 * b).sum())
    if caller_unscales:
        stage.scaler.unscale_(first)
    result = stage.step(first, second, max_norm=1)
    assert result
    assert result.grad_norm.item() == pytest.approx(5)
    assert [a.item(), b.item()] == pytest.approx([-0.6, -0.8], abs=1e-5)
    assert a.grad is b.grad is None


def test_one_optimizers_overflow_does_not_poison_another(device):
    stage = fp16_stage(device)
    (a, first), (b, second) = parameter(device), parameter(device)
    stage.backward((torch.nan * a + 4 * b).sum())
    assert not stage.step(first, second, max_norm=1)
    assert [a.item(), b.item()] == pytest.approx([0, -1], abs=1e-5)
    assert stage.scaler.get_scale() == 2


def test_an_optimizer_without_gradients_is_passed_over(device):
    stage = fp16_stage(device)
    (a, first), (_, idle) = parameter(device), parameter(device)
    assert stage.step(idle, max_norm=1).grad_norm == 0
    stage.backward(a.sum())
    result = stage.step(first, idle)
    assert (bool(result), result.grad_norm, a.item()) == (True, None, -1)


def test_only_asking_the_result_syncs(device, monkeypatch):
    stage, weight = fp16_stage(device), nn.Parameter(torch.ones(2, device=device))
    stage.backward(weight.sum())
    with monkeypatch.context() as patch:
        for name in ("item", "__bool__", "__float__", "tolist"):
            patch.setattr(torch.Tensor, name, None)
        result = stage.step(torch.optim.Adam([weight], fused=True), max_norm=1)
    assert result


def test_sparse_gradients_are_clipped(device):
    stage, table = pw.Stage("train", device), nn.Embedding(3, 4, sparse=True).to(device)
    before = table.weight.detach().clone()
    stage.backward(table(torch.tensor([1, 1], device=device)).sum())
    assert stage.step(torch.optim.SGD(table.parameters(), lr=1), max_norm=1).grad_norm == 4
    assert (table.weight - before).norm().item() == pytest.approx(1, abs=1e-5)


def test_a_closure(device):
    stage, (weight, _) = pw.Stage("fit", device), parameter(device)
    optimizer = torch.optim.LBFGS([weight])

    def closure():
        optimizer.zero_grad()
        loss = (weight - 2).square().sum()
        stage.backward(loss)
        return loss

    assert stage.step(optimizer, closure=closure, max_norm=10).grad_norm < 4  # The last one.
    assert weight.item() == pytest.approx(2)


def test_bad_arguments_change_nothing():
    stage, (weight, optimizer) = fp16_stage("cpu"), parameter("cpu")
    stage.backward(weight.sum())
    for error, text, optimizers, options in [
        (TypeError, "at least one", [], {}),
        (TypeError, "not list", [[optimizer]], {}),
        (TypeError, "number", [optimizer], {"max_norm": "1"}),
        (ValueError, "positive", [optimizer], {"max_norm": -1}),
        (ValueError, "twice", [optimizer, optimizer], {}),
        (ValueError, "share", [optimizer, torch.optim.SGD([weight])], {}),
        (ValueError, "closure", [optimizer], {"closure": weight.sum}),
    ]:
        with pytest.raises(error, match=text):
            stage.step(*optimizers, **options)
    assert stage.step(optimizer)
    assert weight.item() == -1


def test_state_loads_on_any_device_and_precision(device):
    saved = fp16_stage(device, init_scale=32.0)
    saved.backward(parameter(device)[0].sum())
    resumed, plain = fp16_stage("cpu"), pw.Stage("train", "cpu")
    for stage in (resumed, plain):
        stage.load_state_dict(saved.state_dict())
    resumed.load_state_dict(plain.state_dict())
    with pytest.raises(ValueError, match="lacks"):
        resumed.load_state_dict({"scale": 1.0})
    assert (resumed.scaler.get_scale(), plain.scaler.get_scale()) == (32, 1)
