"""What CUDA adds to ATen's rules of functions, which apply before any operator runs.

Each takes the arguments of the torch function that it is named for. Paths in the comments are
under aten/src/ATen/native in PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from placewise._sim.aten import functions
from placewise._sim.core.call import Refusal, operands_of
from placewise._sim.core.dtypes import HALVES
from placewise._sim.core.registry import Registry
from placewise._sim.core.type_names import legacy_type_name, scalar_type_name

from .same_device import same_device

RULES = _rule = Registry[Callable[..., Refusal | None]](functions.RULES)

_NUMBERS = (int, float)


@_rule(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def _convolution(input: Any, weight: Any, bias: Any = None, *_: Any, **__: Any) -> Refusal | None:
    """Convolution.cpp compares type names for cuDNN, after a check of the bias that all share."""
    if input.dtype == weight.dtype or (bias is not None and bias.dtype != input.dtype):
        return None
    operands = [
        o for o in (functions.on_gpu("input", input), functions.on_gpu("weight", weight)) if o
    ]
    if len(operands) < 2 or torch.is_autocast_enabled("cuda"):
        return None
    given, wanted = (legacy_type_name(operand.tensor, on_gpu=True) for operand in operands)
    message = f"Input type ({given}) and weight type ({wanted}) should be the same"
    return Refusal(message, operands, misplaced=False)


@_rule("where")
def _where(condition: Any, input: Any = None, other: Any = None, **_: Any) -> Refusal | None:
    """TensorCompare.cpp makes a tensor of a number. Only the CPU lets that one overflow."""
    tensor, number = (other, input) if type(input) in _NUMBERS else (input, other)
    if type(number) not in _NUMBERS or getattr(tensor, "dtype", None) not in HALVES:
        return None
    operand = functions.on_gpu("input", tensor)
    if operand is None or not torch.finfo(tensor.dtype).max < abs(number) < math.inf:
        return None
    name = scalar_type_name(tensor.dtype)
    message = f"value cannot be converted to type c10::{name} without overflow"
    fix = f"use torch.finfo({tensor.dtype}).min or .max, or an infinity"
    return Refusal(message, [operand], fix=fix, misplaced=False)


@_rule("scaled_dot_product_attention")
def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    """transformers/attention.cpp. The mask is left to the back end."""
    given = [*operands_of("query", query), *operands_of("key", key), *operands_of("value", value)]
    if len(given) == 3 and len({operand.index for operand in given}) > 1:
        return Refusal(
            "Expected query, key, and value to have the same device type, but got query.device: "
            "{} key.device: {} and value.device: {} instead.".format(*(o.device for o in given)),
            given,
        )
    mask = [o for o in operands_of("attn_bias", attn_mask) if not o.is_cpu_scalar]
    return same_device(given + mask, "wrapper_CUDA___scaled_dot_product_efficient_attention")
