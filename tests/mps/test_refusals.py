"""What MPS refuses, in its words, and the nearest calls that it accepts."""

import multiprocessing.reduction
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.multiprocessing
from torch.nn import functional as F

import placewise
from placewise._sim.backends.mps.table import rows


def mps(*sizes, **options):
    return torch.ones(sizes, device="mps", **options)


def cpu(*sizes, **options):
    return torch.ones(sizes, **options)


FLOAT64 = "Cannot convert a MPS Tensor to float64"
MISSING = "is not currently implemented for the MPS device"
REFUSED = {
    "made as float64": (lambda: mps(2, dtype=torch.float64), TypeError, FLOAT64),
    "moved as float64": (lambda: cpu(2).double().to("mps"), TypeError, FLOAT64),
    "from data": (lambda: torch.tensor([1], dtype=float, device="mps"), TypeError, FLOAT64),
    "cast": (lambda: mps(2).double(), TypeError, FLOAT64),
    "summed": (lambda: mps(2).sum(dtype=torch.float64), TypeError, FLOAT64),
    "promoted": (lambda: mps(2).float_power(2), TypeError, FLOAT64),
    "complex128": (lambda: mps(2).to(torch.complex128), TypeError, FLOAT64),
    "module": (lambda: torch.nn.Linear(1, 1).double().to("mps"), TypeError, FLOAT64),
    "float8": (lambda: mps(2).to(torch.float8_e4m3fn), TypeError, "convert Float8_e4m3fn"),
    "17 dimensions": (lambda: mps(*[1] * 17), RuntimeError, "dimensions <= 16, but got 17"),
    "no kernel": (lambda: torch.linalg.eig(mps(2, 2)), NotImplementedError, MISSING),
    "compressed rows": (lambda: mps(2, 2).to_sparse_csr(), NotImplementedError, "MPS"),
    "uneven pool": (lambda: F.adaptive_avg_pool2d(mps(1, 5, 5), 2), RuntimeError, "divisible"),
    "crossed pool": (lambda: F.adaptive_max_pool2d(mps(1, 4, 2), (2, 4)), RuntimeError, "both"),
    "type name": (lambda: mps(1).type(mps(1).type()), ValueError, "'torch.mps.FloatTensor'"),
    "elementwise": (lambda: mps(2) + cpu(2), RuntimeError, "two devices, mps:0 and cpu"),
    "embedding": (lambda: F.embedding(cpu(1).long(), mps(2, 2)), RuntimeError, "Placeholder"),
    "loss": (lambda: F.cross_entropy(mps(1, 2), cpu(1).long()), RuntimeError, "Placeholder"),
    "linear": (lambda: F.linear(cpu(2), mps(2, 2)), RuntimeError, "argument input is on cpu"),
    "product": (lambda: mps(2, 2) @ cpu(2, 2), RuntimeError, "#2 'mat2' is on CPU"),
    "convolution": (lambda: F.conv1d(mps(1, 1, 2), cpu(1, 1, 1)), RuntimeError, "MPSFloatType"),
    "cat": (lambda: torch.cat([mps(1), cpu(1)]), RuntimeError, "same device"),
    "index": (lambda: cpu(2)[mps(1).long()], RuntimeError, "indices should be either on cpu"),
    "sharing": (
        lambda: multiprocessing.reduction.ForkingPickler.dumps(mps(1)),
        RuntimeError,
        "_share_filename_: only available on CPU",
    ),
}
ACCEPTED = {
    "cast on the way": lambda: cpu(2).double().to("mps", torch.float32),
    "float64 scalar": lambda: mps(2) * cpu().double(),
    "copy from float64": lambda: mps(2).copy_(cpu(2).double()),
    "CPU indices": lambda: mps(2)[cpu(1).long()],
    "even pool": lambda: F.adaptive_avg_pool2d(mps(1, 6, 6), 2),
    "global pool": lambda: F.adaptive_avg_pool2d(mps(1, 5, 7), 1),
    "uneven max pool": lambda: F.adaptive_max_pool2d(mps(1, 5, 5), 2),
    "integer product": lambda: mps(2, 2).long() @ mps(2, 2).long(),
    "integer weights": lambda: mps(2).long().bincount(mps(2).long()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(mac, name):
    call, kind, message = REFUSED[name]
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(mac, name):
    assert ACCEPTED[name]().is_mps


def test_the_note_names_the_line_and_a_fix(mac):
    with pytest.raises(TypeError) as caught:
        cpu(2).double().to("mps")
    [note] = caught.value.__notes__
    assert "mps:0, float64" in note and '.to("mps")' in note and "Likely fix: use float32" in note


def test_a_missing_backward_kernel_fails_only_training(mac):
    if "MPS" in rows()["_upsample_bicubic2d_aa_backward"].keys:
        pytest.skip("this torch has the kernel")
    x = mps(1, 1, 4, 4, requires_grad=True)
    resized = F.interpolate(x, size=2, mode="bicubic", antialias=True)
    with pytest.raises(NotImplementedError, match="_upsample_bicubic2d_aa_backward"):
        resized.sum().backward()
    F.interpolate(x.cpu(), size=2, mode="bicubic", antialias=True).to("mps").sum().backward()
    assert x.grad.is_mps


def test_the_fallback_warns_once_and_its_copies_are_counted(monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    with placewise.simulate(device="mps", record=True) as simulation:
        x = torch.eye(2, device="mps")
        with pytest.warns(UserWarning, match="'aten::linalg_eig' .* will fall back") as caught:
            values, _ = torch.linalg.eig(x)
        assert values.is_mps and values.tolist() == [1, 1] and caught[0].filename == __file__
        torch.linalg.eig(x)
    copies = [entry for entry in simulation.report().transfers if "eig(x)" in entry.source]
    assert [(entry.bytes_to_cpu, entry.bytes_to_gpu) for entry in copies] == [(16, 48)] * 2


def test_the_variable_comes_too_late_once_torch_has_loaded(mac, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    with pytest.raises(NotImplementedError, match=MISSING):
        torch.linalg.eig(mps(2, 2))


def test_keeping_going_gives_one_entry_for_each_mistake():
    with pytest.raises(ExceptionGroup) as caught, placewise.simulate(device="mps", keep_going=True):
        wide = mps(2).double()
        (wide * 2).sum().cos()
        torch.linalg.eig(mps(2, 2))
        mps(2) + cpu(2)
    kinds = [type(error) for error in caught.value.exceptions]
    assert kinds == [TypeError, NotImplementedError, RuntimeError]


@pytest.mark.slow
@pytest.mark.sweep
def test_torchs_own_lists():
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("opinfo_sweep.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    print(done.stdout)
    assert "(0 faults)" in done.stdout, done.stderr
