"""Which device a stage has, and its batches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import placewise as pw

CPU, META = torch.device("cpu"), torch.device("meta")


def test_the_device_is_chosen_on_first_use(environ):
    stage = pw.Stage("train")
    assert repr(stage) == "Stage('train', device='auto', precision='fp32')"
    environ(PLACEWISE_DEVICE="meta")
    assert stage.device == META
    environ(PLACEWISE_DEVICE="cpu")
    assert stage.device == META


def test_a_stages_own_variable_steers_only_that_stage_and_only_auto(environ):
    environ(PLACEWISE_DEVICE="meta", PLACEWISE_TEST_DEVICE="cpu", PLACEWISE_FINE_TUNE_DEVICE="cpu")
    assert pw.Stage("test").device == pw.Stage("fine-tune").device == CPU
    assert pw.Stage("train").device == pw.Stage("test", "meta").device == META


def test_bad_stages(environ):
    with pytest.raises(ValueError, match="cdua"):
        pw.Stage("train", "cdua")
    with pytest.raises(TypeError, match="name"):
        pw.Stage(CPU)
    environ(PLACEWISE_TEST_DEVICE="cuda:99")
    with pytest.raises(pw.DeviceUnavailableError, match="PLACEWISE_TEST_DEVICE"):
        _ = pw.Stage("test").device


def test_auto_means_the_innermost_stage_of_this_thread():
    outside = pw.resolve()
    with pw.Stage("outer", "meta").using(), ThreadPoolExecutor(1) as pool:
        with pw.Stage("inner", "cpu").using():
            assert pw.resolve() == CPU
        assert pw.to_device(torch.ones(1), "auto").is_meta
        assert pool.submit(pw.resolve).result() == pw.Stage("own").device == outside
    assert pw.resolve() == outside


def test_the_device_is_current_but_does_not_steer_other_stages(two_gpus):
    with pw.Stage("outer", "cuda:1").using():
        assert torch.ones(1, device="cuda").device == two_gpus[1]
        assert pw.Stage("inner").device == pw.Stage("inner", "cuda").device == two_gpus[0]
    assert torch.cuda.current_device() == 0


def test_batches(elsewhere):
    stage = pw.Stage("train", elsewhere, "auto")
    batches = stage.batches(torch.utils.data.DataLoader(torch.ones(6), batch_size=2))
    assert len(batches) == 3
    for _ in range(2):
        assert [(b.device, b.dtype) for b in batches] == [(elsewhere, torch.float32)] * 3


def test_batches_of_unknown_number():
    batches = pw.Stage("train", "meta").batches(torch.ones(1) for _ in range(2))
    assert not hasattr(batches, "__len__")
    assert [batch.device for batch in batches] == [META] * 2
