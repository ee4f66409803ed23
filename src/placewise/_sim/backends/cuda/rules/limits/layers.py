"""Limits of normalisation, resampling and pooling."""

import math

import torch
from torch._prims_common import suggest_memory_format

from placewise._sim.core.call import Call
from placewise._sim.core.dtypes import HALVES
from placewise._sim.core.type_names import scalar_type_name

from .row import BAD_LAUNCH, CUDNN_DTYPES, CUDNN_UNSUPPORTED, FLOATS, GRID, Rows, Watch, first

ROWS = _limit = Rows()

_SHARED_MEMORY = 48 << 10  # of a block, on every model
_WARP = 32
_FILTER_SIZES = {"_upsample_bilinear2d_aa": 2, "_upsample_bicubic2d_aa": 4}


def _has_mixed_dtypes(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.dtype != tensors[0].dtype for tensor in tensors)


def _has_long_side(tensors: list[torch.Tensor]) -> bool:
    return max(tensors[0].shape, default=0) > GRID


@_limit(
    "native_layer_norm native_group_norm",
    "give the input and the layer one dtype, or run it under torch.autocast",
    watch=Watch(
        "layer_norm native_layer_norm group_norm native_group_norm", HALVES, _has_mixed_dtypes
    ),
)
def _mixed_norm(call: Call) -> str:
    """cuda/layer_norm_kernel.cu and cuda/group_norm_kernel.cu read all three as one type."""
    given = call["input"]
    mixed = any(t is not None and t.dtype == torch.float32 for t in (call["weight"], call["bias"]))
    if mixed and given.dtype in HALVES and given.numel():
        return f"expected scalar type {scalar_type_name(given.dtype)} but found Float"
    return ""


@_limit(
    " ".join(_FILTER_SIZES),
    "shrink the image in two steps, or do without antialias=True",
    watch=Watch(" ".join(_FILTER_SIZES)),
)
def _antialias_weights(call: Call) -> str:
    """cuda/UpSampleBilinear2d.cu keeps the filter's weights for a warp in shared memory."""
    image, sizes = call["self"], call["output_size"]
    if image is None or image.dim() != 4 or not image.numel() or min(sizes) < 1:
        return ""

    def taps(before: int, after: int, factor: float | None) -> int:
        scale = 1 / factor if factor else before / after
        if call["align_corners"]:
            scale = (before - 1) / (after - 1) if after > 1 else 0
        return 1 + 2 * math.ceil(_FILTER_SIZES[call.signature.name] / 2 * max(scale, 1))

    down, across = map(taps, image.shape[2:], sizes, (call["scales_h"], call["scales_w"]))
    needed = (across * _WARP + down * (_WARP + 1)) * image.itemsize
    message = (
        "Provided interpolation parameters can not be handled with current algorithm "
        "implementation. Please reduce the scale factor. Too much shared memory required: "
        f"{needed} vs {_SHARED_MEMORY}"
    )
    return first((needed > _SHARED_MEMORY, message))


def is_wide_and_strided(tensors: list[torch.Tensor]) -> bool:
    given = tensors[0]
    return not given.is_contiguous() and given.size(-1) > _SHARED_MEMORY // 16


@_limit(
    "_adaptive_avg_pool2d_backward",
    "call .contiguous() on the pooling layer's input",
    watch=Watch("adaptive_avg_pool1d adaptive_avg_pool2d", FLOATS, is_wide_and_strided),
)
def _adaptive_pooling_bounds(call: Call) -> str:
    """cuda/AdaptiveAveragePooling.cu keeps two integers a column in shared memory."""
    given = call["self"]
    if given.dim() != 4 or suggest_memory_format(given) != torch.channels_last:
        return ""
    needed = (1 + sum(call["grad_output"].shape[2:])) * given.itemsize + 8 * given.size(3)
    message = (
        'false INTERNAL ASSERT FAILED at "aten/src/ATen/native/cuda/AdaptiveAveragePooling.cu", '
        "please report a bug to PyTorch. Couldn't reduce launch bounds to accommodate "
        "sharedMemPerBlock limit"
    )
    return first((needed > _SHARED_MEMORY, message))


@_limit(
    "grid_sampler_2d cudnn_grid_sampler",
    f"cuDNN samples at most {GRID:,} images at once. Split the batch, or run it under "
    "torch.backends.cudnn.flags(enabled=False)",
    watch=Watch("grid_sampler", CUDNN_DTYPES, _has_long_side),
)
def _cudnn_sampling_batch(call: Call) -> str:
    """GridSampler.h says when cuDNN is used. The limit is cuDNN's: PyTorch's issue 88380."""
    images = call.args[0]
    uses_cudnn = call.signature.name == "cudnn_grid_sampler" or (
        torch.backends.cudnn.enabled
        and (call["interpolation_mode"], call["padding_mode"], call["align_corners"]) == (0, 0, 1)
        and images.dtype in CUDNN_DTYPES
        and images.dim() == 4
        and images.size(1) <= 1024
        and 0 < images.numel() < 2**31
    )
    return first((uses_cudnn and images.size(0) > GRID, CUDNN_UNSUPPORTED))


@_limit(
    "fractional_max_pool2d fractional_max_pool3d",
    f"the kernel takes at most {GRID:,} batch entries and as many channels. Split the call",
    torch.AcceleratorError,
    Watch("fractional_max_pool2d fractional_max_pool3d", FLOATS, _has_long_side),
)
def _fractional_pooling_grid(call: Call) -> str:
    """cuda/FractionalMaxPool2d.cu and cuda/FractionalMaxPool3d.cu."""
    planes = call["self"].shape[: -len(call["output_size"])]
    return first((max(planes, default=0) > GRID and call["self"].numel(), BAD_LAUNCH))
