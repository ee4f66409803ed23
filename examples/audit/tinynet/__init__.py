"""A small package that works on the CPU, and has two bugs that only a GPU shows."""

import torch
from torch import nn


class Normalize(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mean = torch.full((width,), 0.5)

    def forward(self, x):
        return x - self.mean


def add_noise(x, scale=0.1):
    noise = torch.randn(x.shape)
    return x + scale * noise
