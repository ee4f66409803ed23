"""Rules of aten operators whose tensors are on several devices."""

from collections.abc import Sequence

import torch

from placewise._sim.core.call import Call, Operand, Refusal, Rule
from placewise._sim.core.registry import Registry

RULES = _rule = Registry[Rule]()


def one_iterator(operands: Sequence[Operand], spared: Operand | None = None) -> Refusal | None:
    """`compute_types` in ATen/TensorIterator.cpp. Outputs come first in `operands`."""
    common = next((operand for operand in operands if operand.on_gpu), None)
    for operand in operands:
        if common and operand is not spared and operand.index != common.index:
            return Refusal(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{common.device} and {operand.device}!",
                operands,
            )
    return None


def out_on_result_device(call: Call) -> Refusal | None:
    """`resize_out` in torchgen/dest/register_dispatch_key.py."""
    inputs = [o for o in call.operands() if o.name not in call.signature.outputs]
    for out in call.operands(*call.signature.outputs) if call.signature.outputs else ():
        if inputs and out.name != "self" and out.index != inputs[0].index:
            return Refusal(
                f"Expected out tensor to have device {inputs[0].device}, but got {out.device} "
                "instead",
                [out, *inputs],
            )
    return None


@_rule("copy", "fill")
def _any_devices(call: Call) -> None:
    return None


@_rule("index", "_unsafe_index")
def _index(call: Call) -> Refusal | None:
    """TensorAdvancedIndexing.cpp."""
    indexed = call.operand("self")
    indices = call.operands("indices")
    if indexed and any(o.on_gpu and o.index != indexed.index for o in indices):
        return Refusal(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({indexed.device})",
            [indexed, *indices],
        )
    return one_iterator(call.operands("out", "self"))


@_rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(call: Call) -> Refusal | None:
    """TensorAdvancedIndexing.cpp. Indices are moved to the tensor, from any device."""
    target, values = call.operand("self"), call.operand("values")
    if not target or not values or target.index == values.index or values.tensor.dim() == 0:
        return None
    indices = [index for index in call["indices"] if index is not None]
    by_mask = len(indices) == 1 and indices[0].dtype in (torch.bool, torch.uint8)
    by_mask &= all(mask.index == target.index for mask in call.operands("indices"))
    if by_mask and not call["accumulate"] and not values.on_gpu and values.tensor.numel() == 1:
        return None
    if target.on_gpu and (call["accumulate"] or torch.are_deterministic_algorithms_enabled()):
        return Refusal(
            f"expected device {target.device} but got device {values.device} for value tensor",
            [target, values],
        )
    return one_iterator([target, values])


@_rule("masked_fill")
def _masked_fill(call: Call) -> Refusal | None:
    """cuda/Indexing.cu."""
    target, mask, value = (call.operand(name) for name in ("self", "mask", "value"))
    if target and not target.on_gpu and value:
        return Refusal("masked_fill_: Expected inputs to be on same device", call.operands())
    if target and mask and target.index != mask.index:
        return Refusal(
            "expected self and mask to be on the same device, but got mask on "
            f"{mask.device} and self on {target.device}",
            [target, mask],
        )
    return None


@_rule("index_fill")
def _index_fill(call: Call) -> Refusal | None:
    return one_iterator(call.operands("self", "index"))


@_rule("where")
def _where(call: Call) -> Refusal | None:
    """TensorCompare.cpp moves every 0-dim operand to the first GPU among them."""
    operands = call.operands()
    common = next((o for o in operands if o.on_gpu and o.name != "out"), None)
    return one_iterator([o for o in operands if o is common or o.tensor.dim() or o.name == "out"])
