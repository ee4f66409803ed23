"""`to_device` on modules and optimizers."""

import pytest
import torch
from torch import nn

import placewise as pw


def trained(model, cls=torch.optim.Adam, **options):
    optimizer = cls(model.parameters(), **options)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


def test_a_module_moves_in_place_with_its_ties(elsewhere):
    encoder, decoder = nn.Embedding(3, 2), nn.Linear(2, 3)
    weight = decoder.weight = encoder.weight
    mask = torch.ones(1)
    encoder.register_buffer("mask", mask)
    decoder.register_buffer("mask", mask)
    weight.grad = torch.ones(3, 2)
    moved = pw.to_device({"weight": weight, "parts": (encoder, decoder)}, elsewhere)
    assert moved["parts"] == (encoder, decoder)
    assert encoder.weight is decoder.weight is moved["weight"] is weight
    assert encoder.mask is decoder.mask
    assert weight.device == weight.grad.device == encoder.mask.device == elsewhere
    assert weight.requires_grad
    assert weight.is_leaf


def test_a_module_inside_an_object_with_a_to_method(elsewhere):
    class Pipeline:
        def __init__(self):
            self.model = nn.Linear(1, 1)

        def to(self, device):
            self.model.to(device)
            return self

    pipeline = Pipeline()
    weight = pipeline.model.weight
    assert pw.to_device(pipeline, elsewhere, "half").model.weight is weight
    assert (weight.device, weight.dtype) == (elsewhere, torch.float16)


def test_a_cast_leaves_a_modules_other_dtypes():
    model = nn.BatchNorm1d(2)
    model.register_buffer("phase", torch.ones(1, dtype=torch.complex64))
    pw.to_device(model, None, torch.bfloat16)
    assert model.weight.dtype == model.running_mean.dtype == torch.bfloat16
    assert (model.phase.dtype, model.num_batches_tracked.dtype) == (torch.complex64, torch.long)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.NAdam, torch.optim.Adagrad])
def test_state_follows_its_parameter_but_counters_stay(cls, elsewhere):
    model = nn.Linear(2, 2)
    optimizer = trained(model, cls)
    assert pw.to_device([optimizer, model], elsewhere, torch.float64) == [optimizer, model]
    for key, value in optimizer.state[model.weight].items():
        is_counter = key in ("step", "mu_product")
        assert value.device == (torch.device("cpu") if is_counter else elsewhere)
        assert value.dtype == (torch.float32 if is_counter else torch.float64)
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 2


def test_a_fused_optimizers_counter_moves(elsewhere):
    model = nn.Linear(2, 2)
    optimizer = pw.to_device(trained(model, fused=True), elsewhere, torch.float64)
    step = optimizer.state[model.weight]["step"]
    assert (step.device, step.dtype) == (elsewhere, torch.float32)


def test_state_catches_up_with_a_model_that_has_moved(gpu):
    model = nn.Linear(2, 2)
    optimizer = trained(model)
    model.to(gpu)
    pw.to_device(optimizer, gpu).step()
    assert pw.check_same_device(model, optimizer) == gpu


def test_a_failure_changes_nothing():
    model = nn.Linear(1, 1)
    with pytest.raises(NotImplementedError, match=r"data\[1\]"):
        pw.to_device([model, torch.ones(1, device="meta")], "cpu", torch.float16)
    model.register_buffer("empty", torch.ones(1, device="meta"))
    with pytest.raises(NotImplementedError, match=r"data\.empty"):
        pw.to_device(model, "cpu", torch.float16)
    assert model.weight.dtype == torch.float32


def test_a_module_moved_while_inferring_can_be_trained(device):
    model = nn.LSTM(2, 2)
    with torch.inference_mode():
        pw.to_device(model, device, torch.float64)
    model(torch.ones(1, 2, dtype=torch.float64, device=device))[0].sum().backward()
    assert model.weight_ih_l0.grad.device == device


def test_a_lazy_module_can_move_before_it_has_weights(device):
    model = pw.to_device(nn.LazyLinear(2), device, torch.float64)
    assert model(torch.ones(3, dtype=torch.float64, device=device)).shape == (2,)
