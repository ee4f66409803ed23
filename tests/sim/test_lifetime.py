"""Starting and stopping leave torch as it was found."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo
from torch import nn

import placewise


def environment():
    return {name: value for name, value in os.environ.items() if "PYTEST" not in name}


def snapshot():
    """Every attribute of torch's modules and of the classes in them, and the mode stacks."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    spaces = [vars(getattr(m, "__dict__", {}).get("m", m)) for m in [*modules, threading] if m]
    classes = {id(v): v for space in spaces for v in space.values() if issubclass(type(v), type)}
    spaces += [vars(kind) for kind in classes.values()]
    return [(space, dict(space)) for space in spaces], environment()


def assert_restored(before):
    spaces, variables = before
    for space, old in spaces:
        changed = [name for name in {*space, *old} if space.get(name) is not old.get(name)]
        assert not changed
    assert environment() == variables
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "AutocastIPU")


def work():
    layer = nn.Linear(2, 2).cuda()
    with torch.autocast("cuda"):
        result = layer(torch.ones(2, 2, device="cuda"))[torch.tensor([0])]
    (nn.functional.dropout(result) * torch.tensor(2.0)).sum().backward()


@pytest.fixture
def before():
    with placewise.simulate():  # torch fills caches of its own on first use.
        work()
    return snapshot()


def test_after_nested_simulations_and_one_that_raised(before):
    with pytest.raises(ZeroDivisionError), placewise.simulate(gpus=2):
        with placewise.simulate(gpus=3, model="T4"):
            work()
            assert (torch.cuda.device_count(), torch.cuda.get_device_name()) == (3, "Tesla T4")
        assert torch.cuda.device_count() == 2
        work()
        raise ZeroDivisionError
    assert_restored(before)


def test_after_simulations_that_end_out_of_order(before):
    first, second = placewise.simulate(2).start(), placewise.simulate(3).start()
    first.stop()
    assert torch.cuda.device_count() == 3
    second.stop()
    second.stop()
    assert_restored(before)


remembered = []


@contextlib.contextmanager
def interrupted_at(step):
    """Raise KeyboardInterrupt at the given Python call. Yields how many calls were made."""
    calls = [0]

    def count(frame, event, argument):
        # No code can guard the instant between a `with` body and the first line of its exit.
        if frame.f_code.co_name not in ("__exit__", "stop"):
            calls[0] += 1
            if calls[0] == step:
                raise KeyboardInterrupt

    sys.settrace(count)
    try:
        yield calls
    except KeyboardInterrupt as interrupt:
        remembered[:] = [interrupt]  # as a notebook does, which keeps its frames alive
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_an_interrupt_at_a_random_moment(before):
    with interrupted_at(0) as calls, placewise.simulate():
        work()
    for step in random.Random(0).sample(range(1, calls[0]), 150):
        with interrupted_at(step), placewise.simulate():
            work()
        assert not torch.cuda.is_initialized() and not torch._C._len_torch_function_stack(), step
        torch.set_autocast_enabled("cuda", False)  # torch's own contexts can be cut short too.
        torch.set_grad_enabled(True)
        for _ in range(torch.autocast_increment_nesting()):
            torch.autocast_decrement_nesting()
    remembered.clear()
    assert_restored(before)


def test_tensors_are_plain_between_simulations_and_back_on_their_gpu_in_the_next():
    with placewise.simulate(gpus=2):
        tensor = torch.ones(2, device="cuda:1")
    assert tensor.is_cpu and (tensor + torch.ones(2)).tolist() == [2, 2]
    with placewise.simulate(gpus=2):
        assert (tensor + 1).device == torch.device("cuda:1")
    with placewise.simulate(gpus=1), pytest.raises(RuntimeError, match="cuda:1 from another"):
        tensor + 1


def test_stand_ins_that_a_program_kept_act_as_the_originals():
    with placewise.simulate():
        kept = torch.from_dlpack, torch.FloatTensor, torch.Generator, torch.frombuffer
    assert kept[0](kept[1]([1.0])).tolist() == [1]
    assert type(kept[2]()) is torch.Generator
    assert kept[3](bytearray(4), dtype=torch.int32).tolist() == [0]


def test_as_a_decorator():
    @placewise.simulate(gpus=2)
    def plain(depth):
        return plain(depth - 1) if depth else torch.cuda.device_count()

    @placewise.simulate(gpus=3)
    def generator():
        yield torch.cuda.device_count()

    @placewise.simulate(gpus=4)
    async def coroutine():
        return torch.cuda.device_count()

    assert (plain(2), list(generator()), asyncio.run(coroutine())) == (2, [3], 4)
    with pytest.raises(TypeError, match="cannot decorate"):
        placewise.simulate()(nn.Linear)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gpus": 0}, ValueError, "from 1 to"),
        ({"gpus": True}, TypeError, "whole number"),
        ({"gpus": work}, TypeError, r"@simulate\(\)"),
        ({"model": "Z9"}, ValueError, "choose from T4"),
        ({"memory": "lots"}, ValueError, "16GiB"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        placewise.simulate(**options)


def test_a_newer_torch_gets_one_warning(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    for _ in range(2):
        with placewise.simulate():
            pass
    assert [w.filename for w in recwarn if "2.99" in str(w.message)] == [__file__]


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("2", 1), ("3,1", 2), ("0,9,1", 1)])
def test_cuda_visible_devices_is_read_when_cuda_starts(monkeypatch, visible, count):
    with placewise.simulate(gpus=4):
        torch.manual_seed(0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
        if count:
            torch.cuda.init()
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
            assert torch.cuda.device_count() == count


def in_fork(function):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def answer():
        try:
            answers.put(str(function()))
        except RuntimeError as error:
            answers.put(str(error))

    process = context.Process(target=answer)
    process.start()
    process.join()
    return answers.get()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_fork_has_cuda_only_if_its_parent_never_started_it():
    with placewise.simulate():
        torch.manual_seed(0)
        assert in_fork(lambda: torch.ones(1).cuda().device) == "cuda:0"
        tensor = torch.ones(1).cuda()
        assert "Cannot re-initialize CUDA" in in_fork(lambda: torch.ones(1).cuda())
        assert "initialization error" in in_fork(lambda: tensor + 1)
        assert in_fork(lambda: (torch.manual_seed(1), torch.ones(1) + 1)[1]) == "tensor([2.])"


def test_a_tensor_sent_to_another_process_shares_its_memory_and_its_gpu():
    pickler = multiprocessing.reduction.ForkingPickler
    with placewise.simulate(gpus=2):
        sent = torch.zeros(2, device="cuda:1")
        received = pickler.loads(pickler.dumps(sent))
        received += 1
        assert (received.device, sent.tolist()) == (sent.device, [1, 1])


@pytest.mark.slow
def test_a_simulations_own_memory_stays_flat():
    def objects_after(steps):
        for _ in range(steps):
            with torch.autocast("cuda"):
                loss = layer(torch.ones(2, 2).cuda())[torch.tensor([0])].sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return sys.getallocatedblocks()

    with placewise.simulate():
        layer = torch.nn.Linear(2, 2).cuda()
        optimizer = torch.optim.SGD(layer.parameters())
        early = objects_after(1000)
        assert objects_after(9000) - early < 900


def test_threads_work_out_shapes_without_values_at_the_same_time():
    def sizes(first):
        return [torch.ones(1 << 18, n, device="cuda").sin().size(1) for n in range(first, 60, 4)]

    interval = sys.getswitchinterval()
    try:
        with placewise.simulate(values=False), ThreadPoolExecutor(4) as pool:
            sys.setswitchinterval(1e-6)
            found = [size for some in pool.map(sizes, range(4)) for size in some]
    finally:
        sys.setswitchinterval(interval)
    assert sorted(found) == list(range(60))
