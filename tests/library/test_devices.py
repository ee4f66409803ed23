import pytest
import torch

import placewise as pw
from placewise._cli import main

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "spelling",
    ["cpu", " CPU ", "cpu:0", CPU, torch.device("cpu", 0), torch.ones(1), torch.nn.Linear(1, 1)],
)
def test_spellings_of_the_cpu_are_canonical(spelling):
    assert pw.resolve(spelling) == torch.ones(1).device


@pytest.mark.parametrize(
    "spelling", ["cuda:1", " CUDA:1 ", "gpu:1", "1", 1, torch.device("cuda", 1)]
)
def test_spellings_of_the_second_gpu(spelling, two_gpus):
    assert pw.resolve(spelling) == two_gpus[1]
    assert pw.device_index(spelling) == 1


@pytest.mark.parametrize("spelling", ["cuda", "gpu", "auto", None, torch.device("cuda")])
def test_no_index_means_the_current_gpu(spelling, two_gpus):
    pw.set_device("gpu:1")
    assert pw.resolve(spelling) == torch.ones(1, device="cuda").device == two_gpus[1]
    assert pw.device_index(spelling) == 1


@pytest.mark.parametrize("spelling", ["", "cdua", "cuda:", "cuda:-1", "cuda:0:1", "-1", -1, "0,1"])
def test_wrong_spellings(spelling):
    with pytest.raises(ValueError, match="device"):
        pw.resolve(spelling)


@pytest.mark.parametrize("value", [True, 0.0, b"cpu", ["cpu"], torch.float16])
def test_wrong_types(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        pw.resolve(value)


@pytest.mark.parametrize("spelling", ["cuda:99", "cuda:256", 256, "gpu:128", "xla"])
@pytest.mark.parametrize("call", [pw.resolve, pw.set_device, pw.synchronize, pw.memory])
def test_an_absent_device_never_falls_back(call, spelling):
    with pytest.raises(pw.DeviceUnavailableError, match="Present: cpu"):
        call(spelling)


@pytest.mark.parametrize("spelling", ["gpu", 0, "cuda"])
def test_the_error_gives_the_likely_cause(spelling, no_accelerator, environ):
    assert pw.resolve() == CPU
    with pytest.raises(pw.DeviceUnavailableError, match=r"CPU-only|driver"):
        pw.resolve(spelling)
    environ(CUDA_VISIBLE_DEVICES="")
    with pytest.raises(pw.DeviceUnavailableError, match="CUDA_VISIBLE_DEVICES=''"):
        pw.resolve(spelling)


def test_the_variable_steers_auto_alone(environ):
    environ(PLACEWISE_DEVICE=" META ")
    assert pw.resolve() == pw.resolve(None) == torch.device("meta")
    assert pw.resolve("cpu") == CPU


@pytest.mark.parametrize("value", ["", "auto"])
def test_a_variable_may_leave_the_choice_open(value, environ):
    unsteered = pw.resolve()
    environ(PLACEWISE_DEVICE=value)
    assert pw.resolve() == unsteered


@pytest.mark.parametrize(
    ("value", "error"), [("cdua", ValueError), ("cuda:99", pw.DeviceUnavailableError)]
)
def test_a_bad_variable_is_named(value, error, environ):
    environ(PLACEWISE_DEVICE=value)
    with pytest.raises(error, match="PLACEWISE_DEVICE"):
        pw.resolve()


def test_a_module_needs_exactly_one_device(elsewhere):
    with pytest.raises(ValueError, match="no tensors"):
        pw.resolve(torch.nn.ReLU())
    module = torch.nn.Linear(1, 1, device=elsewhere)
    assert pw.resolve(module) == elsewhere
    plain = torch.nn.Sequential(torch.nn.ReLU())
    plain[0].table = module.table = torch.ones(1)
    assert (pw.resolve(plain), pw.resolve(module)) == (CPU, elsewhere)
    module.register_buffer("mask", torch.ones(1))
    with pytest.raises(ValueError, match=f"mask is on cpu, but weight is on {elsewhere}"):
        pw.resolve(module)


@pytest.mark.parametrize(("spelling", "type"), [("cpu", "cuda"), ("cuda:0", "xpu"), (0, "cuda:0")])
def test_device_index_refuses_another_type(spelling, type):
    with pytest.raises(ValueError, match="type"):
        pw.device_index(spelling, type)


def test_only_the_named_gpu_is_selected_and_synchronized(two_gpus, monkeypatch):
    synchronized = []
    monkeypatch.setattr(torch.cuda, "synchronize", synchronized.append)
    for device in ("gpu:1", "cpu"):
        pw.set_device(device)
        pw.synchronize(device)
    assert (torch.cuda.current_device(), synchronized) == (1, [1])


@pytest.mark.filterwarnings("ignore:.*record=True")
def test_memory(device):
    memory = pw.memory(str(device).upper())
    assert memory._fields == ("free", "total")
    assert 0 < memory.free <= memory.total


@pytest.mark.filterwarnings("ignore:.*record=True")
def test_info_says_what_auto_picks_and_why(environ, capsys):
    environ(PLACEWISE_DEVICE="cpu", PLACEWISE_TEST_DEVICE="meta")
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert '"auto" picks cpu, because PLACEWISE_DEVICE=cpu' in printed
    assert 'stage "test" picks meta' in printed

    environ(PLACEWISE_DEVICE="cuda:99")
    assert main(["info"]) == 1
    printed = capsys.readouterr()
    assert "GiB free" in printed.out
    assert "PLACEWISE_DEVICE" in printed.err
