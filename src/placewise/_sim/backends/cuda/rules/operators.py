"""The verdict on an aten operator whose tensors are on several devices.

Paths in the comments are under aten/src/ATen/native in PyTorch.
"""

import torch

from placewise._sim.aten.operators import RULES, one_iterator, out_on_result_device
from placewise._sim.core.call import Call, Operand, Refusal, Rule
from placewise._sim.core.registry import Registry
from placewise._sim.core.type_names import legacy_type_name

from .same_device import elementwise, generated_check, same_device
from .table import row_of

_rule = Registry[Rule](RULES)
_BY_KIND: dict[str, Rule] = {
    "same": generated_check,
    "iterator": elementwise,
    "structured": out_on_result_device,
}
_rule(
    *("floor_divide", "rsub", "binary_cross_entropy", "binomial"),
    *("logical_and", "logical_or", "logical_xor"),
    *("__lshift__", "__rshift__", "__ilshift__", "__irshift__"),
)(elementwise)


def judge(call: Call) -> Refusal | None:
    signature = call.signature
    if signature.namespace != "aten":
        return None
    if signature.name.startswith("_foreach_"):
        return _foreach(call)
    rule = _rule.get(signature.stem) or _BY_KIND.get(row_of(signature).kind)
    return rule(call) if rule else None


def is_judged_by_its_parts(call: Call) -> bool:
    """Whether CUDA would run a composite kernel, and the operators that it calls decide."""
    signature = call.signature
    if signature.name.startswith("_foreach_"):
        return bool(signature.composite)  # Lists that span devices run element by element.
    return row_of(signature).kind == "composite" and signature.stem not in _rule


@_rule("bernoulli")
def _bernoulli(call: Call) -> Refusal | None:
    """cuda/DistributionTemplates.h moves `p` to a CUDA tensor."""
    return one_iterator(call.operands("out", "self"))


@_rule("_sparse_addmm", "sparse_sampled_addmm")
def _sparse_product(call: Call) -> Refusal | None:
    """These reach a sparse kernel of `addmm`, which is generated like a dense one."""
    return same_device(call.operands(), "wrapper_SparseCUDA__addmm")


@_rule("searchsorted")
def _searchsorted(call: Call) -> Refusal | None:
    """BucketizationUtils.h. `sorter` is keyword-only, which hides it from the generated check."""
    boundaries, sorter = call.operand("sorted_sequence"), call.operand("sorter")
    refusal = generated_check(call)
    if not refusal and boundaries and sorter and sorter.index != boundaries.index:
        return Refusal(
            "torch.searchsorted(): sorter and boundary tensors should have same device type, but "
            f"got sorter tensor device type {sorter.device} and input value tensor device type "
            f"{boundaries.device}",
            [boundaries, sorter],
        )
    return refusal


@_rule("convolution", "_convolution")
def _convolution(call: Call) -> Refusal | None:
    """Convolution.cpp. The input picks the back end, and each has its own words."""
    operands = call.operands()
    given = call.operand("input")
    if not given:
        return None
    tensor, weight, groups = given.tensor, call["weight"], call["groups"]
    depthwise = groups > 1 and groups == tensor.shape[1] and not call["transposed"]
    if given.on_gpu and depthwise:
        kernel = "_conv_depthwise2d" if tensor.dim() < 5 else "conv_depthwise3d"
    elif given.on_gpu and torch.backends.cudnn.enabled:
        kernel = "cudnn_convolution_transpose" if call["transposed"] else "cudnn_convolution"
    elif not given.on_gpu and _picks_mkldnn(tensor, weight, groups):
        kernel = "mkldnn"
    else:
        kernel = "_slow_conv2d_forward"
    for other in operands[1:] if kernel.startswith(("cudnn", "mkldnn")) else ():
        if other.on_gpu != given.on_gpu:
            dense = f" or input should be a MKLDNN tensor and {other.name} is a dense tensor"
            return Refusal(
                f"Input type ({_type_name(given)}) and {other.name} type ({_type_name(other)}) "
                f"should be the same{'' if given.on_gpu else dense}",
                operands,
            )
    return same_device(operands, f"wrapper_CUDA__{kernel}")


def _picks_mkldnn(tensor: torch.Tensor, weight: torch.Tensor, groups: int) -> bool:
    large_kernel = weight.dim() > 3 and min(weight.shape[-2:]) > 3
    large = tensor.shape[0] > 1 or groups > 1 or large_kernel or tensor.numel() > 20480
    return tensor.dtype == torch.float32 and large


def _type_name(operand: Operand) -> str:
    return legacy_type_name(operand.tensor, operand.on_gpu)


@_rule("native_batch_norm")
def _batch_norm(call: Call) -> Refusal | None:
    """`_select_batch_norm_backend` in Normalization.cpp."""
    given = call.operand("input")
    affine = call["weight"] is not None and call["bias"] is not None
    cudnn = given and given.on_gpu and given.tensor.dim() > 2 and affine
    if cudnn and call["input"].dtype != torch.bfloat16 and torch.backends.cudnn.enabled:
        return same_device(call.operands(), "wrapper_CUDA__cudnn_batch_norm")
    return generated_check(call)


@_rule("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")
def _fused_optimizer(call: Call) -> Refusal | None:
    """cuda/FusedAdamKernel.cu."""
    if row_of(call.signature).kind == "same":
        return generated_check(call)
    lists = [o for o in call.operands() if o.name not in ("lr", "state_steps")]
    for other in call.operands("grad_scale", "found_inf", "lr") if lists else ():
        if other.index != lists[0].index and (other.on_gpu or other.name != "lr"):
            message = f"{other.name} must be on the same GPU device as the params"
            return Refusal(message, [lists[0], other])
    if len({operand.index for operand in lists}) > 1:
        return Refusal(
            "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout",
            lists,
        )
    return None


def _foreach(call: Call) -> Refusal | None:
    """cuda/ForeachBinaryOpScalarTensor.cu, which only lists on one GPU reach."""
    if not isinstance(call["other"], torch.Tensor):
        return None
    scalar, listed = call.operand("other"), call.operands("self")
    if not scalar or {o.index for o in listed} != {call.index} or scalar.index == call.index:
        return None
    if not scalar.on_gpu and call.signature.stem != "_foreach_add":
        return None
    verb = "is expected" if call.signature.outputs else "expected"
    return Refusal(
        f"scalar tensor {verb} to be on {listed[0].device} but is on {scalar.device}",
        [listed[0], scalar],
    )
