"""`DistributedDataParallel`, whose reducer works in C++ on tensors that it makes for itself."""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from placewise._sim.core.frames import user_stacklevel
from placewise._sim.core.placement import first_gpu, guessing, placement_of
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import unseen

from . import dispatch
from .work import Work

_HOOKED = "placewise.ddp"

# The parameters that each wrapper's reducer has hooks for, until it has been warned about.
_reduced: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()


def install(patches: TorchPatches) -> None:
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)
    patches.wrap(dist, "_broadcast_coalesced", _broadcast_coalesced)
    patches.wrap(dist.Reducer, "_set_forward_pass_work_handle", _set_forward_work)
    patches.wrap(DistributedDataParallel, "_ddp_init_helper", _build_reducer)
    patches.wrap(DistributedDataParallel, "_pre_forward", _before_forward)
    for name in ("_match_all_reduce_for_bwd_pass", "_match_unused_params_allreduce"):
        patches.wrap(DistributedDataParallel, name, _on_its_gpu)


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
    original(ddp, parameters, *rest)
    if ddp.mixed_precision is not None or ddp._use_python_reducer:
        return  # These hook the parameters in ways of their own.
    _reduced[ddp] = [parameter for parameter in parameters if not parameter.is_inference()]
    for parameter in _reduced[ddp]:
        _accumulator_notes(parameter)[_HOOKED] = True


def _accumulator_notes(parameter: torch.Tensor) -> Any:
    """The reducer keeps each accumulator alive, and so its notes, until the parameter drops it."""
    with unseen(), torch.inference_mode(False):
        return get_gradient_edge(parameter).node.metadata


def _before_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        parameters = _reduced.get(ddp, [])
        lost = {
            id(p) for p in parameters if p.requires_grad and _HOOKED not in _accumulator_notes(p)
        }
        if lost:
            del _reduced[ddp]
            _warn_of_drift([name for name, p in ddp.module.named_parameters() if id(p) in lost])
    return original(ddp, *args, **kwargs)


def _warn_of_drift(names: list[str]) -> None:
    which = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
    warnings.warn(
        f"placewise: DistributedDataParallel no longer averages the gradients of {which}, so the "
        "ranks will drift apart, as they would on real GPUs. A change of device or dtype after "
        "wrapping, such as model.cpu() and then model.cuda(), gives a parameter a new gradient "
        "accumulator, and DDP's hooks stay on the old one. Make the trip with "
        "placewise.Stage.using(model), or wrap the model again after it.",
        RuntimeWarning,
        stacklevel=user_stacklevel(),
    )
