import pytest
import torch

import placewise


@pytest.fixture
def simulation():
    with placewise.simulate(gpus=2) as running:
        yield running


@pytest.fixture(params=["cuda:1", "mps:0"])
def any_gpu(request):
    """A GPU of each kind, in a simulation."""
    options = {"device": "mps"} if request.param == "mps:0" else {"gpus": 2}
    with placewise.simulate(**options):
        yield torch.device(request.param)


@pytest.fixture
def uncompiled(monkeypatch):
    """Triton's compiler takes most of a kernel's time."""
    monkeypatch.setenv("PLACEWISE_TRITON_COMPILE", "0")
