"""Operators and dtypes that only one of the CPU and CUDA has."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import Probes
from ._operands import cpu, each, functions, gpu

_PRODUCTS = {
    "mm": lambda x: torch.mm(x, x),
    "bmm": lambda x: torch.bmm(x[None], x[None]),
    "addmm": lambda x: torch.addmm(x, x, x),
    "addmv": lambda x: torch.addmv(x[0], x, x[0]),
    "addbmm": lambda x: torch.addbmm(x, x[None], x[None]),
    "baddbmm": lambda x: torch.baddbmm(x, x[None], x[None]),
    "mv": lambda x: torch.mv(x, x[0]),
    "dot": lambda x: torch.dot(x[0], x[0]),
    "vdot": lambda x: torch.vdot(x[0], x[0]),
    "matmul": lambda x: x @ x,
    "linear": lambda x: F.linear(x, x),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "max_pool2d": lambda x: F.max_pool2d(x[None], 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x[None], 2),
    "conv2d": lambda x: F.conv2d(x[None, None], x[None, None]),
}
_NO_HALF = {
    "igamma": lambda x: torch.igamma(x, x),
    "igammac": lambda x: torch.igammac(x, x),
    **functions("angle histc"),
}
_HALF = {
    "fft": lambda x: torch.fft.fft(x),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "round_decimals": lambda x: torch.round(x, decimals=1),
    "polygamma": lambda x: torch.polygamma(2, x),
    "avg_pool3d": lambda x: F.avg_pool3d(x[None], 2),
    "antialiased_bilinear": lambda x: F.interpolate(x[None], 4, mode="bilinear", antialias=True),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x[0], gpu(2).long()),
    "multilabel_margin_loss": lambda x: F.multilabel_margin_loss(x[0], gpu(2, 2).long()),
}


def _resize_bytes(mode: str) -> Tensor:
    resized: Tensor = F.interpolate(gpu(1, 3, 2, 2).byte(), 4, mode=mode)
    return resized


def _record_stream(tensor: Tensor) -> Tensor:
    tensor.record_stream(torch.cuda.current_stream())
    return tensor


PROBES: Probes = {
    "histogram": lambda: torch.histogram(gpu(4), 2),
    "histogram_on_cpu": lambda: tuple(torch.histogram(cpu(4), 2)),
    "histogramdd": lambda: torch.histogramdd(gpu(4, 2), [2, 2]),
    "to_mkldnn": lambda: gpu(2).to_mkldnn(),
    "add_relu": lambda: torch._add_relu(gpu(2), gpu(2)),
    "quantize": lambda: torch.quantize_per_tensor(gpu(2), 0.1, 0, torch.quint8),
    "quantized_sigmoid": lambda: torch.quantize_per_tensor(gpu(2), 0.1, 0, torch.quint8).sigmoid(),
    "conv3d": lambda: F.conv3d(gpu(1, 1, 2, 2, 2), gpu(1, 1, 2, 2, 2)),
    "batch_norm_stats": lambda: torch.batch_norm_stats(gpu(2, 2), 1e-5),
    "fused_dropout": lambda: torch._fused_dropout(gpu(2), 0.5)[0],
    "mm_out_dtype": lambda: torch.mm(gpu(2, 2).half(), gpu(2, 2).half(), torch.float32),
    "record_stream": lambda: _record_stream(gpu(2)),
    "record_stream_of_cpu": lambda: _record_stream(cpu(2)),
    **each(_PRODUCTS, "int64", lambda op: op(gpu(2, 2).long())),
    **each(_PRODUCTS, "int64_on_cpu", lambda op: op(cpu(2, 2).long())),
    "bilinear_uint8": lambda: _resize_bytes("bilinear"),
    "bicubic_uint8": lambda: _resize_bytes("bicubic"),
    "nearest_uint8": lambda: _resize_bytes("nearest"),
    **each(_NO_HALF, "float16", lambda op: op(gpu(2).half())),
    "scatter_amax_bool": lambda: (
        gpu(2).bool().scatter_reduce(0, gpu(2).long(), gpu(2).bool(), "amax")
    ),
    **each(_HALF, "float16", lambda op: op(gpu(2, 2, 2).half())),
    "fft_float16_odd_size": lambda: torch.fft.fft(gpu(3).half()),
    **each(functions("exp sum prod"), "complex32", lambda op: op(gpu(2).to(torch.complex32))),
    "histc_int64": lambda: torch.histc(gpu(2).long()),
    "abs_bool": lambda: gpu(2).bool().abs(),
    "trace_bool": lambda: gpu(2, 2).bool().trace(),
    "nansum_complex64": lambda: gpu(2, dtype=torch.complex64).nansum(),
}
