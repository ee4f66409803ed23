"""Models of five kinds, small enough to run with values and large enough to lose them."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def mlp():
    model = nn.Sequential(
        nn.Linear(512, 1024), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(1024), nn.Linear(1024, 10)
    ).cuda()
    x, y = torch.randn(512, 512).cuda(), torch.randint(10, (512,)).cuda()
    return model, lambda: F.cross_entropy(model(x), y)


def convnet():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.Upsample(scale_factor=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to("cuda", memory_format=torch.channels_last)
    x = torch.randn(8, 3, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)
    return model, lambda: model(x).square().mean()


def transformer():
    """Under autocast, with its second layer checkpointed."""
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)]
    model = nn.ModuleList([nn.Embedding(2048, 256), *layers, nn.Linear(256, 2048)]).cuda()
    tokens = torch.randint(2048, (8, 128)).cuda()

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            x = checkpoint(model[2], model[1](model[0](tokens)), use_reentrant=False)
            return F.cross_entropy(model[3](x).flatten(0, 1), tokens.flatten())

    return model, loss


def lstm():
    model = nn.LSTM(512, 256, batch_first=True).cuda()
    x = torch.randn(128, 8, 512, device="cuda")
    return model, lambda: model(x)[0].sum()


def graph_network():
    model = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)]).cuda()
    nodes, edges = torch.randn(8192, 64).cuda(), torch.randint(8192, (2, 16384)).cuda()

    def loss():
        x = nodes
        for layer in model:
            x = torch.zeros_like(x).index_add(0, edges[1], layer(x)[edges[0]]).relu()
        return x.logsumexp(1).mean()

    return model, loss


KINDS = [mlp, convnet, transformer, lstm, graph_network]


def train(make, steps=2):
    model, loss = make()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model
