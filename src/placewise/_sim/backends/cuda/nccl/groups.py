"""Where `ProcessGroup`, DDP and DTensor reach a back end, or CUDA, outside the dispatcher."""

import copy
import functools
import hashlib
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from placewise._sim.core.machine import current
from placewise._sim.core.placement import device_at, first_gpu, guessing, placement_of, tensors_in
from placewise._sim.core.stand_ins import TorchPatches, wrapping
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import rng
from placewise._sim.dispatch.dispatch_mode import exactly
from placewise._sim.torch_api.mistakes import reduced_by_hand

from . import dispatch
from .dispatch import PythonCall, nccl_of
from .process_group import ProcessGroupNCCL, Work, unused_part

_Group: Any = dist.ProcessGroup
_ReduceOp: Any = dist.ReduceOp
# A name that this torch lacks is passed over.
_COLLECTIVES = """
    allreduce allreduce_coalesced reduce broadcast allgather allgather_coalesced _allgather_base
    all_gather_single all_gather_single_coalesced allgather_into_tensor_coalesced gather
    gather_single gather_into_tensor scatter reduce_scatter _reduce_scatter_base
    reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall
    alltoall_base all_to_all_single send recv recv_anysource
""".split()
_SEED_BYTES, _PHILOX_BYTES = 8, 16
# Those of each reducer whose buckets are on one GPU.
_parameters: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()


class _OwnMethod:
    """A stand-in that subclasses do not inherit. C++ would take it for an override, and recurse."""

    def __init__(self, name: str, handler: Callable[..., Any]) -> None:
        self._original = vars(_Group)[name]
        self._stand_in: Any = wrapping(getattr(_Group, name), handler)

    def __get__(self, group: Any, kind: type | None = None) -> Any:
        return (self._stand_in if type(group) is _Group else self._original).__get__(group, kind)


def _take_over(patches: TorchPatches) -> None:
    """Left until there is a group, since most simulations have none."""
    dispatch.register(patches)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        patches.extend(C, name, dispatch.synchronize)
    handlers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_COLLECTIVES, _collective),
        "barrier": _barrier,
        "_start_coalescing": _start_coalescing,
        "_end_coalescing": _end_coalescing,
        "set_timeout": _set_timeout,
        "split_group": _split,
        "shutdown": _shutdown,
    }
    for name, handler in handlers.items():
        if name in vars(_Group):
            patches.set(_Group, name, _OwnMethod(name, handler))


def _collective(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = PythonCall()
    values = (*args, *kwargs.values())
    with unseen():
        for tensor in tensors_in(values):
            placement_of(tensor)  # The kernel would take one without a tag for a copy made by C++.
        if "allreduce" in original.__name__:
            reduced_by_hand(tensors_in(values))
        for value in values:
            op: Any = getattr(value, "reduceOp", value)
            if type(op) is _ReduceOp and op == _ReduceOp.PREMUL_SUM:
                call.factor = op.__getstate__()[1]
    with dispatch.python_call.set(call):
        work = original(group, *args, **kwargs)
    return work if call.work is None else call.work


def _barrier(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The original makes a tensor on the barrier's device, which for CUDA would need the driver."""
    given = next(iter((*args, *kwargs.values())), None)
    options = given if isinstance(given, dist.BarrierOptions) else dist.BarrierOptions()
    if isinstance(given, timedelta):
        options.timeout = given
    device = options.device or (torch.device("cuda") if group in nccl_of else None)
    if device is None or device.type != "cuda":
        return original(group, *args, **kwargs)
    backend = group._get_backend(device)
    if not isinstance(backend, ProcessGroupNCCL):
        return backend.barrier(options)
    bound = group.bound_device_id or device
    work = backend.meet("barrier", options.device_ids[0] if options.device_ids else bound.index)
    if not options.asyncOp:
        work.wait()
    return work


def _start_coalescing(original: Any, group: Any, device: torch.device) -> None:
    if group in nccl_of and device.type == "cuda":
        nccl_of[group].communicator.start_batch()
    else:
        original(group, device)


def _end_coalescing(original: Any, group: Any, device: torch.device) -> Any:
    if group not in nccl_of or device.type != "cuda":
        return original(group, device)
    return Work(nccl_of[group].communicator.end_batch(), [])


def _set_timeout(original: Any, group: Any, timeout: timedelta) -> None:
    original(group, timeout)
    if group in nccl_of:
        nccl_of[group].set_timeout(timeout)


def _split(
    original: Any,
    group: Any,
    ranks: list[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    **newer: Any,
) -> Any:
    """`ProcessGroup::splitGroup`, whose NCCL back end would come out as plain gloo."""
    if group not in nccl_of:
        return original(group, ranks, timeout, opts, group_name, group_desc, **newer)
    parent = nccl_of[group]
    parent.splits += 1
    if group.rank() not in ranks:
        return None
    options = copy.copy(opts if isinstance(opts, ProcessGroupNCCL.Options) else parent.options)
    options._timeout = timeout or options._timeout
    options.global_ranks_in_group = [parent.communicator.names[rank] for rank in ranks]
    options.group_name = group_name or f"{group.group_name}:split:{list(ranks)}"
    store = dist.PrefixStore(f"{options.group_name}/{list(ranks)}/", group.get_group_store())
    rank, size = list(ranks).index(group.rank()), len(ranks)

    child = _Group(store, rank, size)
    child._set_default_backend(_Group.BackendType.NCCL)
    nccl = ProcessGroupNCCL(dist.PrefixStore("cuda/", store), rank, size, options)
    nccl.communicator.used += parent.communicator.used
    nccl.communicator.is_eager = nccl.communicator.has_joined = True
    child._register_backend(device_at(0), _Group.BackendType.NCCL, nccl)
    if torch.device("cpu") in (newer.get("device_types") or group._device_types):
        on_cpu = unused_part(dist.PrefixStore("cpu/", store), rank, size)
        gloo = dist.ProcessGroupGloo(on_cpu, rank, size, options._timeout)
        child._register_backend(torch.device("cpu"), _Group.BackendType.GLOO, gloo)
    child._set_group_name(options.group_name)
    child._set_group_desc(group_desc or f"{group.group_desc}:split:{parent.splits - 1}")
    return child


def _shutdown(original: Any, group: Any) -> None:
    """NCCL flushes what is under way. A rank that is failing must not wait for its peers."""
    if group in nccl_of and sys.exception() is None:
        nccl_of[group].communicator.drain(lambda it: it.is_collective or it.is_send)
    original(group)


# `DistributedDataParallel`'s reducer works in C++, on tensors that it makes for itself.


def _verify_parameters(original: Any, process_group: Any, params: Any, *rest: Any) -> Any:
    with dispatch.copies_of("parameter", params[0] if params else None):
        return original(process_group, params, *rest)


def _broadcast_coalesced(
    original: Any, process_group: Any, tensors: list[torch.Tensor], *rest: Any, **named: Any
) -> None:
    """It joins tensors by device, and would take all of them for the CPU's."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor)
    for together in by_device.values():
        with dispatch.copies_of("tensors", together):
            original(process_group, together, *rest, **named)


def _set_forward_work(original: Any, reducer: Any, work: Any, *rest: Any) -> None:
    original(reducer, work.completed() if isinstance(work, Work) else work, *rest)


def _on_its_gpu(original: Any, ddp: Any) -> Any:
    """A rank that has run out of inputs handles the reducer's buckets outside any backward."""
    with unseen():
        source = first_gpu(map(placement_of, ddp.parameters()))
    with guessing(source):
        return original(ddp)


def _build_reducer(original: Any, ddp: Any, parameters: list[torch.Tensor], *rest: Any) -> None:
    if ddp.is_multi_device_module:
        # The reducer would mix GPUs in one bucket. Views of it only save memory, so do without.
        ddp.gradient_as_bucket_view = False
    with _seeing_allocations([] if ddp.is_multi_device_module else parameters):
        original(ddp, parameters, *rest)
    if not ddp.is_multi_device_module:
        _parameters[ddp.reducer] = parameters


def _rebuild_buckets(original: Any, reducer: Any) -> Any:
    with _seeing_allocations(_parameters.get(reducer, [])):
        return original(reducer)


def _seeing_allocations(parameters: list[torch.Tensor]) -> Any:
    """The reducer makes its buckets in C++, and a watcher of memory must count them."""
    with unseen():
        source = first_gpu(map(placement_of, parameters))
    return exactly(source, judging=False) if source and current().watchers else nullcontext()


# DTensor reaches past its local tensors for randomness.


def _install_for_dtensor(patches: TorchPatches) -> None:
    from torch.distributed.tensor import _dispatch, _random

    patches.wrap(_random._PhiloxState, "__init__", _as_seed_and_offset)
    patches.wrap(_random.OffsetBasedRNGTracker, "_distribute_region", _with_gpu_generator)
    if operator := getattr(_dispatch, "run_dtensor_rng_op", None):
        # A higher-order operator for tracing's sake, whose one kernel is for CUDA and in Python.
        patches.set(_dispatch, "run_dtensor_rng_op", operator.py_kernels[C.DispatchKey.CUDA])


def _with_gpu_generator(
    original: Any, tracker: Any, spec: Any, generator: torch.Generator | None = None
) -> Any:
    """A generator comes out of the dispatcher as the CPU one that it is, which takes no offset."""
    return original(tracker, spec, generator and rng.own(generator))


def _as_seed_and_offset(original: Any, philox: Any, state: torch.Tensor) -> None:
    """DTensor gives each shard its own numbers by editing the offset in a CUDA generator's state.

    A state that placewise 0.1 or 0.2 saved has no offset, so a digest of it serves as one.
    """
    original(philox, state)
    if philox.state.nbytes > _PHILOX_BYTES:
        with unseen():
            saved = bytes(philox.state.tolist())
        # A multiple of 4, as CUDA's are, that leaves room to count on.
        offset = 4 * int.from_bytes(hashlib.blake2b(saved, digest_size=7).digest())
        numbers = saved[:_SEED_BYTES] + offset.to_bytes(8, sys.byteorder)
        original(philox, torch.tensor(list(numbers), dtype=torch.uint8, device="cpu"))


def install(patches: TorchPatches) -> None:
    take_over = functools.cache(lambda: _take_over(patches))

    def register_backend(original: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        take_over()
        original(group, *args, **kwargs)
        for backend in (*args, *kwargs.values()):
            if isinstance(backend, ProcessGroupNCCL):
                nccl_of[group] = backend

    patches.wrap(_Group, "_register_backend", register_backend)
    if dist.is_initialized():
        take_over()
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)
    patches.wrap(dist, "_broadcast_coalesced", _broadcast_coalesced)
    patches.wrap(dist.Reducer, "_set_forward_pass_work_handle", _set_forward_work)
    patches.extend(DistributedDataParallel, "_ddp_init_helper", _build_reducer)
    patches.wrap(dist.Reducer, "_rebuild_buckets", _rebuild_buckets)
    for name in ("_match_all_reduce_for_bwd_pass", "_match_unused_params_allreduce"):
        patches.wrap(DistributedDataParallel, name, _on_its_gpu)
    patches.on_import("torch.distributed.tensor", lambda: _install_for_dtensor(patches))
