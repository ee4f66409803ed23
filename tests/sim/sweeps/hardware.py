"""Put OpInfo's samples to a real GPU and to the simulator, and compare their answers.

    hardware.py record real.jsonl --processes 12        # on a machine with a GPU
    hardware.py record simulated.jsonl --model H100     # anywhere, with the same release of torch
    hardware.py compare real.jsonl simulated.jsonl

A call that breaks the CUDA context gets that as its answer, and a new process goes on.
"""

import argparse
import collections
import faulthandler
import itertools
import json
import math
import multiprocessing
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
from harness import CPU, copy_to, gradients, tensors
from opinfo import label, main_dtype, samples
from torch.utils._pytree import tree_map

import placewise
from placewise._verify.survey import CRASHED
from placewise._verify.worker import normalised

DTYPES = "bool uint8 int16 int32 int64 float16 bfloat16 float64 complex64".split()


def some(op, count, dtype=None):
    """Samples from all over the list, with their numbers. They train if the operator can."""
    random.seed(0)
    dtype = dtype or main_dtype(op) or torch.float32
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    trains &= dtype.is_floating_point or dtype.is_complex
    with suppress(Exception):
        every = list(enumerate(itertools.islice(samples(op, dtype, requires_grad=trains), 150)))
        return every[len(every) // (2 * count) :: 1 + len(every) // (count + 1)][:count]
    return []


def changed(sample, change, only):
    """A copy of a sample, with `change` made to each tensor, or to one."""
    position = itertools.count()

    def copy(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_chosen = only in (next(position), None) and change
        result = change(leaf.detach()) if is_chosen else leaf
        return copy_to(result, result.device).requires_grad_(leaf.requires_grad)

    return tree_map(copy, sample)


def cast(dtype):
    return lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor


def kinds(result):
    return [f"{tensor.device} {tensor.dtype}" for tensor in tensors(result)]


def strides(result):
    dense = (t for t in tensors(result) if t.layout == torch.strided and t.numel())
    return [[step for step, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in dense]


def sums(result):
    """One number for each tensor, which depends on the order of its elements."""
    flat = [t.detach().cpu().to_dense().flatten().to(torch.cdouble).abs() for t in tensors(result)]
    return [float(t.nan_to_num(7, 11) @ torch.linspace(1, 2, len(t)).double()) for t in flat]


def run(op, sample, change=None, only=None, describe=kinds, context=nullcontext, backward=False):
    args, kwargs = sample = changed(sample, change, only)
    torch.manual_seed(0)
    with nullcontext() if backward else context():
        result = op.op(*args, **kwargs)
    if backward:
        with context():
            result = [gradient for gradient, _ in gradients(result, sample)]
    return describe(result)


@contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


no_syncs = partial(switched, torch.cuda.set_sync_debug_mode, "error", "default")
deterministic = partial(switched, torch.use_deterministic_algorithms, True, False)


def both_ways(op, count, **options):
    for number, sample in some(op, count):
        yield f"{number}", partial(run, op, sample, **options)
        if any(tensor.requires_grad for tensor in tensors(sample)):
            yield f"{number} backward", partial(run, op, sample, backward=True, **options)


def misplaced(op):
    for number, sample in some(op, 8):
        for at in range(min(len(tensors(sample)), 6) * (len(tensors(sample)) > 1)):
            yield (
                f"{number} tensor {at}",
                partial(run, op, sample, partial(copy_to, device=CPU), at),
            )


def dtypes(op):
    for name in DTYPES:
        for number, sample in some(op, 2, getattr(torch, name)):
            yield f"{number} {name}", partial(run, op, sample)


def mixed_dtypes(op):
    for number, sample in some(op, 3):
        floats = [at for at, tensor in enumerate(tensors(sample)) if tensor.is_floating_point()]
        for at, dtype in itertools.product(floats[1:] and floats[:4], (torch.half, torch.double)):
            yield f"{number} {at} {dtype}", partial(run, op, sample, cast(dtype), at)


def autocast(op):
    for (number, sample), dtype in itertools.product(some(op, 2), (torch.half, torch.float)):
        context = partial(torch.autocast, "cuda")
        yield f"{number} {dtype}", partial(run, op, sample, cast(dtype), context=context)


def second_dimension_last(tensor):
    if tensor.dim() < 2 or tensor.layout != torch.strided:
        return tensor
    at = min(1, tensor.dim() - 2)
    return tensor.movedim(at, -1).contiguous().movedim(-1, at)


def layouts(op):
    for number, sample in some(op, 4):
        yield f"{number}", partial(run, op, sample, describe=strides)
        yield (
            f"{number} permuted",
            partial(run, op, sample, second_dimension_last, describe=strides),
        )


# Each gives an operator's questions, as pairs of a name and a function.
TOPICS = {
    "misplaced": misplaced,
    "syncs": partial(both_ways, count=4, context=no_syncs),
    "determinism": partial(both_ways, count=3, context=deterministic),
    "autocast": autocast,
    "mixed_dtypes": mixed_dtypes,
    "layouts": layouts,
    "values": partial(both_ways, count=6, describe=sums),
    "dtypes": dtypes,
}


def answer(question):
    try:
        result = question()
        torch.cuda.synchronize()
        return result
    except Exception as error:
        return f"{type(error).__name__}: {normalised(str(error))[:300]}"


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(map(json.loads, lines))


def work(options, share, path):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    done = read(path)
    for topic in options.topics:
        gpu = nullcontext()
        if options.model:
            gpu = placewise.simulate(model=options.model, record=topic == "syncs")
        with gpu, path.open("a", buffering=1) as file:
            from torch.testing._internal.common_methods_invocations import op_db

            for op in op_db[share :: options.processes]:
                finished = f"{topic}|{label(op)}|"
                if finished in done or (options.operators and op.name not in options.operators):
                    continue
                for name, question in TOPICS[topic](op):
                    if finished + name not in done:
                        faulthandler.dump_traceback_later(60, exit=True)
                        print(json.dumps([finished + name, CRASHED]), file=file)
                        print(json.dumps([finished + name, answer(question)]), file=file)
                        torch.cuda.synchronize()  # It raises if the context is broken.
                print(json.dumps([finished, None]), file=file)


def record(options):
    def keep_working(share):
        path = options.file.with_suffix(f".{share}.part")
        path.touch()
        while True:
            before = path.stat().st_size
            worker = spawn.Process(target=work, args=(options, share, path))
            worker.start()
            worker.join()
            if not worker.exitcode or path.stat().st_size == before:
                return path

    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(options.processes) as pool:
        parts = list(pool.map(keep_working, range(options.processes)))
    options.file.write_text("".join(part.read_text() for part in parts))
    for part in parts:
        part.unlink()


def verdict(real, simulated):
    if isinstance(simulated, str) and simulated.startswith("NotSimulatedError"):
        return "not simulated"
    if isinstance(real, str) or isinstance(simulated, str):
        if not isinstance(real, str):
            return "false alarm"
        if not isinstance(simulated, str):
            return "miss"
        return "agree" if real == simulated else "other words"
    if real and isinstance(real, list) and isinstance(real[0], float):
        close = partial(math.isclose, rel_tol=2e-3, abs_tol=1e-3)
        same = len(real) == len(simulated) and all(map(close, real, simulated))
        return "agree" if same else "other result"
    return "agree" if real == simulated else "other result"


def compare(options):
    real, simulated = read(options.real), read(options.simulated)
    counts = collections.defaultdict(collections.Counter)
    for key in sorted(key for key in real | simulated if not key.endswith("|")):
        both = key in real and key in simulated
        said = verdict(real[key], simulated[key]) if both else "asked of one side only"
        counts[key.partition("|")[0]][said] += 1
        if both and said != "agree":
            print(f"{said}: {key}\n  GPU        {real[key]}\n  simulator  {simulated[key]}")
    for topic, tally in counts.items():
        print(f"{topic}: {', '.join(f'{n} {said}' for said, n in tally.most_common())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("file", type=Path)
    recording.add_argument("--model", help="simulate this GPU")
    recording.add_argument("--processes", type=int, default=1)
    recording.add_argument("--topics", nargs="+", choices=TOPICS, default=list(TOPICS))
    recording.add_argument("--operators", nargs="+")
    recording.set_defaults(command=record)
    comparing.add_argument("real", type=Path)
    comparing.add_argument("simulated", type=Path)
    comparing.set_defaults(command=compare)
    options = parser.parse_args()
    options.command(options)
