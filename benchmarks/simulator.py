"""What simulation costs: tiny operators, a small layer, a real model and a whole run."""

import compileall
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

from .timing import Row, Timer, Work, best_of, timer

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


def row(work: str, other: str, ours: float, theirs: float) -> Row:
    return Row(work, other, ours / theirs, ours)


def repeated(statement: str) -> Builder:
    """A hundred of `statement` in a row, so that the timer's own loop does not count."""

    def build(device: str) -> Work:
        names = {"torch": torch, "device": device, "a": torch.ones(4, 4, device=device)}
        return eval(f"lambda: ({f'{statement}, ' * 100})", names)

    return build


def tiny_operators() -> Iterator[Row]:
    for statement in (
        *("a + a", "torch.relu(a)", "a.view(16)", "a.mm(a)"),
        *("a / 3", "a.long()", "torch.randn(4, 4, device=device)"),  # These give CUDA's values.
    ):
        build = repeated(statement)
        best = best_of({"cpu": on_cpu(build), "gpu": simulated(build)}, seconds=0.02)
        work = f"Simulated `{statement}`, 4 by 4"
        yield row(work, "plain CPU", best["gpu"] / 100, best["cpu"] / 100)
    yield from least_modes()


class EmptyMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args)


class TaggingMode(torch.overrides.TorchFunctionMode):
    """The least that tags on storages can cost: it reads and writes them, and checks nothing."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        for value in args:
            tag = value.untyped_storage().tag
        result = func(*args)
        result.untyped_storage().tag = tag
        return result


def least_modes() -> Iterator[Row]:
    add = repeated("a + a")("cpu")
    add.__globals__["a"].untyped_storage().tag = 0
    for work, mode in (("does nothing", EmptyMode()), ("only passes a tag on", TaggingMode())):
        vars(mode)["__torch_function__"] = mode.__torch_function__  # as the simulator's does

        def under_mode(calls: int, mode: object = mode) -> float:
            with mode:
                return timer(add)(calls)

        best = best_of({"cpu": timer(add), "mode": under_mode}, seconds=0.02)
        ratio = best["mode"] / best["cpu"]
        yield Row(f"`a + a` under a `TorchFunctionMode` that {work}", "plain CPU", ratio)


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


def small_layer(device: str, sequences: int) -> Work:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).to(device)
    batch = torch.randn(sequences, 32, 64, device=device)
    return training_step(layer, lambda: layer(batch).square().mean())


def language_model(device: str, dtype: torch.dtype | None = None) -> Work:
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    tokens = torch.randint(50257, (4, 128), device=device)
    return training_step(model, lambda: model(tokens, labels=tokens).loss, dtype)


def small_training() -> Iterator[Row]:
    for sequences in (8, 1):
        build = functools.partial(small_layer, sequences=sequences)
        variants = {"Simulated": simulated(build), "Recorded": simulated(build, record=True)}
        best = best_of({"cpu": on_cpu(build), **variants}, rounds=30, seconds=0.1)
        for name in variants:
            work = f"{name} AdamW step, width-64 layer, {sequences} by 32 tokens"
            yield row(work, "plain CPU", best[name], best["cpu"])


def large_training() -> Iterator[Row]:
    variants = {
        "Simulated distilgpt2 step": simulated(language_model),
        "Recorded distilgpt2 step": simulated(language_model, record=True),
    }
    for name in ("float16", "bfloat16"):
        build = functools.partial(language_model, dtype=getattr(torch, name))
        variants[f"Simulated distilgpt2 step, {name} autocast"] = simulated(build)
    best = best_of({"cpu": on_cpu(language_model), **variants}, rounds=4)
    for name in variants:
        yield row(name, "plain CPU, float32", best[name], best["cpu"])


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
    yield Row("Simulated distilgpt2 step, peak memory", "plain CPU", ratio)


def whole_run() -> Iterator[Row]:
    compileall.compile_dir(
        Path(placewise.__file__).parent, quiet=1
    )  # As pip does, and did for torch.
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
    yield row("`placewise run`, one product", "`python`", best["ours"], best["python"])


def rows() -> Iterator[Row]:
    memory = list(peak_memory())  # First, since a child's peak starts at its parent's size.
    for group in (large_training, small_training, tiny_operators, whole_run):
        yield from group()
    yield from memory


if __name__ == "__main__":
    torch.set_num_threads(1)
    with placewise.simulate() if sys.argv[1] == "cuda" else nullcontext():
        timer(language_model(sys.argv[1]))(3)
