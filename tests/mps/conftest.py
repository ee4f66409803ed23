import pytest

import placewise


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)
    with placewise.simulate(device="mps") as simulation:
        yield simulation
