"""What `record=True` costs in a training step, beside the same step on the plain CPU."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import placewise as pw

from .timing import Row, Timer, Work, best_of, duration, timer


def rows() -> Iterator[Row]:
    yield _row("recording, distilgpt2 step, 4 x 64 tokens", _distilgpt2, 1.15, rounds=5)
    yield _row("recording, width-64 layer step, 8 x 32 tokens", _layer, 3.5, rounds=40)


def _row(work: str, build: Callable[[str], Work], target: float, rounds: int) -> Row:
    timers = {"cpu": timer(build("cpu")), "recording": _recording(build)}
    times = best_of(timers, rounds, seconds=0.05)
    detail = f"{duration(times['recording'])} against {duration(times['cpu'])}"
    return Row(work, "the plain CPU", times["recording"] / times["cpu"], None, target, detail)


def _recording(build: Callable[[str], Work]) -> Timer:
    with pw.simulate():
        step = build("cuda")

    def run(calls: int) -> float:
        with pw.simulate(record=True):
            step()  # A new simulation meets each function and tensor for the first time.
            return timer(step)(calls)

    return run


def _training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
    # CUDA's default, so that both sides run the same operators.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _distilgpt2(device: str) -> Work:
    """Its architecture, with random weights, which take as long as trained ones."""
    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device).train()
    model.loss_type = "ForCausalLM"
    ids = torch.randint(model.config.vocab_size, (4, 64), device=device)
    return _training(model, lambda: model(ids, labels=ids).loss)


def _layer(device: str) -> Work:
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).to(device)
    x = torch.randn(8, 32, 64, device=device)
    return _training(layer, lambda: layer(x).square().mean())
