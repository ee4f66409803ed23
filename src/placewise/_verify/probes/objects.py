"""Tensors as objects: their storage and type, conversions, files, generators and processes."""

import io
import multiprocessing
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from . import Inapplicable, Probes
from ._operands import cpu, gpu, gpu1, second_gpu

# The stubs know neither the legacy classes nor these arguments of theirs.
_legacy: Any = torch
_ABSENT = 100


def _set_data(target: Tensor, source: Tensor) -> Tensor:
    target.data = source
    return target


def _numpy(tensor: Tensor, force: bool = False) -> object:
    if find_spec("numpy") is None:
        raise Inapplicable("needs NumPy")
    return tensor.numpy(force=force).tolist()


def _moved_module() -> object:
    module = torch.nn.BatchNorm1d(2)
    module.plain = plain = cpu(2)
    module.weight.grad = cpu(2)
    before = module.weight, module.weight.grad, module.running_mean
    module.cuda()
    after = module.weight, module.weight.grad, module.running_mean
    return *after, plain, [old is new for old, new in zip(before, after, strict=True)]


def _saved_and_loaded(value: object, map_location: str | None = None) -> object:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location=map_location)


def _use_gpu_in_fork() -> str:
    if "fork" not in multiprocessing.get_all_start_methods():
        raise Inapplicable("needs fork")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        try:
            sender.send(str(gpu(2).device))
        except RuntimeError as error:
            sender.send(str(error))

    gpu(2)
    process = context.Process(target=child)
    with receiver:
        with sender:
            process.start()
        process.join()
        return str(receiver.recv())


PROBES: Probes = {
    "set": lambda: gpu(2).set_(gpu(2).untyped_storage()),
    "set_cpu_storage": lambda: gpu(2).set_(cpu(2).untyped_storage()),
    "set_other_gpus_storage": lambda: gpu(2).set_(gpu1(2).untyped_storage()),
    "data_to_gpu": lambda: _set_data(cpu(2), gpu(2)),
    "data_to_cpu": lambda: _set_data(gpu(2), cpu(2)),
    "data_to_meta": lambda: _set_data(gpu(2), cpu(2).to("meta")),
    "data_to_sparse": lambda: _set_data(gpu(2), gpu(2).to_sparse()),
    "numpy": lambda: _numpy(gpu(2)),
    "numpy_device_before_grad": lambda: _numpy(gpu(2).requires_grad_()),
    "numpy_forced": lambda: _numpy(gpu(2), force=True),
    "tolist_and_item": lambda: (gpu(2).tolist(), gpu().item()),
    "repr": lambda: repr(gpu(2)),
    "pin_cpu": lambda: cpu(2).pin_memory().is_pinned(),
    "pin_gpu": lambda: gpu(2).pin_memory(),
    "share_memory": lambda: gpu(2).share_memory_(),
    "share_storage_by_file": lambda: gpu(2).untyped_storage()._share_filename_cpu_(),
    "legacy_gpu_class": lambda: _legacy.cuda.FloatTensor(2),
    "legacy_cpu_class_with_gpu": lambda: _legacy.FloatTensor(2, device="cuda"),
    "legacy_new": lambda: gpu(2).new(2),
    "legacy_new_with_cpu": lambda: gpu(2).new(2, device="cpu"),
    "legacy_tensor_of_tensor": lambda: torch.Tensor(gpu(2)),
    "legacy_cpu_class_of_tensor": lambda: _legacy.FloatTensor(gpu(2)),
    "legacy_new_of_tensor": lambda: cpu(2).new(gpu(2)),
    "type_name": lambda: gpu(2).type(),
    "type_dtype": lambda: gpu(2).type(torch.float64),
    "type_cpu_class": lambda: gpu(2).type(_legacy.FloatTensor),
    "type_gpu_name": lambda: cpu(2).type("torch.cuda.DoubleTensor"),
    "type_keeps_index": lambda: gpu1(2).type("torch.cuda.DoubleTensor"),
    "tensor_of_gpu_scalars": lambda: torch.tensor([gpu(), gpu()]),
    "tensor_of_gpu_vectors": lambda: torch.tensor([gpu(2), gpu(2)]),
    "tensor_of_tensor": lambda: torch.tensor(gpu(2)),
    "module_to": _moved_module,
    "load": lambda: _saved_and_loaded([cpu(2), gpu(2)]),
    "load_second_gpu": lambda: _saved_and_loaded(gpu1(2)),
    "load_mapped_to_cpu": lambda: _saved_and_loaded(gpu(2), "cpu"),
    "load_mapped_to_gpu": lambda: _saved_and_loaded(cpu(2), "cuda:0"),
    "load_on_absent_gpu": lambda: _saved_and_loaded(gpu(2), f"cuda:{_ABSENT}"),
    "absent_gpu": lambda: torch.ones(2, device=f"cuda:{_ABSENT}"),
    "absent_gpus_properties": lambda: torch.cuda.get_device_properties(_ABSENT),
    "generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
    "generator_of_cpu": lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
    "generator_for_cpu": lambda: torch.rand(2, generator=torch.Generator("cuda")),
    "generator_of_other_gpu": lambda: gpu(2).normal_(generator=torch.Generator(second_gpu())),
    "generator_unused": lambda: torch.randperm(0, device="cuda", generator=torch.Generator()),
    "fork": _use_gpu_in_fork,
}
