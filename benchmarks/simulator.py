"""What simulation costs: tiny operators, a small layer, a real model and a whole run."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

import placewise

from .timing import Row, Timer, Work, best_of, duration, timer

Builder = Callable[[str], Work]  # From a device to the work on it.


def on_cpu(build: Builder) -> Timer:
    return timer(build("cpu"))


def simulated(build: Builder, record: bool = False) -> Timer:
    with placewise.simulate():
        run = timer(build("cuda"))

    def in_simulation(calls: int) -> float:
        with placewise.simulate(record=record):
            if calls > 1:
                run(1)  # Short work would be swamped by the start of CUDA.
            return run(calls)

    return in_simulation


def row(work: str, against: str, ours: float, theirs: float, at_most: float) -> Row:
    detail = f"{duration(ours)} against {duration(theirs)}"
    return Row(work, against, ours / theirs, at_most=at_most, detail=detail)


def repeated(statement: str) -> Builder:
    """A hundred of `statement` in a row, so that the timer's own loop does not count."""

    def build(device: str) -> Work:
        names = {"torch": torch, "a": torch.ones(4, 4, device=device)}
        return eval(f"lambda: ({f'{statement}, ' * 100})", names)

    return build


def tiny_operators() -> Iterator[Row]:
    statements = {"add": "a + a", "relu": "torch.relu(a)", "view": "a.view(16)", "mm": "a.mm(a)"}
    for name, statement in statements.items():
        build = repeated(statement)
        best = best_of({"cpu": on_cpu(build), "gpu": simulated(build)}, seconds=0.02)
        yield row(
            f"Simulated {name}, 4 by 4", "plain CPU", best["gpu"] / 100, best["cpu"] / 100, 3.5
        )


def training_step(model: torch.nn.Module, loss: Work, dtype: torch.dtype | None = None) -> Work:
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(init_scale=64, enabled=dtype == torch.float16)

    def step() -> None:
        with torch.autocast("cuda", dtype) if dtype else nullcontext():
            value = loss()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def small_layer(device: str) -> Work:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).to(device)
    batch = torch.randn(8, 32, 64, device=device)
    return training_step(layer, lambda: layer(batch).square().mean())


def language_model(device: str, dtype: torch.dtype | None = None) -> Work:
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    tokens = torch.randint(50257, (4, 128), device=device)
    return training_step(model, lambda: model(tokens, labels=tokens).loss, dtype)


def small_training() -> Iterator[Row]:
    timers = {
        "cpu": on_cpu(small_layer),
        "Simulated": simulated(small_layer),
        "Recorded": simulated(small_layer, record=True),
    }
    best = best_of(timers, rounds=30, seconds=0.1)
    for name, at_most in [("Simulated", 1.5), ("Recorded", 3.5)]:
        yield row(
            f"{name} AdamW step, width-64 layer", "plain CPU", best[name], best["cpu"], at_most
        )


def large_training() -> Iterator[Row]:
    variants = {
        "Simulated distilgpt2 step": (simulated(language_model), 1.1),
        "Recorded distilgpt2 step": (simulated(language_model, record=True), 1.15),
    }
    for name in ("float16", "bfloat16"):
        build = functools.partial(language_model, dtype=getattr(torch, name))
        variants[f"Simulated distilgpt2 step, {name} autocast"] = simulated(build), 1.5
    timers = {name: run for name, (run, _) in variants.items()}
    best = best_of({"cpu": on_cpu(language_model), **timers}, rounds=4)
    for name, (_, at_most) in variants.items():
        yield row(name, "plain CPU, float32", best[name], best["cpu"], at_most)


def peak_memory() -> Iterator[Row]:
    """The peak resident memory of a process that takes three steps."""
    peaks = {}
    for device in ("cpu", "cuda"):
        child = subprocess.Popen([sys.executable, "-m", __spec__.name, device])
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        peaks[device] = usage.ru_maxrss
    ratio = peaks["cuda"] / peaks["cpu"]
    yield Row("Simulated distilgpt2 step, peak memory", "plain CPU", ratio, at_most=1.1)


def whole_run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "scale.py")
        script.write_text(
            "import sys, torch\ntorch.ones(3, device=sys.argv[1]) * torch.tensor(2.0)\n"
        )

        def python(*arguments: str) -> Timer:
            command = [sys.executable, *arguments]
            return timer(lambda: subprocess.run(command, check=True, capture_output=True))

        ours = python("-m", "placewise", "run", str(script), "cuda")
        best = best_of({"ours": ours, "python": python(str(script), "cpu")}, rounds=5)
    yield row("`placewise run`, one product", "`python`", best["ours"], best["python"], 1.25)


def rows() -> Iterator[Row]:
    # First, since a child's peak starts at its parent's size.
    for group in (peak_memory, whole_run, tiny_operators, small_training, large_training):
        yield from group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with placewise.simulate() if sys.argv[1] == "cuda" else nullcontext():
        timer(language_model(sys.argv[1]))(3)
