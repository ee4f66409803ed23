import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import placewise as pw


def test_the_scaler_scales_on_any_device(device):
    scaler = pw.grad_scaler(str(device), init_scale=8.0)
    assert type(scaler) is torch.amp.GradScaler
    assert scaler._device == device.type
    assert scaler.scale(torch.ones((), device=device)) == 8


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"dtype": torch.float32}, {"enabled": False}]
)
def test_the_scaler_is_for_float16_alone(options, device):
    assert not pw.grad_scaler(device, **options).is_enabled()


@pytest.mark.parametrize(("arguments", "text"), [(["cdua"], "cdua"), (["cpu", torch.int8], "int8")])
def test_the_scaler_names_a_bad_argument(arguments, text):
    with pytest.raises(ValueError, match=text):
        pw.grad_scaler(*arguments)


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.float16, ["fp16", "FP16", "16-mixed", 16, "float16", torch.float16]),
        (torch.bfloat16, ["bf16", "bf16-mixed", torch.bfloat16]),
        (torch.float32, ["fp32", "32-true", 32, torch.float32]),
    ],
)
def test_precisions(dtype, spellings, device):
    x = torch.ones(2, 2, device=device)
    for spelling in spellings:
        stage = pw.Stage("train", device, spelling)
        assert stage.dtype is dtype
        assert stage.scaler.is_enabled() == (dtype is torch.float16)
        with torch.autocast(device.type, torch.bfloat16), stage.autocast():
            assert (x @ x).dtype is dtype


@pytest.mark.parametrize(
    "precision", ["16-true", "bf16-true", "fp8", 64, torch.float64, torch.int8]
)
def test_unsupported_precisions(precision):
    with pytest.raises(ValueError, match="not supported"):
        pw.Stage("train", precision=precision)


def test_a_device_without_autocast_has_only_fp32():
    stage, x = pw.Stage("trace", "meta", "auto"), torch.ones(2, 2, device="meta")
    with stage.autocast():
        assert (x @ x).dtype is stage.dtype is torch.float32
    with pytest.raises(ValueError, match="not supported on meta"):
        pw.Stage("trace", "meta", "fp16").autocast()


def test_auto_is_fp32_on_the_cpu():
    assert pw.Stage("train", "cpu", "auto").dtype is torch.float32


def test_auto_asks_that_very_gpu(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (7, 5)].__getitem__)
    dtypes = [pw.Stage("train", gpu, "auto").dtype for gpu in two_gpus]
    assert dtypes == [torch.bfloat16, torch.float16]


def test_an_out_of_tree_back_end():
    # Registering one cannot be undone.
    script = Path(__file__).with_name("out_of_tree_backend.py")
    # It must be the only accelerator there, so no simulation is passed on.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PLACEWISE_")}
    facts = json.loads(subprocess.check_output([sys.executable, script], env=env, timeout=120))
    assert facts == {
        "auto": "qaic:0",
        "gpu:1": "qaic:1",
        "index in a stage": 1,
        "index afterwards": 0,
        "memory": [1, 2],
        "generic scaler": ["GradScaler", "qaic", True],
        "own scaler": ["OwnScaler", "qaic", True],
        "own scaler for bfloat16": ["OwnScaler", "qaic", False],
        "inherited constructor": ["Inheritor", "qaic", True],
        "auto precision": "torch.float16",
        "bf16": "ValueError",
        "qaic:2": "DeviceUnavailableError",
    }
