"""`scaled_dot_product_attention` on MPS: ATen/native/transformers/attention.cpp.

Where no gradient is needed it runs MPS's own kernel, and otherwise a series of plain operators.
"""

from typing import Any

import torch

from placewise._sim.aten.operators import one_iterator
from placewise._sim.core.call import Refusal, operands_of

# The wheel does not tell. Until pytorch/pytorch#184126 the kernel ignored dropout.
_REFUSES_DROPOUT = "2.13" <= torch.__version__ < "2.15"


def check(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *_: Any, **__: Any
) -> Refusal | None:
    given = [*operands_of("query", query), *operands_of("key", key), *operands_of("value", value)]
    if len(given) < 3:
        return None
    if len({operand.index for operand in given}) > 1:
        return Refusal(
            "Expected query, key, and value to have the same device type, but got query.device: "
            "{} key.device: {} and value.device: {} instead.".format(*(o.device for o in given)),
            given,
        )
    needs_gradient = torch.is_grad_enabled() and any(o.tensor.requires_grad for o in given)
    own_kernel = given[0].on_gpu and not needs_gradient and not query.is_nested
    if own_kernel and dropout_p and _REFUSES_DROPOUT:
        message = "scaled_dot_product_attention for MPS does not support dropout."
        fix = "pass dropout_p=0 where no gradient is needed: call eval() on frozen layers too"
        return Refusal(message, given, NotImplementedError, fix)
    operands = given + [o for o in operands_of("attn_mask", attn_mask) if not o.is_cpu_scalar]
    refusal = one_iterator(operands)
    if refusal and own_kernel:
        return Refusal("Placeholder storage has not been allocated on MPS device!", operands)
    return refusal
