"""Tensors as objects, their gradients, and the use of several GPUs."""

import io
import multiprocessing
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import comm

from . import Inapplicable, Probes, cpu, gpu, gpu1, second_gpu

# Tensors as objects: their storage and type, conversions, files, generators and processes.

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


OBJECTS: Probes = {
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
    "made_into_cpu_tensor": lambda: torch.ones(2, device="cuda", out=cpu(2)),
    "made_into_gpu_tensor": lambda: torch.ones(2, device="cpu", out=gpu(2)),
    "made_into_other_gpus_tensor": lambda: torch.ones(2, device="cuda:0", out=gpu1(2)),
    "map_with_gpu_tensor": lambda: cpu(2).map_(gpu(2), max),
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


# Where gradients land, and where they may not.


def _assign_grad(tensor: Tensor, grad: Tensor) -> Tensor:
    tensor.grad = grad
    return tensor.grad


def _grad(leaf: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor | None:
    forward(leaf.requires_grad_()).sum().backward()
    return leaf.grad


class _GradientOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.cpu()


def _unpacked_to_cpu(tensor: Tensor) -> Tensor:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.cpu, lambda saved: saved):
        return tensor.sin()


def _recurrent_grad(training: bool) -> Tensor | None:
    layer = nn.LSTM(2, 2).cuda().train(training)
    return _grad(gpu(3, 1, 2), lambda inputs: layer(inputs)[0])


def _deterministic_grad(forward: Callable[[Tensor], Tensor]) -> Tensor | None:
    torch.use_deterministic_algorithms(True)
    return _grad(gpu(1, 1, 4, 4), forward)


AUTOGRAD: Probes = {
    "grad_on_gpu": lambda: _grad(gpu(2), torch.sin),
    "grad_through_move": lambda: _grad(cpu(2), Tensor.cuda),
    "grad_through_move_back": lambda: _grad(gpu(2), Tensor.cpu),
    "grad_of_cpu_scalar": lambda: _grad(cpu(), lambda scalar: scalar * gpu(2)),
    "assign_grad": lambda: _assign_grad(gpu(2), gpu(2)),
    "assign_cpu_grad": lambda: _assign_grad(gpu(2), cpu(2)),
    "assign_cpu_scalar_grad": lambda: _assign_grad(gpu(), cpu()),
    "assign_other_gpus_grad": lambda: _assign_grad(gpu(2), gpu1(2)),
    "function_returns_cpu_grad": lambda: _grad(gpu(2), _GradientOnCpu.apply),
    "function_returns_cpu_scalar_grad": lambda: _grad(gpu(), _GradientOnCpu.apply),
    "backward_with_cpu_grad": lambda: gpu(2).requires_grad_().sin().backward(cpu(2)),
    "unpacked_to_cpu": lambda: _grad(gpu(2), _unpacked_to_cpu),
    "unpacked_to_cpu_scalar": lambda: _grad(gpu(), _unpacked_to_cpu),
    "cudnn_rnn_in_training": lambda: _recurrent_grad(training=True),
    "cudnn_rnn_in_eval": lambda: _recurrent_grad(training=False),
    "deterministic_max_pool": lambda: _deterministic_grad(nn.MaxPool2d(2)),
    "deterministic_adaptive_pool": lambda: _deterministic_grad(nn.AdaptiveAvgPool2d(2)),
}


# What one process can ask of several GPUs: NCCL in a world of one, and `DataParallel`.


def _with_nccl(call: Callable[[], object], **options: Any) -> None:
    if not (dist.is_available() and dist.is_nccl_available()):
        raise Inapplicable("needs NCCL")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, **options)
    try:
        call()
    finally:
        dist.destroy_process_group()


def _all_reduce(tensor: Tensor, op: str = "SUM", **options: Any) -> Tensor:
    _with_nccl(lambda: dist.all_reduce(tensor, getattr(dist.ReduceOp, op)), **options)
    return tensor


def _from_transposed(collective: Callable[[Tensor, Tensor], object]) -> object:
    output = gpu(2, 2)
    _with_nccl(lambda: collective(output, torch.arange(4.0, device="cuda").view(2, 2).T))
    return output.tolist()


def _data_parallel(home: int) -> object:
    model = nn.DataParallel(nn.Linear(2, 2).cuda(second_gpu()).cuda(home), [0, 1], output_device=1)
    return model(cpu(4, 2))


PARALLEL: Probes = {
    "nccl_all_reduce": lambda: _all_reduce(gpu(2)),
    "nccl_average": lambda: _all_reduce(gpu(2), "AVG"),
    "nccl_bool": lambda: _all_reduce(gpu(2).bool()),
    "nccl_channels_last": lambda: _all_reduce(gpu(2, 2, 2, 2).permute(0, 3, 1, 2)),
    "nccl_cpu_tensor": lambda: _all_reduce(cpu(2)),
    "nccl_transposed": lambda: _all_reduce(gpu(2, 2).T),
    "nccl_strided": lambda: _all_reduce(gpu(4)[::2]),
    "nccl_int16": lambda: _all_reduce(gpu(2).short()),
    "nccl_bitwise": lambda: _all_reduce(gpu(2).int(), "BOR"),
    "nccl_bool_average": lambda: _all_reduce(gpu(2).bool(), "AVG"),
    "nccl_sparse": lambda: _all_reduce(gpu(2).to_sparse()),
    "nccl_uint32": lambda: _with_nccl(lambda: dist.broadcast(gpu(2).to(torch.uint32), 0)),
    "nccl_transposed_reduce_scatter": lambda: _from_transposed(dist.reduce_scatter_tensor),
    "nccl_transposed_all_to_all": lambda: _from_transposed(dist.all_to_all_single),
    "nccl_transposed_gather": lambda: _from_transposed(lambda to, x: dist.gather(x, [to])),
    "nccl_transposed_scatter": lambda: _from_transposed(lambda to, x: dist.scatter(to, [x])),
    "nccl_unbound_gpu": lambda: _all_reduce(gpu1(2), device_id=0),
    "data_parallel": lambda: _data_parallel(home=0),
    "data_parallel_on_second_gpu": lambda: _data_parallel(home=1),
    "scatter": lambda: comm.scatter(cpu(2), [0, second_gpu()]),
    "broadcast": lambda: comm.broadcast(gpu(2), [0, second_gpu()]),
    "gather_cpu_tensor": lambda: comm.gather([gpu(2), cpu(2)]),
    "batch_norm_stats": lambda: torch.batch_norm_stats(gpu(2, 2).half(), 1e-5),
}
