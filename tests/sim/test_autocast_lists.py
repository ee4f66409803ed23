"""Every operator in the lists of torch's own autocast header gives the dtype of its policy."""

import re
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.usefixtures("simulation")
# conda keeps the headers in the environment's prefix.
HEADERS = [Path(root, "include/ATen/autocast_mode.h") for root in (torch.__path__[0], sys.prefix)]
# Kernels that only CUDA has, which its own composites call.
CUDA_ONLY = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}


def listed(macro):
    header = next(path for path in HEADERS if path.exists()).read_text()
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.S)[1]
    names = re.findall(r'"(norm\.\w+)"', body) or re.findall(r" _\((.*?)\)", body)
    assert names
    # An older torch also lists overloads for named dimensions.
    names = [name.replace(", ", ".") for name in names if not re.search("(?i)name", name)]
    return [name for name in names if name not in CUDA_ONLY]


def special_arguments(name, new):
    """Where 2 by 2 matrices and small numbers will not do."""

    def indices(*shape):
        return torch.zeros(shape, dtype=torch.long, device="cuda")

    if rank := re.search(r"(\d)d", name):
        image = new(1, 1, *[2] * int(rank[1]))
        if "upsample" in name:
            return [image, [4] * int(rank[1]), *[False] * ("nearest" not in name)]
        if "conv" in name:
            return [image, image]
    line, gates = new(1, 1, 2), {"lstm_cell": 8, "gru_cell": 6}.get(name, 2)
    convolution = [line, line, None, [1], [0], [1], False, [0], 1]
    return {
        "convolution": convolution,
        "_convolution": [*convolution, False, False, True, True],
        "_convolution.deprecated": [*convolution, False, False, True],
        "conv_tbc": [new(2, 1, 1), new(1, 1, 1), new(1)],
        "prelu": [new(2), new(1)],
        "mv": [new(2, 2), new(2)],
        "addmv": [new(2), new(2, 2), new(2)],
        "addr": [new(2, 2), new(2), new(2)],
        "einsum": ["ij,jk", [new(2, 2), new(2, 2)]],
        "bmm": [new(2, 2, 2)] * 2,
        "baddbmm": [new(2, 2, 2)] * 3,
        "addbmm": [new(2, 2), new(2, 2, 2), new(2, 2, 2)],
        "lstm_cell": [new(1, 2), [new(1, 2)] * 2, new(gates, 2), new(gates, 2)],
        "gru_cell": [new(1, 2), new(1, 2), new(gates, 2), new(gates, 2)],
        "layer_norm": [new(2, 2), [2]],
        "native_layer_norm": [new(2, 2), [2], None, None, 1e-5],
        "rms_norm": [new(2, 2), [2]],
        "linalg_matrix_norm": [new(2, 2), 1],
        "nuclear_norm.dim": [new(2, 2), [0, 1]],
        "nll_loss": [new(2, 2), indices(2)],
        "nll_loss2d": [new(1, 2, 2, 2), indices(1, 2, 2)],
        "multi_margin_loss": [new(2, 2), indices(2)],
        "multilabel_margin_loss": [new(2, 2), indices(2, 2)],
        "cosine_embedding_loss": [new(2, 2), new(2, 2), new(2)],
        "dot": [new(2), new(2)],
        "vdot": [new(2), new(2)],
        "cross": [new(3), new(3), 0],
        "bilinear": [new(2, 2), new(2, 2), new(2, 2, 2)],
        "grid_sampler": [new(1, 1, 2, 2), new(1, 2, 2, 2), 0, 0, False],
        "index_put": [new(2), [indices(2)], new(2)],
        "scatter_add": [new(2), 0, indices(2), new(2)],
    }.get(name)


def result_dtype(name, lower, *dtypes):
    """The dtype of the result, given tensors of `dtypes`. The last serves for all but the first."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def new(*shape):
        return torch.rand(shape, device="cuda").to(dtypes[-1])

    def filler(kind):
        plain = {
            "int": 1,
            "float": 1.0,
            "bool": False,
            "List[int]": [1],
            "Optional[List[int]]": [1],
        }
        if kind == "List[Tensor]":
            return [new(2, 2), new(2, 2)]
        return new(2, 2) if kind == "Tensor" else plain.get(kind, 2)

    required = [a for a in operator._schema.arguments if not a.has_default_value()]
    arguments = special_arguments(name, new) or [filler(str(a.type)) for a in required]
    if len(dtypes) > 1:
        arguments[0] = arguments[0].to(dtypes[0])
    with torch.autocast("cuda", lower):
        result = operator(*arguments)
    return (result[0] if isinstance(result, tuple) else result).dtype


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def lower(request):
    return request.param


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_lower_precision(lower):
    names = listed("LOWER_PRECISION_FP")
    assert {n: result_dtype(n, lower, torch.float32) for n in names} == dict.fromkeys(names, lower)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("macro", ["FP32", "FP32_SET_OPT_DTYPE", "DIFFERENT_REDISPATCH_SIGNATURE"])
def test_float32(macro, lower):
    names = listed(macro)
    assert {n: result_dtype(n, lower, lower) for n in names} == dict.fromkeys(names, torch.float32)


def test_widest(lower):
    for name in listed("PROMOTE"):
        assert result_dtype(name, lower, lower, torch.float32) == torch.float32, name
        assert result_dtype(name, lower, lower) == lower, name
