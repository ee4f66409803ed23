"""Operators and layouts that some releases of torch have no MPS kernel for."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from placewise._verify.probes import Probes
from placewise._verify.probes._operands import cpu, each, functions, gpu


def _gradient(function: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    image = gpu(1, 1, 4, 4).requires_grad_()
    return torch.autograd.grad(function(image).sum(), image)


def _padded_encoder() -> object:
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).to("mps").eval()
    return encoder(gpu(2, 3, 4), src_key_padding_mask=gpu(2, 3) < 0)


_LINALG = functions("cholesky eig eigh inv matrix_exp matrix_rank qr svd svdvals", torch.linalg)

PROBES: Probes = {
    **each(_LINALG, "of_a_matrix", lambda function: function(torch.eye(2, device="mps"))),
    **each(functions("frexp mode poisson unique"), "of_a_vector", lambda it: it(gpu(2))),
    "adaptive_avg_pool3d": lambda: F.adaptive_avg_pool3d(gpu(1, 4, 4, 4), 2),
    "ctc_loss": lambda: F.ctc_loss(gpu(4, 1, 2), gpu(1, 1).long(), [4], [1]),  # type: ignore[arg-type]
    "embedding_with_max_norm": lambda: F.embedding(gpu(1).long(), gpu(2, 2), max_norm=1),
    "padded_encoder": _padded_encoder,
    "antialiased_backward": lambda: _gradient(
        lambda x: F.interpolate(x, size=2, mode="bicubic", antialias=True)
    ),
    "grid_sample_backward": lambda: _gradient(lambda x: F.grid_sample(x, gpu(1, 1, 1, 2))),
    "sparse_coo": lambda: gpu(2, 2).to_sparse(),
    "sparse_csr": lambda: gpu(2, 2).to_sparse_csr(),
    "sparse_csr_moved": lambda: cpu(2, 2).to_sparse_csr().to("mps"),
    "nested": lambda: torch.nested.nested_tensor([gpu(1), gpu(2)]),
    "nested_jagged": lambda: torch.nested.nested_tensor([gpu(1), gpu(2)], layout=torch.jagged),
}
