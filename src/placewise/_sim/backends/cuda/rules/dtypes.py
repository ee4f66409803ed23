"""The dtypes that only one of the CPU and CUDA has, by aten operator.

They follow OpInfo in torch/testing/_internal/common_methods_invocations.py. Kernel names, and the
dtypes that OpInfo does not try, are those in the CUDA build's binary.
"""

import torch

from placewise._sim.core.call import Call, Refusal
from placewise._sim.core.dtypes import HALVES, INTEGERS
from placewise._sim.dispatch.cpu_kernels import PRODUCTS

from .limits.row import Watch, no_dtype

_BOOL = frozenset({torch.bool})
_FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_COMPLEX32 = frozenset({torch.complex32})
_NOT_IN_BLAS = INTEGERS | _FLOAT8 | _COMPLEX32

# By aten operator: the kernel's name in CUDA's message, and the dtypes that it lacks.
LACKING: dict[str, tuple[str, frozenset[torch.dtype]]] = {
    **dict.fromkeys(("mm", "addmm", "addbmm"), ("addmm_cuda", _NOT_IN_BLAS)),
    **dict.fromkeys(("bmm", "baddbmm", "_trilinear"), ("baddbmm_cuda", _NOT_IN_BLAS)),
    **dict.fromkeys(("mv", "addmv"), ("addmv_impl_cuda", _NOT_IN_BLAS)),
    **dict.fromkeys(("dot", "vdot"), ("dot", _NOT_IN_BLAS)),
    **dict.fromkeys(("convolution", "_convolution"), ("slow_conv2d_cuda", INTEGERS)),
    "max_pool2d_with_indices": ("max_pool2d_with_indices_out_cuda_frame", INTEGERS),
    "max_pool3d_with_indices": ("max_pool3d_with_indices_out_frame", INTEGERS),
    "avg_pool2d": ("avg_pool2d_out_cuda_frame", INTEGERS),
    "avg_pool3d": ("avg_pool3d_out_cuda", INTEGERS),
    **dict.fromkeys(
        ("upsample_bilinear2d", "_upsample_bilinear2d_aa"),
        ("upsample_bilinear2d_out_frame", INTEGERS),
    ),
    **dict.fromkeys(
        ("upsample_bicubic2d", "_upsample_bicubic2d_aa"), ("upsample_bicubic2d_out_frame", INTEGERS)
    ),
    "igamma": ("igamma_cuda", HALVES),
    "igammac": ("igammac_cuda", HALVES),
    "angle": ("angle_cuda", HALVES),
    "histc": ("histc", HALVES),
    "native_dropout_backward": ("masked_scale", INTEGERS | _BOOL),
    "scatter_reduce": ("cuda_scatter_gather_base_kernel_func", _BOOL),
}

# The torch functions that may reach one of those.
WATCHES = [
    *(Watch(name, dtypes) for name, (_, dtypes) in LACKING.items()),
    Watch(" ".join(PRODUCTS), _NOT_IN_BLAS),
    Watch("max_pool2d max_pool3d avg_pool1d", INTEGERS),
    Watch("special_gammainc special_gammaincc", HALVES),
    # After these, backward takes the exact path, where it gets the kernels that the CPU lacks.
    Watch("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _sparse_mm _sparse_addmm", HALVES),
    Watch("view_as_complex complex", frozenset({torch.float16})),
]

# The dtypes that only CUDA has.
CUDA_ONLY: dict[str, frozenset[torch.dtype]] = {
    **dict.fromkeys(
        """
        rrelu_with_noise rrelu_with_noise_functional round polygamma avg_pool3d avg_pool3d_backward
        _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa
        _upsample_bicubic2d_aa_backward multi_margin_loss multi_margin_loss_backward
        multilabel_margin_loss_forward multilabel_margin_loss_backward
        _standard_gamma _standard_gamma_grad _sample_dirichlet binomial
        """.split(),
        HALVES,
    ),
    # CUDA reads their numbers as float32, where the CPU wants them to fit the tensor's dtype.
    **dict.fromkeys("add sub rsub clamp clamp_min clamp_max hardtanh".split(), HALVES),
    "histc": INTEGERS,
    "abs": _BOOL,
    "trace": _BOOL | _COMPLEX32,
    **dict.fromkeys(
        """
        acos acosh angle asin asinh atan atanh cos cosh cumprod div equal exp flip lerp log
        logaddexp pow prod rsqrt sigmoid sigmoid_backward sin sinh sqrt sum tan tanh tanh_backward
        """.split(),
        _COMPLEX32,
    ),
}


def missing_dtype(call: Call, tensors: list[torch.Tensor]) -> Refusal | None:
    if call.signature.stem not in LACKING:
        return None
    kernel, dtypes = LACKING[call.signature.stem]
    dtype = tensors[0].dtype
    if dtype not in dtypes or call.signature.namespace != "aten":
        return None
    if any(t.layout != torch.strided or t.numel() == 0 for t in tensors):
        return None
    if call["reduce"] in ("sum", "mean"):
        return None
    # With several dtypes, it is promoted or is torch's own to refuse.
    if any(o.tensor.dtype != dtype for o in call.operands() if o.name not in ("index", "mask")):
        return None
    return Refusal(
        no_dtype(kernel, dtype),
        call.operands(),
        NotImplementedError,
        fix=f"CUDA has no {dtype} kernel for this. Cast to float32 or float64, or use the CPU",
        misplaced=False,
    )
