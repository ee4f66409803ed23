"""Moving one parameter to another device and back, with its hooks intact.

`parameter.data = ...` across devices resets the gradient accumulator, on which DDP has its hooks:
the ranks would then drift apart in silence. So the parameter's contents are swapped out whole and
kept, and on return are swapped in again and given the new values.
"""

from weakref import WeakValueDictionary, ref

import torch

from placewise._move.modules import replace_values
from placewise._torch_private import has_inner_tensors, swap_contents

# The contents that a parameter had on an earlier trip, for as long as something else holds them.
# A DDP wrapper built during that trip does, and works again only if the same contents return.
_earlier: WeakValueDictionary[tuple[int, torch.device], torch.Tensor] = WeakValueDictionary()


class SwappedParameter:
    """Moves a parameter to `device`, and keeps its former contents."""

    def __init__(self, parameter: torch.Tensor, device: torch.device) -> None:
        other = _earlier.pop((id(parameter), device), None)
        if other is None or not _can_overwrite(other.data, parameter.data):
            other = parameter.to(device).data
        else:
            other.data.copy_(parameter.data)
        other.requires_grad = parameter.requires_grad
        if parameter.grad_dtype != parameter.dtype:
            other.grad_dtype = parameter.grad_dtype
        other.grad = grad = None if parameter.grad is None else parameter.grad.to(device)
        swap_contents(parameter, other)
        self._parameter = parameter
        self._contents = other
        self._grad_taken = None if grad is None else ref(grad)

    def restore(self, *, keep_changes: bool) -> None:
        """Give the parameter its contents again, with the values and gradient that it has now."""
        parameter, away = self._parameter, self._contents
        swap_contents(parameter, away)
        if keep_changes and not away.is_meta:
            grad, origin = away.grad, parameter.device
            if grad is not None:
                # The old gradient may be a view of a DDP bucket, or may have been kept by the user.
                is_same = self._grad_taken is not None and self._grad_taken() is grad
                grad = copied_back(grad, parameter.grad if is_same else None, origin)
            before = parameter.data
            if (values := copied_back(away.data, before, origin)) is not before:
                replace_values(parameter, values, grad)
            parameter.grad = grad
            if parameter.requires_grad != away.requires_grad:
                parameter.requires_grad = away.requires_grad
        away.grad = None
        vars(away)["_parameter"] = parameter  # So that the id in the key is not reused.
        _earlier[id(parameter), away.device] = away


def copied_back(
    values: torch.Tensor, original: torch.Tensor | None, origin: torch.device
) -> torch.Tensor:
    """`values` on `origin`: in `original`'s memory if they fit, so that its views see them."""
    if original is None or not _can_overwrite(original, values):
        return values.to(origin)
    with torch.inference_mode(original.is_inference()):
        # `.data` leaves the version alone, so a backward pass that is pending can still run.
        original.data.copy_(values.data)
    return original


def _can_overwrite(target: torch.Tensor, values: torch.Tensor) -> bool:
    for tensor in (target, values):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
    if has_inner_tensors(target) or (target.shape, target.dtype) != (values.shape, values.dtype):
        return False
    is_expanded = any(
        n > 1 and step == 0 for n, step in zip(target.shape, target.stride(), strict=True)
    )
    return not is_expanded
