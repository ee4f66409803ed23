"""A real model under `torch.compile`."""

import pytest

pytestmark = pytest.mark.slow

# In a process of its own, since transformers remembers whether it saw a GPU when imported.
PROGRAM = """
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

import placewise


def trained(device, backend):
    torch._dynamo.reset()
    counters.clear()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    run = torch.compile(model, backend=backend) if backend else model
    tokens, losses = torch.arange(16, device=device).view(2, 8), []
    torch.manual_seed(0)
    for _ in range(2):
        loss = run(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, (counters["stats"]["unique_graphs"], dict(counters["graph_break"]))


_, on_cpu = trained("cpu", "eager")
with placewise.simulate():
    expected, _ = trained("cuda", None)
    losses, on_gpu = trained("cuda", "inductor")
print(losses, expected, on_gpu[0], len(on_gpu[1]))
assert losses == expected and losses[1] < losses[0]
assert on_gpu == on_cpu and on_gpu[0] > 0, (on_gpu, on_cpu)
"""


def test_distilgpt2_has_the_eager_loss_and_the_cpus_graph_breaks(python):
    pytest.importorskip("transformers")
    result = python("-c", PROGRAM)
    assert result.returncode == 0, result.stderr
