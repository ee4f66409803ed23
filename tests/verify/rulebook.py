"""What PyTorch's source says that each probe answers on CUDA. No GPU has confirmed these.

`...` stands for any text, where the source leaves something open.
"""

import re

import torch

F32, F16 = "returns cuda:0 float32", "returns cuda:0 float16"
BOOL, INT64 = "returns cuda:0 bool", "returns cuda:0 int64"
ON_CPU, ON_SECOND = "returns cpu float32", "returns cuda:1 float32"
REFUSED = "raises RuntimeError: ..."
# The source says that the call gets as far as a kernel that was not read.
PRESUMABLY_F32 = F32


def matches(expected, answer):
    return re.fullmatch(".*".join(map(re.escape, expected.split("..."))), answer, re.DOTALL)


def error(text, kind="RuntimeError"):
    return f"raises {kind}: {text}"


def generated(argument, wrapper, device="cpu", first="cuda:0"):
    return error(
        f"Expected all tensors to be on the same device, but got {argument} is on {device}, "
        f"different from other tensors on {first} "
        f"(when checking argument in method wrapper_CUDA_{wrapper})"
    )


def iterator(common="cuda:0", other="cpu"):
    return error(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{common} and {other}!"
    )


def kernel_assert(argument):
    text = f"argument {argument}: expected a CUDA device but found cpu"
    return error(f"INTERNAL ASSERT FAILED. {text}")


def no_kernel(operator, backend="CUDA"):
    text = f"Could not run 'aten::{operator}' with arguments from the '{backend}' backend."
    return error(text, "NotImplementedError")


def no_dtype(dtype):
    return f"raises ...Error: \"...\" not implemented for '{dtype}'"


def each(names, answer, *suffixes):
    """The same answer for several probes."""
    endings = [f"_{suffix}" for suffix in suffixes] or [""]
    return {name + ending: answer for name in names.split() for ending in endings}


SIDES = "scalar_left", "scalar_right"
POLYNOMIALS = (
    "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p "
    + " ".join(f"{s}chebyshev_polynomial_{k}" for s in ("", "shifted_") for k in "tuvw")
)
ADDCMUL = (
    "CPU Scalar support for {} argument is not supported when calling addcmul on CUDA tensors."
)

ELEMENTWISE = {
    **each("same_device python_number cpu_scalar_with_gpu_scalar", F32),
    **each("cpu_scalar_in_place_operand lerp_scalar_weight addcmul_scalar_tensor2", F32),
    **each("second_gpu cpu_scalar_with_second_gpu", ON_SECOND),
    **each("gpu_with_cpu cpu_with_gpu one_element_is_no_scalar gpu_scalar_with_cpu", iterator()),
    **each("cpu_scalar_in_place_target cpu_scalar_as_out", iterator()),
    **each("addcdiv_scalar binary_cross_entropy_scalar", iterator()),
    **each("two_gpus out_comes_first", iterator("cuda:1", "cuda:0")),
    "gpu_scalar_with_second_gpu": iterator("cuda:0", "cuda:1"),
    "two_cpu_scalars": error("Trying to pass too many CPU scalars to non-CPU kernel!"),
    **each("add sub mul div pow fmod remainder maximum minimum fmax fmin atan2", F32, *SIDES),
    **each("hypot copysign xlogy heaviside xlog1py zeta", F32, *SIDES),
    **each(f"floor_divide rsub {POLYNOMIALS}", PRESUMABLY_F32, *SIDES),
    **each("eq ne lt le gt ge logical_and logical_or logical_xor", BOOL, *SIDES),
    **each("bitwise_and bitwise_or bitwise_xor lshift rshift", INT64, *SIDES),
    **each("bitwise_left_shift bitwise_right_shift", INT64, *SIDES),
    "clamp_scalar_right": generated("min", "clamp_Tensor"),
    "clamp_min_scalar_right": generated("min", "clamp_min_Tensor"),
    "clamp_max_scalar_right": generated("max", "clamp_max_Tensor"),
    **{
        f"{name}_scalar_right": generated("other", name)
        for name in ("logaddexp", "logaddexp2", "igamma", "igammac", "nextafter", "gcd", "lcm")
    },
    "polar_scalar_right": generated("angle", "out_polar_out"),
    "complex_scalar_right": generated("imag", "out_complex_out"),
    "normal_scalar_right": generated("std", "Tensor_Tensor_normal"),
    "huber_loss_scalar": generated("target", "_huber_loss"),
    "softplus_backward_scalar": generated("self", "softplus_backward", "cuda:0", "cpu"),
    "lerp_scalar_start": kernel_assert(1),
    **each("lerp_scalar_end lerp_number_scalar_end", kernel_assert(2)),
    **each("mse_loss_scalar smooth_l1_loss_scalar", kernel_assert(2)),
    "addcmul_scalar_self": error(ADDCMUL.format("self")),
    "addcmul_scalar_tensor1": error(
        f"{ADDCMUL.format('tensor1')} However, CPU Scalar support for tensor2 is supported, "
        "please swap your tensor1 and tensor2 terms."
    ),
}

GENERATED = {
    **each("mm none_is_skipped cat sum_out_on_gpu", F32),
    "mm_on_second_gpu": ON_SECOND,
    **each("mm_gpu_with_cpu mm_empty matmul_names_mm", generated("mat2", "mm")),
    **each("mm_devices_before_shapes mm_devices_before_dtypes", generated("mat2", "mm")),
    "mm_cpu_with_gpu": generated("mat2", "mm", "cuda:0", "cpu"),
    "mm_two_gpus": generated("mat2", "mm", "cuda:1"),
    "mm_out_comes_first": generated("self", "mm_out_out", "cuda:0", "cpu"),
    "bmm": generated("mat2", "bmm"),
    **each("addmm_first_that_differs linear_names_addmm", generated("mat1", "addmm")),
    "addmm_scalar": generated("mat1", "addmm", "cuda:0", "cpu"),
    "polar_out": generated("abs", "out_polar_out", "cuda:0", "cpu"),
    **each("cat_with_cpu stack_with_cpu", generated("tensors", "cat")),
    "cat_with_empty_cpu": generated("tensors", "cat", "cuda:0", "cpu"),
    "equal": "returns True",
    "equal_with_cpu_scalar": generated("other", "_equal"),
    "searchsorted": INT64,
    "searchsorted_cpu_boundaries": generated("self", "Tensor_searchsorted", "cuda:0", "cpu"),
    "searchsorted_cpu_sorter": error(
        "torch.searchsorted(): sorter and boundary tensors should have same device type, but got "
        "sorter tensor device type cpu and input value tensor device type cuda:0"
    ),
    "bucketize_cpu_boundaries": generated("boundaries", "Tensor_bucketize"),
    "sum_out_on_cpu": error("Expected out tensor to have device cuda:0, but got cpu instead"),
    "sparse_mm_with_cpu": error("Expected all tensors to be on the same device, but got ..."),
}

INDICES = "indices should be either on cpu or on the same device as the indexed tensor ({})"
MASK = error(
    "expected self and mask to be on the same device, but got mask on cpu and self on cuda:0"
)
VALUE = error("expected device cuda:0 but got device cpu for value tensor")

INDEXING = {
    **each("copy_to_gpu read_with_gpu_index read_with_cpu_index read_with_cpu_mask", F32),
    **each("read_with_list write_with_cpu_index write_cpu_scalar write_cpu_to_slice", F32),
    **each("write_one_cpu_element_by_mask write_cpu_scalar_to_element write_number_by_list", F32),
    **each("masked_fill_cpu_value masked_fill_other_gpus_value fill_with_cpu_scalar", F32),
    **each("index_fill_cpu_value bernoulli_cpu_probabilities", F32),
    **each("where_cpu_scalars where_cpu_scalar_condition where_other_gpus_scalar", F32),
    **each("copy_to_cpu write_cpu_with_gpu_index write_gpu_scalar_to_cpu", ON_CPU),
    **each("write_gpu_to_cpu_slice fill_cpu_with_gpu_scalar", ON_CPU),
    "copy_between_gpus": ON_SECOND,
    "read_cpu_with_gpu_index": error(INDICES.format("cpu")),
    "read_with_other_gpus_index": error(INDICES.format("cuda:0")),
    **each("write_cpu_values write_one_cpu_element_by_index", iterator()),
    **each("index_fill_cpu_index where_cpu_condition", iterator()),
    **each("accumulate_cpu_values write_cpu_values_deterministically", VALUE),
    **each("index_select gather scatter scatter_add scatter_reduce index_add", F32, "gpu_index"),
    **each("index_copy index_reduce take put masked_select masked_scatter", F32, "gpu_index"),
    **each("take_along_dim masked_fill index_fill repeat_interleave", F32, "gpu_index"),
    **each("index_select repeat_interleave", generated("index", "_index_select"), "cpu_index"),
    "index_select_cpu_scalar_index": generated("index", "_index_select"),
    "repeat_interleave_cpu_scalar": generated("index", "_index_select"),
    **{
        f"{name}_cpu_index": generated("index", name)
        for name in ("gather", "scatter_add", "index_add", "index_copy", "index_reduce")
    },
    "scatter_cpu_index": generated("index", "scatter_src"),
    "scatter_reduce_cpu_index": generated("index", "scatter_reduce_two"),
    "take_cpu_index": generated("index", "_take"),
    "put_cpu_index": generated("index", "_put_"),
    "masked_select_cpu_index": generated("mask", "_masked_select"),
    "masked_scatter_cpu_index": generated("mask", "_masked_scatter_"),
    "take_along_dim_cpu_index": error(
        "Expected tensor to have cuda:0 Device, but got tensor with cpu Device "
        "(while checking arguments for torch.take_along_dim():)"
    ),
    **each("masked_fill_cpu_index masked_fill_cpu_scalar_mask", MASK),
    "masked_fill_cpu_with_gpu_value": error("masked_fill_: Expected inputs to be on same device"),
    "tensor_split_cpu_points": "returns (cuda:0 float32, cuda:0 float32)",
    "tensor_split_gpu_points": error(
        "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on cuda:0"
    ),
}

TYPES = "Input type (torch.{}Tensor) and {} type (torch.{}Tensor) should be the same"
RNN = (
    "Input and {0} tensors are not at the same device, found input tensor at {1} "
    "and {0} tensor at {2}"
)
ATTENTION = (
    "Expected query, key, and value to have the same device type, but got query.device: cuda:0 "
    "key.device: {} and value.device: cuda:0 instead."
)

LAYERS = {
    **each("conv batch_norm layer_norm group_norm nll_loss embedding embedding_bag", F32),
    **each("ctc_loss_cpu_lengths ctc_loss_gpu_lengths ctc_loss_cpu_targets attention", F32),
    "conv_cpu_weight": error(TYPES.format("cuda.Float", "weight", "Float")),
    "conv_cpu_bias": error(TYPES.format("cuda.Float", "bias", "Float")),
    "conv_other_dtype": error(TYPES.format("cuda.Half", "weight", "cuda.Float")),
    "conv_two_gpus": generated("weight", "_cudnn_convolution", "cuda:1"),
    "conv_depthwise_cpu_weight": generated("weight", "__conv_depthwise2d"),
    "conv_cpu_batch": error(
        TYPES.format("Float", "weight", "cuda.Float")
        + " or input should be a MKLDNN tensor and weight is a dense tensor"
    ),
    "conv_cpu_small_input": generated("weight", "__slow_conv2d_forward", "cuda:0", "cpu"),
    "batch_norm_3d_cpu_mean": generated("running_mean", "_cudnn_batch_norm"),
    "batch_norm_2d_cpu_mean": generated("running_mean", "_native_batch_norm"),
    "batch_norm_cpu_input": generated("weight", "_native_batch_norm", "cuda:0", "cpu"),
    "layer_norm_cpu_weight": generated("weight", "_native_layer_norm"),
    "group_norm_cpu_weight": generated("weight", "_native_group_norm"),
    "nll_loss_cpu_target": generated("target", "nll_loss_forward"),
    "nll_loss_cpu_weight": generated("weight", "nll_loss_forward"),
    "embedding_cpu_indices": generated("index", "_index_select"),
    "embedding_bag_cpu_indices": generated("indices", "__embedding_bag..."),
    **each("rnn gru lstm", F32, "on_gpu"),
    **each("rnn gru lstm", error(RNN.format("parameter", "cuda:0", "cpu")), "cpu_parameters"),
    **each("rnn gru lstm", error(RNN.format("parameter", "cpu", "cuda:0")), "cpu_input"),
    **each("rnn gru lstm", error(RNN.format("hidden", "cuda:0", "cpu")), "cpu_hidden_state"),
    "pack_cpu_lengths": "returns (cuda:0 float32, cpu int64)",
    "pack_gpu_lengths": error(
        "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor"
    ),
    "packed_gpu_batch_sizes": error("batch_sizes should always be on CPU...", "ValueError"),
    "attention_cpu_key": error(ATTENTION.format("cpu")),
    "attention_two_gpus": error(ATTENTION.format("cuda:1")),
    "attention_cpu_mask": REFUSED,
    "stft": "returns cuda:0 complex64",
    "stft_cpu_window": error(
        "stft input and window must be on the same device but got self on cuda:0 and window on cpu"
    ),
}

SAME_GPU = "{} must be on the same GPU device as the params"

OPTIMIZERS = {
    "foreach_spans_devices": "returns (cuda:0 float32, cpu float32)",
    "foreach_spans_gpus": "returns (cuda:0 float32, cuda:1 float32)",
    "foreach_mixed_pair": iterator(),
    **each("foreach_pair_with foreach_mul foreach_div", "returns (cuda:0 float32)", "cpu_scalar"),
    "foreach_add_cpu_scalar": error("scalar tensor expected to be on cuda:0 but is on cpu"),
    "foreach_add_in_place_cpu_scalar": error(
        "scalar tensor is expected to be on cuda:0 but is on cpu"
    ),
    "foreach_cpu_scalars": "returns (cuda:0 float32)",
    "foreach_gpu_scalars": error("Expected scalars to be on CPU, got cuda:0 instead."),
    **each("adam_fused adamw_fused adam_fused_cpu_lr sgd_fused", F32),
    "adam_fused_cpu_step": generated("state_steps", "__fused_adam_"),
    "adamw_fused_cpu_step": generated("state_steps", "__fused_adamw_"),
    "adam_fused_other_gpus_lr": error(SAME_GPU.format("lr")),
    "adam_fused_cpu_grad_scale": error(SAME_GPU.format("grad_scale")),
    "adam_fused_cpu_found_inf": error(SAME_GPU.format("found_inf")),
    "adam_fused_gpu_lr_cpu_grad": error(
        "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
    ),
    "sgd_fused_cpu_grad": generated("grads", "__fused_sgd_"),
    "state_of_foreach_adam": "returns (cuda:0 float32, cpu float32)",
    "state_of_fused_adam": "returns (cuda:0 float32, cuda:0 float32)",
}

SET = (
    'Attempted to set the storage of a tensor on device "cuda:0" to a storage on different '
    'device "{}".  This is no longer allowed; the devices must match.'
)
SET_DATA = error(
    "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have "
    "incompatible tensor type."
)
NUMPY = error(
    "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to "
    "host memory first.",
    "TypeError",
)
LEGACY = "legacy constructor expects device type: {} but device type: {} was passed"
OPTIONS = error("expected TensorOptions(...cpu...) (got TensorOptions(...cuda:0...))", "TypeError")
GENERATOR = "Expected a '{}' device type for generator but found '{}'"

OBJECTS = {
    **each("set data_to_gpu share_memory legacy_gpu_class legacy_new tensor_of_tensor", F32),
    **each("legacy_tensor_of_tensor load_mapped_to_gpu generator generator_of_other_gpu", F32),
    **each("data_to_cpu type_cpu_class tensor_of_gpu_scalars load_mapped_to_cpu", ON_CPU),
    "set_cpu_storage": error(SET.format("cpu")),
    "set_other_gpus_storage": error(SET.format("cuda:1")),
    **each("data_to_meta data_to_sparse", SET_DATA),
    **each("numpy numpy_device_before_grad", NUMPY),
    "numpy_forced": "returns (1.0, 1.0)",
    "tolist_and_item": "returns ((1.0, 1.0), 1.0)",
    "repr": "returns \"tensor([1., 1.], device='cuda:0')\"",
    "pin_cpu": "returns True",
    "pin_gpu": error("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned"),
    "share_storage_by_file": error("_share_filename_: only available on CPU"),
    "legacy_cpu_class_with_gpu": error(LEGACY.format("cpu", "cuda")),
    "legacy_new_with_cpu": error(LEGACY.format("cuda", "cpu")),
    **each("legacy_cpu_class_of_tensor legacy_new_of_tensor", OPTIONS),
    "made_into_cpu_tensor": error("device type cuda does not match ... of out parameter (cpu)"),
    "made_into_gpu_tensor": error("device type cpu does not match ... of out parameter (cuda)"),
    "made_into_other_gpus_tensor": ON_SECOND,
    "map_with_gpu_tensor": error("map_: expected torch.FloatTensor for 'other' ...", "TypeError"),
    "type_name": "returns 'torch.cuda.FloatTensor'",
    **each("type_dtype type_gpu_name", "returns cuda:0 float64"),
    "type_keeps_index": "returns cuda:1 float64",
    "tensor_of_gpu_vectors": error(
        "only one element tensors can be converted to Python scalars", "ValueError"
    ),
    "module_to": f"returns ({'cuda:0 float32, ' * 3}cpu float32, (True, True, False))",
    "load": "returns (cpu float32, cuda:0 float32)",
    "load_second_gpu": ON_SECOND,
    "load_on_absent_gpu": error(
        "Attempting to deserialize object on CUDA device 100 but torch.cuda.device_count() is N. "
        "Please use torch.load with map_location to map your storages to an existing device."
    ),
    "absent_gpu": error("CUDA error: invalid device ordinal", "AcceleratorError"),
    "absent_gpus_properties": error("Invalid device id", "AssertionError"),
    "generator_of_cpu": error(GENERATOR.format("cuda", "cpu")),
    "generator_for_cpu": error(GENERATOR.format("cpu", "cuda")),
    "generator_unused": INT64,
    "fork": 'returns "Cannot re-initialize CUDA in forked subprocess. To use CUDA with '
    "multiprocessing, you must use the 'spawn' start method\"",
}

ASSIGN = (
    "attempting to assign a gradient {} to a tensor {}. Please ensure that the gradient and the "
    "tensor are on the same device"
)
INVALID_GRADIENT = error("...invalid gradient at index 0 - expected device cuda:0 but got cpu")

AUTOGRAD = {
    **each("grad_on_gpu grad_through_move_back assign_grad function_returns_cpu_scalar_grad", F32),
    **each("cudnn_rnn_in_training deterministic_max_pool", F32),
    **each("grad_through_move grad_of_cpu_scalar", ON_CPU),
    **each(
        "assign_cpu_grad assign_cpu_scalar_grad",
        error(ASSIGN.format("with device type 'cpu'", "with device type 'cuda'")),
    ),
    "assign_other_gpus_grad": error(
        ASSIGN.format("located on device with index '1'", "located on device with index '0'")
    ),
    **each("function_returns_cpu_grad backward_with_cpu_grad", INVALID_GRADIENT),
    "cudnn_rnn_in_eval": error("cudnn RNN backward can only be called in training mode"),
    "deterministic_adaptive_pool": error(
        "adaptive_avg_pool2d_backward_cuda does not have a deterministic implementation..."
    ),
}

PRODUCTS = "mm bmm addmm addmv addbmm baddbmm mv dot vdot matmul linear einsum tensordot"

KERNELS = {
    "histogram": no_kernel("histogram.bin_ct"),
    "histogram_on_cpu": "returns (cpu float32, cpu float32)",
    "histogramdd": no_kernel("_histogramdd_..."),
    "to_mkldnn": no_kernel("to_mkldnn"),
    "add_relu": no_kernel("_add_relu.Tensor"),
    "quantize": "returns cuda:0 quint8",
    "quantized_sigmoid": no_kernel("sigmoid...", "QuantizedCUDA"),
    **each("conv3d fused_dropout mm_out_dtype record_stream", F32),
    "batch_norm_stats": "returns (cuda:0 float32, cuda:0 float32)",
    "record_stream_of_cpu": no_kernel("record_stream", "CPU"),
    **each(f"{PRODUCTS} max_pool2d avg_pool2d", no_dtype("Long"), "int64"),
    "conv2d_int64": "raises ...Error: ...",  # cuDNN has words of its own for it.
    **each(f"{PRODUCTS} max_pool2d avg_pool2d conv2d", "returns cpu int64", "int64_on_cpu"),
    **each("bilinear bicubic", no_dtype("Byte"), "uint8"),
    "nearest_uint8": "returns cuda:0 uint8",
    **each("igamma igammac angle histc", "raises ...Error: ...Half...", "float16"),
    "scatter_amax_bool": no_dtype("Bool"),
    **each("rrelu round_decimals polygamma avg_pool3d antialiased_bilinear", F16, "float16"),
    **each("multi_margin_loss multilabel_margin_loss", F16, "float16"),
    "fft_float16": "returns cuda:0 complex32",
    "fft_float16_odd_size": error(
        "cuFFT only supports dimensions whose sizes are powers of two..."
    ),
    **each("exp sum prod", "returns cuda:0 complex32", "complex32"),
    **each("histc_int64 trace_bool", INT64),
    "abs_bool": BOOL,
    "nansum_complex64": "returns cuda:0 complex64",
}

BAD_LAUNCH = error("CUDA error: invalid ...argument", "AcceleratorError")
NOT_IN_CUDNN = error("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED...")
NO_FORWARD_MODE = error("Trying to use forward AD with {} that does not...", "NotImplementedError")

# On an A100, the default model.
LIMITS = {
    "float16_attention_kernel": "returns 'ScaledDotProductFlashAttentionBackward0'",
    "float32_attention_kernel": "returns 'ScaledDotProductEfficientAttentionBackward0'",
    "float64_attention_kernel": "returns 'UnsafeViewBackward0'",
    "attention_second_derivative": error("derivative for ..._backward is not implemented"),
    "attention_second_derivative_float64": "returns cuda:0 float64",
    **each("attention_many_heads fractional_pool_large_batch", BAD_LAUNCH),
    "attention_large_batch_dropout": error("Efficient attention cannot produce valid seed..."),
    "attention_float_mask": error("invalid dtype for bias - should match query's dtype"),
    "attention_odd_rows": error("query is not correctly aligned (strideM)"),
    **each("layer_norm group_norm", error("expected scalar type Half but found Float"), "mixed"),
    "antialias_beyond_shared_memory": error("...Too much shared memory required: 49660 vs 49152"),
    "adaptive_pool_backward_wide": error("INTERNAL ASSERT FAILED. Couldn't reduce launch..."),
    **each("grid_sample_large_batch_cudnn rnn_many_steps", NOT_IN_CUDNN),
    "where_beyond_float16": error("value cannot be converted to type ...Half without overflow"),
    "unscale_bfloat16": no_dtype("BFloat16"),
    "fused_adam_strides": error("params, grads, exp_avgs, and exp_avg_sqs must have same..."),
    "float8_product": error("torch._scaled_mm is only supported on CUDA devices with compute..."),
    "float8_product_odd_size": "skipped: needs compute capability 8.9",
    "float8_mm": no_dtype("Float8_e4m3fn"),
    "complex32_bmm": no_dtype("ComplexHalf"),
    "int8_product_few_rows": error("self.size(0) needs to be greater than 16, but got 16"),
    "coo_product_float16": no_dtype("Half"),
    "lstsq_driver": error("torch.linalg.lstsq: `driver` other than `gels` is not supported..."),
    "lstsq_without_full_rank_is_finite": "returns False",
    "rnn_strided_state": error("rnn: hx is not contiguous"),
    "rnn_output_changed": error("one of the variables needed for gradient computation has..."),
    "rnn_forward_mode": NO_FORWARD_MODE.format("_cudnn_rnn"),
    "rnn_cell_forward_mode": NO_FORWARD_MODE.format("_thnn_fused_gru_cell"),
    "rnn_weight_buffers": "returns 1",
    "integer_division_by_zero": INT64,
    **each("attention_large_batch antialias_within_shared_memory grid_sample_large_batch", F32),
    **each("ctc_deterministic_through_cudnn lu_without_pivots svd_driver", F32),
    **each("unscale csr_product clamp_beyond gamma", F16, "float16"),
    "rnn_under_bfloat16_autocast": F16,
}

AUTOCAST = {
    **each("mm matmul linear einsum conv2d prelu gru_cell attention", F16, "lowered"),
    **each("exp log rsqrt reciprocal sum prod norm pow softplus layer_norm", F32, "raised"),
    **each("mse_loss cross_entropy logits_loss upsample softmax cumsum vector_norm", F32, "raised"),
    **each("dot atan2 addcmul", F32, "mixed"),
    **each("dot atan2 addcmul", F16, "all_half"),
    "given_dtype_wins": F16,
    "no_policy": "returns (cuda:0 float32, cuda:0 float16)",
    "float64_untouched": "returns cuda:0 float64",
    "cpu_untouched": ON_CPU,
    "cpu_autocast": "returns (cpu bfloat16, cuda:0 float32)",
    "bfloat16": "returns cuda:0 bfloat16",
    **each("switched_off_inside weight_grad", F32),
    "banned": error(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n..."
    ),
    "scaler_enabled": "returns True",
    "scaler_steps": "returns (0.0, 4.0)",
    "scaler_skips_overflow": "returns (1.0, 2.0)",
    "scaler_half_gradients": error("Attempting to unscale FP16 gradients.", "ValueError"),
}

FLAGGED, NOT_FLAGGED = error("called a synchronizing CUDA operation"), "returns 'not flagged'"

WAITS = {
    **each("truth item tolist nonzero read_by_mask read_by_cpu_index write_by_cpu_index", FLAGGED),
    **each("write_gpu_scalar_by_mask one_hot repeat_interleave copy_to_cpu copy_to_gpu", FLAGGED),
    **each("tensor_from_list equal unique bincount histc linalg_error_check", FLAGGED),
    **each("masked_fill_gpu_value index_fill_gpu_value stream_synchronize", FLAGGED),
    **each("read_by_cpu_mask read_by_gpu_index write_number_by_mask", NOT_FLAGGED),
    **each("one_hot_with_classes repeat_interleave_with_size arithmetic randperm any", NOT_FLAGGED),
    **each("non_blocking_to_gpu non_blocking_to_cpu copy_between_gpus", NOT_FLAGGED),
    **each("device_synchronize event_synchronize", NOT_FLAGGED),
    "warning": "returns ('UserWarning')",
}

MIB = 1 << 20


def usage(allocated, reserved_mib):
    return f"returns ({allocated}, {reserved_mib * MIB})"


def out_of_memory(segment):
    text = f"CUDA out of memory. Tried to allocate {segment}. GPU 0 has a total capacity"
    return error(text, "OutOfMemoryError")


MEMORY = {
    **each("nothing empty_cache", usage(0, 0)),
    "one_byte": usage(512, 2),
    "rounded_up": usage(1024, 2),
    **each("largest_small peak", usage(MIB, 2)),
    "small_segment_is_shared": usage(2 * MIB, 2),
    "second_small_segment": usage(2 * MIB + 512, 4),
    "smallest_large": usage(MIB + 512, 20),
    "pools_are_apart": usage(2 * MIB + 512, 22),
    "segment_of_its_own": usage(10 * MIB, 10),
    "remainder_not_split": usage(12 * MIB, 12),
    "remainder_split": usage(10 * MIB + 512, 12),
    "freed_stays_cached": usage(0, 2),
    "smallest_fit_wins": usage(12 * MIB, 42),
    "streams_are_apart": usage(0, 4),
    "kept_by_dropout": "returns 1024",
    "attention_keeps_scores": "returns False",
    "gradients_at_once": "returns 2",
    "beyond_fraction": out_of_memory("20.00 MiB"),
    "beyond_capacity": out_of_memory("1024.00 GiB"),
}

ONE_ON_EACH = "returns (cuda:0 float32, cuda:1 float32)"
NOT_CONTIGUOUS = error("Tensors must be contiguous", "ValueError")
PARALLEL = {
    "nccl_all_reduce": F32,
    "nccl_average": F32,
    "nccl_bool": BOOL,
    "nccl_channels_last": F32,
    "nccl_cpu_tensor": error("No backend type associated with device type cpu"),
    "nccl_transposed": NOT_CONTIGUOUS,
    "nccl_strided": NOT_CONTIGUOUS,
    "nccl_int16": error("... not supported for NCCL process group: Short", "TypeError"),
    "nccl_bitwise": error("Cannot use ReduceOp.BOR with NCCL", "ValueError"),
    "nccl_bool_average": error("Cannot use ReduceOp.AVG with boolean inputs", "TypeError"),
    "nccl_sparse": error("NCCL does not support all_reduce with sparse tensors..."),
    "nccl_unbound_gpu": error("... not on device passed to init_process_group", "DistBackendError"),
    "data_parallel": ON_SECOND,
    "data_parallel_on_second_gpu": error("module must have its parameters and buffers on ..."),
    "scatter": ONE_ON_EACH,
    "broadcast": ONE_ON_EACH,
    "gather_cpu_tensor": error("Expected all input tensors to be CUDA tensors, but ..."),
    "batch_norm_stats": "returns (cuda:0 float32, cuda:0 float32)",
}
AUTOGRAD |= {"unpacked_to_cpu": iterator(), "unpacked_to_cpu_scalar": F32}
WAITS |= each("normal_with_gpu_std write_number_to_element", WAITS["item"])
PARALLEL |= {
    "nccl_uint32": error("Input tensor data type is not supported ...", "TypeError"),
    "nccl_transposed_reduce_scatter": "returns ((0.0, 1.0), (2.0, 3.0))",
    **each("nccl_transposed", PARALLEL["nccl_transposed"], "all_to_all", "gather"),
    "nccl_transposed_scatter": "returns ((0.0, 2.0), (1.0, 3.0))",
}

RACY, IN_ORDER = "returns 'races'", "returns 'in order'"
RACES = {
    **each("side_stream_reads download_read_at_once pinned_refilled freed_while_lent", RACY),
    "empty_filled_on_the_side": RACY,
    **each("side_stream_waits freed_after_record_stream empty_filled_after_a_wait", IN_ORDER),
    **each("download_read_after", IN_ORDER, "item", "upload"),
    **each("pinned_slice pinned_converted pageable", IN_ORDER, "refilled"),
    "future_with_devices": IN_ORDER,
    "elapsed_time_too_soon": error("Both events must be completed before calculating ..."),
}


def captured(value):
    return f"returns 'captured: 1.0, and then {value}.0'"


UNCAPTURED = "returns 'refused'"
CAPTURES = {
    "arithmetic": captured(6),
    "pinned_upload": captured(1),
    "number_to_slice": captured(5),
    "joined_branch": captured(4),
    **each("random relaxed_event_query", captured(2)),
    **each("older_event other_stream", captured(2), "synchronize"),  # The source leaves doubt.
    **each("own_generator number_to_element pageable_upload item mask synchronize", UNCAPTURED),
    **each("normal_with_gpu_std older_event_query unjoined_branch", UNCAPTURED),
}
if torch.__version__ >= "2.14":
    CAPTURES |= {"own_generator": captured(2), "number_to_element": captured(5)}
    WAITS["write_number_to_element"] = WAITS["any"]
    PARALLEL["nccl_uint32"] = "returns None"

# Those of an A100. tests/values holds the values against what real GPUs have printed.
GPU = {
    "context": "measures ... MiB, to within 35%",
    "total_memory": "measures 40... MiB, to within 2%",
    "major": "returns 8",
    "minor": "returns 0",
    "multi_processor_count": "returns 108",
    "max_threads_per_multi_processor": "returns 2048",
    "L2_cache_size": f"returns {40 << 20}",
    "shared_memory_per_multiprocessor": f"returns {164 << 10}",
    "shared_memory_per_block_optin": f"returns {163 << 10}",
    "rand_beyond_resident_threads": "returns ((...), ...)",
}
VALUES = {
    **each("ties", "returns (...)", "short", "descending", "long", "nan"),
    **each("topk", "returns (...)", "ties", "unsorted"),
    **each("div_number div_foreach", "returns (13.000000953674316, ...)"),
    "div_gpu_scalar": "returns (13.0, ...)",
    "div_trunc": "returns (0.0)",
    **each("cast_int32_from", f"returns (..., {2**31 - 1}, {-(2**31)}, 1)", "float32", "float64"),
    **each("cast_int64_from", f"returns (..., 3000000000, {-(2**63)}, 1)", "float32", "float64"),
    **each("cast_uint8_from", "returns (0, 255, 0, 0, 0, 1)", "float32", "float64"),
    "tf32_product": f"returns ({1 + 2**-10})",
    **each("rand rand_float64 rand_float16 randint randint_wide", "returns ((...), 4)"),
    **each("bernoulli", "returns ((...), ...)", "number", "tensor"),
    **each("randn randn_float64 exponential", "measures ... in all, to within 0.001%"),
    "dropout_offset": "returns 4",
    "rng_state": f"returns {(3, *[0] * 7, 4, *[0] * 7)}",
}
JOBS, TIME = "gpt2 gpt2_autocast vgg vgg_autocast", "measures ... ms, to within 25%"
PEAKS = each(JOBS, "measures ... MiB, to within ...%", "allocated", "reserved")
TIMES = {
    **each(JOBS, TIME, "step"),
    **each("product_half product_float32 bandwidth launches attention", TIME),
    **each("upload", TIME, "pinned", "pageable"),
}

TOPICS = {
    "captures": CAPTURES,
    "gpu": GPU,
    "peaks": PEAKS,
    "races": RACES,
    "times": TIMES,
    "values": VALUES,
    "autocast": AUTOCAST,
    "autograd": AUTOGRAD,
    "elementwise": ELEMENTWISE,
    "generated": GENERATED,
    "indexing": INDEXING,
    "kernels": KERNELS,
    "layers": LAYERS,
    "limits": LIMITS,
    "memory": MEMORY,
    "objects": OBJECTS,
    "optimizers": OPTIMIZERS,
    "parallel": PARALLEL,
    "waits": WAITS,
}
EXPECTED = {
    f"{topic}.{name}": answer for topic, table in TOPICS.items() for name, answer in table.items()
}
