"""OpInfo's samples with every tensor taken for large. Leaving values out must change no size."""

import collections
import itertools

import pytest
import torch

import placewise
from placewise._sim.core.placement import tensors_in
from placewise._sim.no_values import memory

pytestmark = [pytest.mark.slow, pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


def described(op, sample, values):
    """The results' metadata and the peak, backward included; and whether values were read."""
    with placewise.simulate(record=True, values=values) as simulation:
        moved = sample.transform(lambda t: t.cuda() if isinstance(t, torch.Tensor) else t)
        kwargs = {**moved.kwargs, **({"device": "cuda"} if "device" in moved.kwargs else {})}
        results = tensors_in([op(moved.input, *moved.args, **kwargs)])
        metadata = [(t.shape, t.dtype, t.device) for t in results]
        if outputs := [t.abs().sum() for t in results if t.requires_grad and not t.is_sparse]:
            sum(outputs).backward()
    report = simulation.report()
    return (metadata, report.peak_memory), bool(report.unknown_reads)


def outcome(op, sample):
    try:
        real, _ = described(op, sample, values=True)
    except Exception:
        return "left out: with every argument on the GPU, it fails with values too"
    try:
        sized, needed_values = described(op, sample, values=False)
    except placewise.NotSimulatedError:
        return "not simulated"
    return "same" if sized == real else "upper bound" if needed_values else "differs"


def test_three_samples_of_each_operator(monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    monkeypatch.setattr(memory, "LARGE", 1)
    found = collections.defaultdict(list)
    for op in op_db:
        if torch.float32 not in op.supported_dtypes("cpu"):
            found["operators left out: no float32 on the CPU"].append(op.full_name)
            continue
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
        for sample in itertools.islice(samples, 0, 9, 3):
            found[outcome(op, sample)].append(op.full_name)
    print({name: len(ops) for name, ops in found.items()})
    assert len(found["same"]) > 1500
    assert set(found["differs"]) <= {"to_sparse"}  # How many elements it keeps depends on values.
    assert set(found["not simulated"]) <= {"geqrf", "linalg.lstsq", "linalg.lstsq.grad_oriented"}
