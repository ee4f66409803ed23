"""Sweeps of torch's samples for layers, losses and optimizers."""

import copy
import itertools
import warnings

import torch
from harness import (
    GPU,
    attempt,
    compare,
    copy_to,
    counts,
    expect_error,
    fault,
    left_out,
    on_cpu,
    same_values,
    tensors,
)
from torch.utils._pytree import tree_map


def chosen(infos, names):
    return [info for info in infos if not names or info.name in names]


def compare_layer(name, layer, args, kwargs):
    if any(map(torch.nn.parameter.is_lazy, layer.parameters())):
        layer(*args, **kwargs)
    twin = copy.deepcopy(layer).cpu()
    weights = list(layer.parameters()), list(twin.parameters())
    # A fused attention kernel draws its dropout in another way.
    random = layer.training and any(
        isinstance(part, torch.nn.MultiheadAttention) and part.dropout for part in layer.modules()
    )
    compare(name, (layer, args, kwargs), (twin, *on_cpu((args, kwargs))), GPU, random, weights)


def modules(names):
    """As `values`, for `module_db` in training and in evaluation, with its error inputs."""
    from torch.testing._internal.common_modules import module_db

    for info, training in itertools.product(chosen(module_db, names), (True, False)):
        options = {"dtype": torch.float32, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, device=str(GPU), **options):
            made, given = sample.constructor_input, sample.forward_input
            if given is None:
                left_out("samples without an input")
                continue
            layer = (
                info.module_cls(*made.args, **made.kwargs).to(GPU, torch.float32).train(training)
            )
            # cuDNN refuses backward through a recurrent layer in evaluation.
            with torch.backends.cudnn.flags(enabled=training):
                compare_layer(info.name, layer, given.args, given.kwargs)
        failing = info.module_error_inputs_func
        for case in failing(info, device=str(GPU), **options) if failing else ():
            expect_error(info.name, case, build_and_call, (info, case.module_error_input), {})


def build_and_call(info, sample):
    made, given = sample.constructor_input, sample.forward_input
    layer = info.module_cls(*made.args, **made.kwargs)
    if given is not None:
        layer.to(GPU)(*given.args, **given.kwargs)


def tables(names):
    """As `values`, for the tables of layers and losses in `common_nn`."""
    from torch.testing._internal import common_nn

    rows = [*common_nn.module_tests, *common_nn.get_new_module_tests(), *common_nn.criterion_tests]
    for row in rows:
        constructor = row.get("constructor") or getattr(torch.nn, row["module_name"])
        kind = (
            common_nn.CriterionTest
            if row.keys() & {"target_fn", "target_size"}
            else common_nn.TestBase
        )
        test = kind(**{**row, "constructor": constructor})
        name = test.get_name().removeprefix("test_")
        if names and name not in names:
            continue
        if not row.get("test_cuda", True):
            left_out("rows that torch does not run on CUDA")
            continue
        torch.manual_seed(0)
        given = test._get_input()
        given = [*given] if isinstance(given, tuple) else [given]
        given = tree_map(lambda t: on_gpu(t).requires_grad_(t.is_floating_point()), given)
        if kind is common_nn.CriterionTest:
            given.append(on_gpu(test._get_target()))
        layer = constructor(*test._get_arg("constructor_args", False)).float().to(GPU)
        compare_layer(name, layer, given, {})


def on_gpu(tensor):
    return copy_to(tensor.detach().float() if tensor.is_floating_point() else tensor, GPU)


def optimizers(names):
    """Each of `optim_db`'s options, in each implementation, takes the steps that the CPU takes."""
    from torch.testing._internal.common_optimizers import optim_db

    for info in chosen(optim_db, names):
        ways = [way for way in info.supported_impls if way != "differentiable"]
        ways = [way for way in ways if way != "fused" or "cuda" in info.supports_fused_on]
        inputs = info.optim_inputs_func(device=str(GPU), dtype=torch.float32)
        for sample, way in itertools.product(inputs, [None, *ways]):
            counts["samples"] += 1
            options = {name: name == way for name in ways} | sample.kwargs
            got = attempt(trained, (info, options, GPU), {})
            if isinstance(got, Exception):
                fault(info.name, f"false alarm: {options}: {got!r}")
                continue
            plain = {name: False for name in (*ways, "capturable") if name in options}
            expected = trained(info, options | plain, torch.device("cpu"))
            same_values(info.name, got, expected, atol=1e-4, rtol=1e-3)
            if any(weight.device != GPU for weight in got):
                fault(info.name, "device")
        failing = info.optim_error_inputs_func
        for case in failing(device=str(GPU), dtype=torch.float32) if failing else ():
            expect_error(info.name, case, build_and_step, (info, case), {})


def trained(info, options, device):
    torch.manual_seed(0)
    weights = [torch.randn(size, 4).to(device).requires_grad_() for size in (3, 5)]
    optimizer = info.optim_cls(weights, **copy.deepcopy(options))

    def closure():
        optimizer.zero_grad()
        loss = sum(weight.square().sum() for weight in weights)
        loss.backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return tensors(weights)


def build_and_step(info, case):
    sample = case.optimizer_error_input
    with warnings.catch_warnings():
        if issubclass(case.error_type, Warning):
            warnings.simplefilter("error")
        optimizer = info.optim_cls(sample.params, **sample.kwargs)
        if case.error_on.name == "STEP_ERROR":
            optimizer.step()
