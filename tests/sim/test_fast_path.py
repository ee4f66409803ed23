"""The fast path changes no verdict, whatever ran before, and ordinary calls do take it."""

import pytest
import torch
from torch.nn import functional as F

import placewise
from placewise._sim.core.machine import state
from placewise._sim.dispatch import calls
from placewise._sim.dispatch.plans import plans


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def longs(*shape):
    return ones(*shape, dtype=torch.long)


def layer_norm(dtype):
    return torch.layer_norm(ones(2, 4, dtype=dtype), (4,), weight=ones(4), bias=ones(4))


# A call that is accepted, and then one of the same function that is refused.
PAIRS = {
    "dtype": (lambda: F.max_pool1d(ones(1, 1, 4), 2), lambda: F.max_pool1d(longs(1, 1, 4), 2)),
    "composite": (
        lambda: torch.rnn_relu_cell(*[ones(2, 2)] * 4),
        lambda: torch.rnn_relu_cell(*[longs(2, 2)] * 4),
    ),
    "keywords": (lambda: layer_norm(torch.float32), lambda: layer_norm(torch.half)),
    "number": (lambda: longs(2, 2).matrix_power(1), lambda: longs(2, 2).matrix_power(2)),
    "size": (
        lambda: torch.einsum("ij,jk", longs(2, 1), longs(1, 2)),
        lambda: torch.einsum("ij,jk", longs(2, 2), longs(2, 2)),
    ),
    "string": (
        lambda: torch.einsum("ij,ij->ij", longs(2, 2), longs(2, 2)),
        lambda: torch.einsum("ij,jk->ik", longs(2, 2), longs(2, 2)),
    ),
    "operator": (lambda: ones(2, 2).mm(ones(2, 2)), lambda: longs(2, 2).mm(longs(2, 2))),
    "keyword": (lambda: ones(2, 2).mm(mat2=ones(2, 2)), lambda: longs(2, 2).mm(mat2=longs(2, 2))),
    "option": (lambda: ones(2).histc(bins=2), lambda: ones(2).half().histc(bins=2)),
    "devices": (lambda: ones().add_(torch.ones(())), lambda: torch.ones(()).add_(ones())),
    "scalar": (lambda: ones(1) * torch.ones(()), lambda: ones(1) * torch.ones(1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_accepted_call_lets_no_refused_one_through(name):
    accepted, refused = PAIRS[name]
    messages = set()
    for record in (False, True):
        with placewise.simulate(record=record):
            for _ in range(2):
                accepted()
                with pytest.raises(RuntimeError) as error:
                    refused()
                messages.add(str(error.value))
    assert len(messages) == 1


def test_a_run_that_keeps_going_hears_of_a_mistake_each_time():
    with pytest.raises(ExceptionGroup), placewise.simulate(keep_going=True) as simulation:
        for _ in range(3):
            ones(2) + torch.ones(2)
    assert [error.count for error in simulation.report().errors] == [3]


def test_a_call_that_no_dispatch_mode_can_see_teaches_nothing(simulation):
    given = longs(3, 2, 2, 2, 2)
    with torch._C._DisableTorchDispatch():
        given @ given
    with pytest.raises(NotImplementedError, match="not implemented for 'Long'"):
        given @ given


def test_numpys_numbers_are_told_apart(simulation):
    numpy = pytest.importorskip("numpy")
    for divisor in (5, 5, 0):
        assert torch.floor_divide(longs(2), numpy.int64(divisor)).is_cuda


def test_a_growing_list_has_few_forms(simulation):
    parts = [ones(2) for _ in range(10)]
    torch.hstack(parts)
    known = len(plans[torch.hstack].fast_forms)
    torch.hstack(parts * 2)
    assert len(plans[torch.hstack].fast_forms) == known


def test_a_switch_takes_effect_on_calls_that_were_fast(simulation):
    given = ones(3)
    for _ in range(2):
        given.median(0)
        try:
            torch.use_deterministic_algorithms(True)
            with pytest.raises(RuntimeError, match="does not have a deterministic"):
                given.median(0)
        finally:
            torch.use_deterministic_algorithms(False)


def test_a_second_step_of_training_takes_the_fast_path(simulation, monkeypatch):
    layers = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU()
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        (model(ones(batch, 4))[:, 1:] * torch.tensor(2.0)).square().mean().backward()
        optimizer.step()

    step(8), step(8)
    monkeypatch.setattr(calls, "exactly", None)
    step(5)


def test_calls_that_break_no_limit_keep_the_fast_path(simulation, monkeypatch):
    x, norm = ones(2, 2, dtype=torch.half), torch.nn.LayerNorm(2).to("cuda", torch.half)
    for _ in range(2):
        assert norm(x).clamp(max=1).add_(x, alpha=0.1).is_cuda
        monkeypatch.setattr(calls, "exactly", None)


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda x: x[0].item(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.nonzero(), True),
        (lambda x: torch.normal(x, x), True),
        (lambda x: torch.zeros(x.long()[0]), True),
        (lambda x: x.add(x, alpha=x[0]), True),
        (lambda x: x.add(x, alpha=2).sum(dim=0), False),
        (lambda x: x[1:].copy_(x[:1]).where(x > 0, x), False),
    ],
)
def test_waits_are_counted_on_both_paths(simulation, call, waits):
    given = ones(2)
    for _ in range(2):
        before = state.syncs
        call(given)
        assert (state.syncs > before) == waits


def test_the_operators_of_fast_calls_are_known(simulation):
    for _ in range(2):
        given, start = ones(2, 2), state.operations
        assert not plans.operators_since(start)
        F.linear(given, given).relu()
        assert {"mm", "relu"} <= plans.operators_since(start)


def test_one_operator_is_fast_from_its_first_call(simulation, monkeypatch):
    given = ones(2, 2, dtype=torch.double)
    monkeypatch.setattr(calls, "exactly", None)
    assert given.mm(given).tril(diagonal=1).view(4).is_cuda


def test_a_recorded_run_hears_of_the_tensors_of_views_and_of_lists(monkeypatch):
    with placewise.simulate():
        viewed, listed = ones(128), ones(256)
    with placewise.simulate(record=True):
        torch.cuda.init()
        monkeypatch.setattr(calls, "exactly", None)
        viewed.view(2, 64)
        assert torch.cuda.memory_allocated() == viewed.nbytes
        (root,) = torch._foreach_sqrt([listed])
        assert torch.cuda.memory_allocated() == viewed.nbytes + listed.nbytes + root.nbytes
