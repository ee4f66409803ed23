import contextlib
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import placewise as pw


@contextlib.contextmanager
def collecting(gpus=1, **options):
    """Gives a list, which holds the report's errors once the block has ended."""
    errors = []
    simulation = pw.simulate(gpus, keep_going=True, **options)
    with pytest.raises(ExceptionGroup) as raised, simulation:
        yield errors
    errors += simulation.report().errors
    assert len(raised.value.exceptions) == len(errors)


def on_gpu(*shape):
    return torch.ones(*shape, device="cuda")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.positions = nn.Embedding(9, 4)
        self.norm = nn.LayerNorm(4)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    def forward(self, ids):
        x = self.embed(ids)
        x = x + self.positions(torch.arange(len(ids), device=ids.device))
        return self.layers(self.norm(x))


@pytest.mark.parametrize("record", [False, True])
def test_five_mistakes_are_five_entries(marked, record):
    with collecting(record=record) as errors:
        model = nn.Linear(4, 3).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            hidden = model(torch.randn(8, 4))  # wrong
            hidden = hidden + torch.arange(3)  # wrong
            hidden = hidden.masked_fill(torch.eye(8, 3).bool(), 0)  # wrong
            loss = F.cross_entropy(hidden, torch.zeros(8, dtype=torch.long))  # wrong
            loss.backward()
            optimizer.step()
            torch.ones(8)[hidden.argmax(1)]  # wrong
    assert [(e.file, e.line, e.count) for e in errors] == [
        (__file__, n, 3) for n in marked("wrong")
    ]


def test_the_group_has_cudas_errors_with_their_explanations():
    def program():
        on_gpu(2) + torch.ones(2)
        on_gpu(2).pin_memory()
        torch.FloatTensor([1]).cuda().apply_(abs)

    with pytest.raises(ExceptionGroup, match="3 placement errors") as raised:
        pw.simulate(keep_going=True)(program)()
    with pytest.raises(RuntimeError) as stopped:
        pw.simulate()(program)()
    first = raised.value.exceptions[0]
    assert [type(e) for e in raised.value.exceptions] == [RuntimeError, RuntimeError, TypeError]
    assert str(first) == str(stopped.value)
    assert stopped.value.__notes__[0].partition("\n")[2] in first.__notes__[0]
    assert "on_gpu(2) + torch.ones(2)  (once)" in first.__notes__[0]


def test_the_call_goes_on_as_if_the_tensor_had_been_moved():
    with collecting():
        weight = torch.full((2,), 3.0, requires_grad=True)
        result = weight * torch.tensor([1.0, 2.0], device="cuda")
        result.sum().backward()
        assert (result.device.type, result.tolist()) == ("cuda", [3, 6])
        assert (weight.grad.device.type, weight.grad.tolist()) == ("cpu", [1, 2])


def test_one_tensor_on_several_lines_is_one_entry(marked):
    with collecting() as errors:
        mask = torch.ones(2)
        on_gpu(2) * mask  # first
        torch.cat([mask[:1] * 2, on_gpu(2)])
        on_gpu(2, 2) @ mask.clone()
    assert [(e.line, e.count) for e in errors] == [(*marked("first"), 3)]


def test_tensors_that_look_alike_stay_apart(marked):
    def scaled(x):
        return on_gpu(2) * x  # shared

    with collecting() as errors:
        first = torch.ones(2)
        second = torch.ones(2)
        scaled(first)
        scaled(second)
        third, fourth = (torch.ones(2) for _ in range(2))
        on_gpu(2) + third  # own
        on_gpu(2) + fourth  # own
    assert [e.line for e in errors] == marked("shared") * 2 + marked("own")


def test_a_new_culprit_beside_a_known_one_is_a_new_entry():
    with collecting() as errors:
        known, new = torch.ones(2), torch.ones(2)
        on_gpu(2) + known
        torch.cat([on_gpu(2), known, new])
    assert len(errors) == 2


def test_a_module_that_was_never_moved_is_one_entry():
    with collecting() as errors:
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        ids = torch.arange(3, device="cuda")
        model(ids).sum().backward()
        optimizer.step()
        model(ids)
    assert [(e.source, e.count) for e in errors] == [("x = self.embed(ids)", 10)]


def test_two_models_of_one_class_are_two_entries():
    with collecting() as errors:
        student, teacher = Net(), Net()
        student(torch.arange(3, device="cuda"))
        teacher(torch.arange(3, device="cuda"))
    assert ["teacher" in e.explanation for e in errors] == [False, True]


def test_parts_added_after_the_move_are_an_entry_each():
    with collecting() as errors:
        model = Net().cuda()
        model.norm = nn.LayerNorm(4)
        model.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model(torch.arange(3, device="cuda"))
    assert [e.count for e in errors] == [1, 2]


def test_what_borrows_a_misplaced_tensors_device_is_no_further_entry():
    with collecting() as errors:
        model = Net().cuda()
        for _ in range(2):
            model(torch.arange(3))
    assert [(e.source, e.count) for e in errors] == [("x = self.embed(ids)", 4)]


def test_one_flaw_of_a_class_is_one_entry_for_all_its_instances():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2)
            self.scale = torch.ones(2)
            self.rest = [nn.Linear(2, 2), nn.Linear(2, 2)]

        def forward(self, x):
            x = self.linear(x) * self.scale
            x = self.rest[0](x)
            return self.rest[1](x) + torch.ones(2)

    with collecting() as errors:
        first, second = Block().cuda(), Block().cuda()
        second(first(on_gpu(2)))
    assert [e.count for e in errors] == [2, 4, 2]


def test_a_batch_on_the_wrong_gpu_is_one_entry():
    with collecting(2) as errors:
        model = Net().to("cuda:1")
        output = model(torch.arange(3).cuda())
        F.mse_loss(output, torch.ones(3, 4, device="cuda:1"))
    assert len(errors) == 1


def test_two_strays_on_another_gpu_are_two_entries():
    with collecting(2) as errors:
        x = on_gpu(2)
        x + torch.ones(2, device="cuda:1")
        x * torch.ones(2, device="cuda:1")
    assert len(errors) == 2


def test_calls_that_refuse_a_tensor_on_its_own():
    with collecting() as errors:
        x = on_gpu(2)
        for _ in range(2):
            (x + 1).pin_memory()
        x.pin_memory()
        x.pin_memory()
    assert [e.count for e in errors] == [2, 2]


CALLS = {
    "attention": lambda: F.scaled_dot_product_attention(
        *[on_gpu(1, 1, 2, 8)] * 3, torch.ones(2, 2), 0.5
    ),
    "convolution": lambda: nn.Conv2d(1, 1, 1)(on_gpu(1, 1, 2, 2)),
    "batch_norm": lambda: nn.BatchNorm1d(2)(on_gpu(3, 2)),
    "lstm": lambda: nn.LSTM(2, 2)(on_gpu(3, 1, 2))[0],
    "lstm_state": lambda: nn.GRU(2, 2).cuda()(on_gpu(3, 1, 2), torch.zeros(1, 1, 2))[0],
    "cell": lambda: nn.GRUCell(2, 2)(on_gpu(3, 2)),
    "generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
    "lengths": lambda: nn.utils.rnn.pack_padded_sequence(on_gpu(1, 1), on_gpu(1).long()).data,
    "class_weights": lambda: F.cross_entropy(
        on_gpu(1, 2), on_gpu(1).long(), torch.ones(2), label_smoothing=0.1
    ),
    "einsum": lambda: torch.einsum("i,i,i", on_gpu(2), torch.ones(2), on_gpu(2)),
    "meshgrid": lambda: torch.meshgrid(on_gpu(2), torch.ones(2), indexing="ij")[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_one_call_counts_once_and_gives_a_gpu_tensor(name):
    with collecting() as errors:
        assert CALLS[name]().is_cuda
    assert [e.count for e in errors] == [1]


@pytest.mark.parametrize("forgotten", ["model", "batch"])
def test_autocast_takes_a_misplaced_tensor_for_moved(forgotten):
    with collecting() as errors:
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(2, 2))
        model.to("cpu" if forgotten == "model" else "cuda")
        with torch.autocast("cuda"):
            output = model(torch.ones(3, 2, 1, device="cpu" if forgotten == "batch" else "cuda"))
        assert (output.is_cuda, output.dtype) == (True, torch.float16)
        output.sum().backward()
    assert len(errors) == 1


def test_other_errors_still_stop_the_program():
    with pw.simulate(keep_going=True), pytest.raises(NotImplementedError):
        on_gpu(2, 2).long() @ on_gpu(2, 2).long()


def test_the_programs_own_error_wins_and_lists_the_mistakes():
    with pytest.raises(KeyError) as raised, pw.simulate(keep_going=True):
        on_gpu(2) + torch.ones(2)
        raise KeyError("own")
    assert "1 placement error" in raised.value.__notes__[0]


def test_an_exit_does_not_hide_the_mistakes():
    with collecting() as errors:
        on_gpu(2) + torch.ones(2)
        raise SystemExit(0)
    assert len(errors) == 1


def test_threads_share_the_entries():
    with collecting() as errors:
        stray = torch.ones(2)
        threads = [threading.Thread(target=lambda: on_gpu(2) + stray) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [e.count for e in errors] == [4]


def test_no_tensor_is_kept_alive():
    with collecting():
        stray, model = torch.ones(2), nn.Linear(2, 2)
        model(on_gpu(2) + stray).pin_memory()
        references = weakref.ref(stray), weakref.ref(model)
        del stray, model
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_the_programs_own_view_of_its_variables_is_left_alone():
    def configure(size):
        given = locals()
        on_gpu(size) + torch.ones(size)
        return given["size"]

    with collecting():
        assert configure(2) == 2


def test_a_loaders_inputs_and_labels_are_an_entry_each(marked):
    data = torch.utils.data.TensorDataset(torch.ones(8, 2), torch.zeros(8, dtype=torch.long))
    with collecting() as errors:
        model = nn.Linear(2, 2).cuda()
        for x, y in torch.utils.data.DataLoader(data, batch_size=2):
            logits = model(x)  # wrong
            F.cross_entropy(logits, y)  # wrong
            logits.argmax(1).eq(y)
    assert [(e.line, e.count) for e in errors] == list(zip(marked("wrong"), (4, 8), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("forgotten", ["model", "ids"])
def test_one_mistake_with_a_transformer_is_one_entry(forgotten):
    from transformers import GPT2Config, GPT2LMHeadModel

    with collecting() as errors:
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2))
        model.to("cpu" if forgotten == "model" else "cuda")
        for _ in range(2):
            ids = torch.randint(99, (2, 5), device="cpu" if forgotten == "ids" else "cuda")
            model(ids, labels=ids).loss.backward()
    assert len(errors) == 1


def test_an_inner_simulation_rules():
    with pw.simulate(keep_going=True) as outer, pw.simulate(), pytest.raises(RuntimeError):
        on_gpu(2) + torch.ones(2)
    assert outer.report().errors == []


def test_a_recording_lists_the_error_that_it_raised(recording, marked):
    with pytest.raises(RuntimeError):
        on_gpu(2) + torch.ones(2)  # wrong
    assert [(e.kind, e.line) for e in recording.report().errors] == [("raised", *marked("wrong"))]
