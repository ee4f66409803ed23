"""Hold the simulator against torch's own samples. Usage: opinfo.py SWEEP [NAME...]

A process of its own, since importing torch's test tools changes global flags. They are imported
under the simulation, because their lists for CUDA depend on the GPU that they find.
"""

import collections
import contextlib
import copy
import itertools
import sys
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import placewise
from placewise._sim.core.events import Watcher
from placewise._sim.dispatch import calls

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
# CUDA has complex32 for the operator that `norm` calls, so OpInfo does not show what refuses it.
KNOWN_MISSES = {("norm", torch.complex32)}
counts = collections.Counter()
faults = {}


def fault(name, what):
    faults.setdefault((name, what.partition(":")[0]), what.replace("\n", " ")[:260])


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def copy_to(value, device):
    """The same values and strides, in other memory."""
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        moved = value.detach().to(device, copy=True)
    else:
        storage = value.untyped_storage().clone().to(device=device)
        moved = torch.empty(0, dtype=value.dtype, device=device)
        moved.set_(storage, value.storage_offset(), value.shape, value.stride())
    return moved.requires_grad_(value.requires_grad)


def on_cpu(value):
    copies = {}  # A tensor that is given twice stays one tensor.
    return tree_map(lambda leaf: copies.setdefault(id(leaf), copy_to(leaf, CPU)), value)


def attempt(function, args, kwargs):
    torch.manual_seed(0)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def gradients(result, inputs):
    outputs = [t for t in tensors(result) if t.requires_grad and t.layout == torch.strided]
    inputs = [t for t in tensors(inputs) if t.requires_grad]
    if not outputs or not inputs:
        return []
    seeds = [torch.ones_like(t) for t in outputs]
    found = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
    return [(g, t) for g, t in zip(found, inputs, strict=True) if g is not None]


def same_values(name, got, expected):
    got, expected = tensors(got), tensors(expected)
    try:
        torch.testing.assert_close([t.cpu() for t in got], expected, equal_nan=True)
    except AssertionError as error:
        fault(name, f"values: {error}")


def entries(names):
    from torch.testing._internal.common_methods_invocations import op_db

    chosen = [op for op in op_db if not names or op.name in names]
    # Jiterator compiles CUDA source, and the rest are kernels that only CUDA has.
    return [op for op in chosen if not op.name.startswith(("jiterator", "torch."))]


def samples(op, dtype, **options):
    torch.manual_seed(0)
    for sample in op.sample_inputs(str(GPU), dtype, **options):
        yield (sample.input, *sample.args), sample.kwargs


def expected_device(args, kwargs):
    if kwargs.get("device") is not None:
        return torch.empty(0, device=kwargs["device"]).device
    if len(args) > 1 and isinstance(args[1], str | torch.device) and str(args[1]) in ("cpu",):
        return CPU
    return GPU if tensors((args, kwargs)) else CPU


def values(names):
    """No false alarm, the CPU's values, and each output and gradient on its device."""
    for op in entries(names):
        if torch.float32 not in op.supported_dtypes("cuda"):
            continue
        for args, kwargs in samples(op, torch.float32, requires_grad=op.supports_autograd):
            counts["samples"] += 1
            host = on_cpu((args, kwargs))
            expected, got = attempt(op, *host), attempt(op, args, kwargs)
            if isinstance(expected, Exception):
                counts["that fail on the CPU too"] += 1
                continue
            if isinstance(got, Exception):
                fault(op.name, f"false alarm: {got!r}")
                continue
            if not op.has_nondeterministic_output and "empty" not in op.name:
                same_values(op.name, got, expected)
            wanted = expected_device(args, kwargs)
            if op.name == "to" and isinstance(args[1], torch.Tensor):
                wanted = args[1].device
            if any(t.device != wanted for t in tensors(got)):
                fault(op.name, f"device: {[t.device for t in tensors(got)]}")
            if isinstance(reference := attempt(gradients, (expected, host), {}), Exception):
                continue
            found = gradients(got, (args, kwargs))
            counts["gradients"] += len(found)
            same_values(op.name, [g for g, _ in found], [g for g, _ in reference])
            if any(g.device != t.device for g, t in found):
                fault(op.name, "gradient's device")


@contextlib.contextmanager
def exact_path_only():
    watcher = Watcher()
    simulation.machine.watch(watcher)
    with mock.patch.object(calls, "_is_scalar_arithmetic", return_value=False):
        yield
    simulation.machine.watch(watcher, on=False)


def verdict(op, args, kwargs, left):
    """What happens with the tensor at position `left` on the CPU."""
    position = itertools.count()

    def placed(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return copy_to(leaf, CPU if next(position) == left else leaf.device)

    result = attempt(op, *tree_map(placed, (args, kwargs)))
    if isinstance(result, Exception):
        return type(result), str(result)
    return [t.device for t in tensors(result)]


def paths(names):
    """With no tensor, then each in turn, on the CPU, the fast and exact paths agree."""
    for op in entries(names):
        if torch.float32 not in op.supported_dtypes("cuda"):
            continue
        for args, kwargs in samples(op, torch.float32):
            for left in range(-1, len(tensors((args, kwargs)))):
                fast = verdict(op, args, kwargs, left)
                with exact_path_only():
                    exact = verdict(op, args, kwargs, left)
                counts["calls"] += 1
                counts["refused"] += isinstance(fast, tuple)
                if fast != exact:
                    fault(op.name, f"paths differ: tensor {left}: {fast} against {exact}")


def dtypes(names):
    """Each dtype that OpInfo lists for CUDA works, and each that only the CPU has is refused."""
    for op in entries(names):
        cuda, cpu = set(op.supported_dtypes("cuda")), set(op.supported_dtypes("cpu"))
        for dtype in sorted(cuda | cpu, key=str):
            some = attempt(lambda o, d: list(itertools.islice(samples(o, d), 8)), (op, dtype), {})
            if isinstance(some, Exception):
                fault(op.name, f"samples of {dtype}: {some!r}")
                continue
            failures = [
                (error, args, kwargs)
                for args, kwargs in some
                if isinstance(error := attempt(op, args, kwargs), Exception)
            ]
            counts["listed for CUDA" if dtype in cuda else "for the CPU alone"] += 1
            if dtype not in cuda:
                if some and not failures and (op.name, dtype) not in KNOWN_MISSES:
                    fault(op.name, f"accepts {dtype}")
                continue
            for error, *arguments in failures:
                if dtype not in cpu or not isinstance(attempt(op, *on_cpu(arguments)), Exception):
                    fault(op.name, f"refuses {dtype}: {error!r}")


def modules(names):
    """As `values`, for layers, in training and in evaluation."""
    from torch.testing._internal.common_modules import module_db

    for info, training in itertools.product(module_db, (True, False)):
        if names and info.name not in names:
            continue
        options = {"dtype": torch.float32, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, device=str(GPU), **options):
            if sample.forward_input is None:
                continue
            counts["samples"] += 1
            made, given = sample.constructor_input, sample.forward_input
            layer = info.module_cls(*made.args, **made.kwargs).to(GPU).train(training)
            if any(map(torch.nn.parameter.is_lazy, layer.parameters())):
                layer(*given.args, **given.kwargs)
            twin, host = copy.deepcopy(layer).cpu(), on_cpu((given.args, given.kwargs))
            # cuDNN refuses backward through a recurrent layer in evaluation.
            with torch.backends.cudnn.flags(enabled=training):
                expected, got = attempt(twin, *host), attempt(layer, given.args, given.kwargs)
            if isinstance(expected, Exception):
                counts["that fail on the CPU too"] += 1
                continue
            if isinstance(got, Exception):
                fault(info.name, f"false alarm: {got!r}")
                continue
            same_values(info.name, got, expected)
            packed = isinstance(given.args[:1] and given.args[0], torch.nn.utils.rnn.PackedSequence)
            if any(t.device != GPU for t in tensors(got) if t.is_floating_point() or not packed):
                fault(info.name, "device")
            found = gradients(got, (given.args, given.kwargs, list(layer.parameters())))
            reference = gradients(expected, (host, list(twin.parameters())))
            counts["gradients"] += len(found)
            same_values(info.name, [g for g, _ in found], [g for g, _ in reference])
            if any(g.device != t.device for g, t in found):
                fault(info.name, "gradient's device")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sweep = {f.__name__: f for f in (values, paths, dtypes, modules)}[sys.argv[1]]
    with placewise.simulate() as simulation:
        sweep(sys.argv[2:])
    for (name, _), what in faults.items():
        print(f"{name}: {what}")
    print(", ".join(f"{count} {what}" for what, count in counts.items()), f"({len(faults)} faults)")
    sys.exit(bool(faults) or not counts)
