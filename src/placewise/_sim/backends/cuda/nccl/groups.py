"""The methods of `ProcessGroup` that reach a back end, or CUDA itself, outside the dispatcher."""

import copy
import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from placewise._sim.core.placement import device_at, placement_of, tensors_in
from placewise._sim.core.stand_ins import TorchPatches, wrapping
from placewise._sim.core.torch_private import C, unseen

from . import dispatch
from .dispatch import PythonCall, nccl_of
from .process_group import ProcessGroupNCCL, unused_part
from .transport import Role
from .work import Work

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


class _OwnMethod:
    """A stand-in that subclasses do not inherit. C++ would take it for an override, and recurse."""

    def __init__(self, name: str, handler: Callable[..., Any]) -> None:
        self._original = vars(_Group)[name]
        self._stand_in: Any = wrapping(getattr(_Group, name), handler)

    def __get__(self, group: Any, kind: type | None = None) -> Any:
        return (self._stand_in if type(group) is _Group else self._original).__get__(group, kind)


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


def _take_over(patches: TorchPatches) -> None:
    """Left until there is a group, since most simulations have none."""
    dispatch.register(patches)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        patches.wrap(C, name, dispatch.synchronize)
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
        for value in values:
            op: Any = getattr(value, "reduceOp", value)
            if type(op) is _ReduceOp and op == _ReduceOp.PREMUL_SUM:
                call.factor = op.__getstate__()[1]
    with dispatch.from_python(call):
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
        nccl_of[group].batch = []
    else:
        original(group, device)


def _end_coalescing(original: Any, group: Any, device: torch.device) -> Any:
    if group not in nccl_of or device.type != "cuda":
        return original(group, device)
    nccl = nccl_of[group]
    operations, nccl.batch = nccl.batch, None
    return Work(operations or [], [])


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
        nccl_of[group].communicator.drain(Role.MEMBER, Role.SENDER)
    original(group)
