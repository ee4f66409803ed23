import pytest
import torch


@pytest.fixture(autouse=True)
def _same_start(environ):
    torch.manual_seed(0)
