"""Check simulated MPS against torch's lists of what fails on a Mac.

Usage: opinfo_sweep.py [NAME...]

A process of its own, since importing torch's test tools changes global flags. They are imported
under the simulation, because they define their lists only where they find MPS.
"""

import collections
import copy
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import placewise
from placewise._sim.backends.mps.table import unimplemented

DTYPES = (torch.float32, torch.int64, torch.complex64)
# torch's own tests make their samples on this device, and some samples ask for it by this name.
DEVICE = "mps:0"
# Listed as unimplemented, though each operator that they call has a kernel or falls back. They are
# counted apart. log_softmax's samples asked for float64 when it was listed, and now for bfloat16.
DISAGREEMENTS = {"log_softmaxwith_dtype", "masked.median", "svd_lowrank"}
TESTS = (None, "test_output_match", "test_output_grad_match", "test_dtypes")
counts = collections.Counter()
faults, missed = [], []


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def on_cpu(leaf):
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu().requires_grad_(leaf.requires_grad)
    return "cpu" if isinstance(leaf, str | torch.device) and "mps" in str(leaf) else leaf


def attempt(function):
    try:
        return function()
    except Exception as error:
        return error


def outcome(op, args, kwargs):
    """The stage that raised and its error, or the results and the gradients."""
    stage = "forward"
    try:
        results = tensors(op(*args, **kwargs))
        stage = "backward"
        outputs = [t for t in results if t.requires_grad and t.layout == torch.strided]
        inputs = [t for t in tensors((args, kwargs)) if t.requires_grad]
        if outputs and inputs:
            seeds = [torch.ones_like(t) for t in outputs]
            results += tensors(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))
    except Exception as error:
        return stage, error
    return "", results


def excused(modifier, op, dtype):
    """Whether torch's own tests on a Mac skip this, or expect it to fail."""
    bare = copy.copy(op)
    bare.decorators = ()
    own = [it for it in op.decorators if getattr(it, "device_type", None) == "mps"]
    marks = [*modifier([bare])[0].decorators, *(it for it in own if it.test_name in TESTS)]
    return any(it.dtypes is None or dtype in it.dtypes for it in marks)


def refusals(op, dtype):
    """The first error of each stage that the CPU does not raise."""
    found = {}
    torch.manual_seed(0)
    differentiable = dtype == torch.float32 and op.supports_autograd
    samples = attempt(lambda: list(op.sample_inputs(DEVICE, dtype, requires_grad=differentiable)))
    if isinstance(samples, Exception):  # Making them takes operators too.
        return {"forward": samples}
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        given = tree_map(on_cpu, (args, kwargs))
        counts["samples"] += 1
        stage, result = outcome(op, args, kwargs)
        if not stage:
            on_mps = any(t.is_mps for t in tensors(args)) and op.name != "to"
            on_mps &= "cpu" not in str(kwargs.get("device"))
            if on_mps and not all(t.is_mps for t in result):
                faults.append(f"{op.name}: a result is not on MPS")
        elif outcome(op, *given)[0] == stage:
            counts[f"samples whose {stage} fails on the CPU too"] += 1
        else:
            found.setdefault(stage, result)
    return found


def check(op, dtype):
    from torch.testing._internal import common_mps

    name = op.name + op.variant_test_name
    found = refusals(op, dtype)
    listed = unimplemented().get(name, ())
    modifiers = {
        "forward": common_mps.mps_ops_modifier,
        "backward": common_mps.mps_ops_grad_modifier,
    }
    forward_excused = excused(modifiers["forward"], op, dtype)
    for stage, error in found.items():
        if not (forward_excused or excused(modifiers[stage], op, dtype)):
            faults.append(f"{name}, {dtype}: false alarm in {stage}: {error!r:.160}")
    if "backward" in found:
        counts[f"{dtype}: backward refused, as on a Mac"] += 1
    if "forward" in found:
        counts[f"{dtype}: refused, as on a Mac"] += 1
    elif (listed is None or dtype in listed) and dtype == torch.float32:
        if name not in DISAGREEMENTS:
            faults.append(f"{name}, {dtype}: runs, but is listed as unimplemented")
        counts[f"{dtype}: run here, but listed as unimplemented"] += 1
    elif listed is None or dtype in listed:
        counts[f"{dtype}: run here, but listed as unimplemented"] += 1
        missed.append(f"{name} in {dtype}")
    elif forward_excused:
        counts[f"{dtype}: run here, but fail or differ on a Mac"] += 1
    else:
        counts[f"{dtype}: run, as on a Mac"] += 1


def main(names):
    warnings.simplefilter("ignore")
    with placewise.simulate(device="mps"):
        from torch.testing._internal.common_methods_invocations import op_db

        for op in (op for op in op_db if not names or op.name in names):
            for dtype in DTYPES:
                if dtype in op.supported_dtypes("cpu") and dtype in op.supported_dtypes("mps"):
                    check(op, dtype)
                else:
                    counts["pairs left out, as OpInfo lacks the dtype on the CPU or MPS"] += 1
    print(*faults, *(f"{count:7,} {what}" for what, count in sorted(counts.items())), sep="\n")
    print("Not refused:", ", ".join(missed))
    print(f"({len(faults)} faults)")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
