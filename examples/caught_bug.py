"""A model that works on the CPU and breaks on a GPU. Run it with `placewise run`."""

import traceback

import torch
from torch import nn


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.full((64,), 0.3)

    def forward(self, images):
        return images - self.mean


model = nn.Sequential(Normalize(), nn.Linear(64, 10)).cuda()
images = torch.rand(32, 64).cuda()
try:
    model(images)
except RuntimeError:
    print("A planted bug, as a simulated GPU reports it:\n")
    print(traceback.format_exc(limit=-1))
