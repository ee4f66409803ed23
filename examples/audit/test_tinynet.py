"""Ordinary tests, which name no GPU. Try: pytest --audit-devices=tinynet examples/audit"""

import torch
from tinynet import Normalize, add_noise


def test_normalize():
    assert Normalize(4)(torch.ones(2, 4)).eq(0.5).all()


def test_add_noise():
    assert add_noise(torch.ones(2, 4)).shape == (2, 4)
