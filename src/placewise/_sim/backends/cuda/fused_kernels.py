"""Functions whose C++ body takes another way for a CPU tensor than it would for a CUDA one."""

from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.analysis.memory import Footprint
from placewise._sim.analysis.transfers import Traffic
from placewise._sim.core.call import by_name
from placewise._sim.core.machine import current
from placewise._sim.core.placement import HOST, PLAIN_TYPES, placement_of
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import undispatched
from placewise._sim.dispatch.calls import run

from .rules.kernels import BY_CUDNN

_CTC_PARAMETERS = ("log_probs", "targets", "input_lengths", "target_lengths", "blank")
_MOST_CTC_LABELS = 255

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


@handles("one_hot")
def _one_hot(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Onehot.cpp checks the classes on the CPU, and leaves that to CUDA's kernel."""
    classes = args[1] if args[1:] else kwargs.get("num_classes", -1)
    if not current().watchers or not isinstance(classes, int) or classes == -1:
        return run(func, args, kwargs)
    with current().part(Traffic).muted():
        return run(func, args, kwargs)


@handles("dropout")
def _dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/Dropout.cpp."""
    if current().options.record and args and _is_dense_on_gpu(args[0]):
        return _drop_out(current().part(Footprint), lambda: run(func, args, kwargs))
    return run(func, args, kwargs)


@handles("ctc_loss")
def _ctc_loss(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen/native/LossCTC.cpp gives some calls to cuDNN, whose gradient is deterministic."""
    loss = run(func, args, kwargs)
    if loss.grad_fn is not None and _cudnn_takes_ctc(by_name(_CTC_PARAMETERS, args, kwargs)):
        node = loss.grad_fn
        while node is not None and not node.name().startswith("CtcLoss"):
            node = next((earlier for earlier, _ in node.next_functions if earlier), None)
        if node is not None:
            node.metadata[BY_CUDNN] = True
    return loss


def _cudnn_takes_ctc(given: dict[str, Any]) -> bool:
    """`_use_cudnn_ctc_loss` in ATen/native/cudnn/LossCTC.cpp."""
    scores, targets = given["log_probs"], given["targets"]
    if not (torch.backends.cudnn.enabled and _is_dense_on_gpu(scores)) or given.get("blank"):
        return False
    if (scores.dtype, targets.dtype, targets.dim()) != (torch.float32, torch.int32, 1):
        return False
    with undispatched():
        steps, labels = (
            torch.as_tensor(given[name]).flatten().tolist() for name in _CTC_PARAMETERS[2:4]
        )
    return set(steps) == {len(scores)} and max(labels) <= min(_MOST_CTC_LABELS, len(scores))


def _is_dense_on_gpu(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_dense and not tensor.is_nested and placement_of(tensor).index != HOST


def _drop_out(footprint: Footprint, run: Callable[[], Any]) -> Any:
    try:
        footprint.thread.dropping = True
        return run()
    finally:
        footprint.thread.dropping, footprint.thread.weight = False, None
