"""The two rules behind most of CUDA's refusals: the generated check, and TensorIterator's."""

from collections.abc import Sequence

from placewise._sim.aten.operators import one_iterator
from placewise._sim.core.call import Call, Operand, Refusal

from .table import row_of

# Binary operators whose iterator and kernel both take one CPU scalar, on either side.
TAKE_CPU_SCALAR = frozenset(
    """
    add sub rsub mul div floor_divide pow fmod remainder eq ne lt le gt ge maximum minimum fmax fmin
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    logical_and logical_or logical_xor __lshift__ __rshift__ __ilshift__ __irshift__
    atan2 hypot copysign xlogy heaviside special_xlog1py special_zeta
    """.split()
)
# Their iterator takes a CPU scalar, and their kernel then asserts (ATen/native/cuda/Loops.cuh).
_ASSERT_ON_CPU_SCALAR = frozenset({"mse_loss", "smooth_l1_loss", "lerp"})


def same_device(operands: Sequence[Operand], wrapper: str) -> Refusal | None:
    """ATen/core/op_registration/adaption.h. It spares neither scalars nor empty tensors."""
    for operand in operands:
        if operand.index != operands[0].index:
            return Refusal(
                f"Expected all tensors to be on the same device, but got {operand.name} is on "
                f"{operand.device}, different from other tensors on {operands[0].device} "
                f"(when checking argument in method {wrapper})",
                operands,
            )
    return None


def generated_check(call: Call) -> Refusal | None:
    return same_device(call.operands(), row_of(call.signature).wrapper)


def elementwise(call: Call) -> Refusal | None:
    stem = call.signature.stem
    operands = call.operands()
    scalars = [o for o in operands if o.is_cpu_scalar and o.name not in call.signature.outputs]
    takes = stem in TAKE_CPU_SCALAR or (stem.startswith("special_") and "_polynomial_" in stem)
    if not scalars or not (takes or stem in _ASSERT_ON_CPU_SCALAR or stem == "addcmul"):
        return one_iterator(operands)
    if len(scalars) > 1 and any(operand.on_gpu for operand in operands):
        return Refusal("Trying to pass too many CPU scalars to non-CPU kernel!", operands)
    refusal = one_iterator(operands, spared=scalars[0])
    if refusal or takes or scalars[0].name in ("weight", "tensor2"):
        return refusal
    return Refusal(_kernel_complaint(call, scalars[0].name), operands)


def _kernel_complaint(call: Call, name: str) -> str:
    if call.signature.stem != "addcmul":
        number = call.signature.positions[name] + 1  # The output is argument 0.
        return (
            'iter.device(arg).is_cuda() INTERNAL ASSERT FAILED at "aten/src/ATen/native/cuda/'
            f'Loops.cuh", please report a bug to PyTorch. argument {number}: '
            "expected a CUDA device but found cpu"
        )
    complaint = (
        f"CPU Scalar support for {name} argument is not supported when calling addcmul on CUDA "
        "tensors."
    )
    if name == "tensor1":
        complaint += (
            " However, CPU Scalar support for tensor2 is supported, please swap your tensor1 and "
            "tensor2 terms."
        )
    return complaint
