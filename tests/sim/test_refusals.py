"""Rules that the probes of `placewise verify` do not reach, and the ways round the fast path."""

import pytest
import torch
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("simulation")
SAME = "same device"


def gpu(*shape, index=0, **options):
    return torch.ones(shape, device=f"cuda:{index}", **options)


def cpu(*shape, **options):
    return torch.ones(shape, **options)


REFUSED = [
    (lambda: torch.add(gpu(2), other=cpu(2)), "cuda:0 and cpu"),
    (lambda: torch.add(gpu(), 1, out=cpu()), "cuda:0 and cpu"),
    (lambda: cpu(2) ** gpu(2), "cuda:0 and cpu"),
    (lambda: gpu(2) + gpu(index=1), "cuda:0 and cuda:1"),
    (lambda: cpu().__iadd__(gpu()), "cuda:0 and cpu"),
    (lambda: cpu().__ilshift__(gpu(dtype=torch.long)), "cuda:0 and cpu"),
    (lambda: torch.ops.aten.mm(gpu(2, 2), cpu(2, 2)), "wrapper_CUDA_mm"),
    (lambda: torch.einsum("ij,jk", gpu(2, 2), cpu(2, 2)), "wrapper_CUDA_bmm"),
    (lambda: functional.normalize(gpu(2, 2), out=cpu(2, 2)), SAME),
    (lambda: functional.binary_cross_entropy_with_logits(gpu(2), cpu(2)), SAME),
    (lambda: nn.MultiheadAttention(2, 1).cuda()(*[gpu(3, 2)] * 3, attn_mask=cpu(3, 3)), SAME),
    (lambda: torch.allclose(gpu(2), cpu(2)), SAME),
    (lambda: torch.meshgrid(gpu(2), cpu(2), indexing="ij"), "same device"),
    (lambda: torch.block_diag(gpu(2), cpu(2)), "input 1 is on device cpu"),
    (lambda: torch._foreach_add_([gpu(2), cpu(2)], [gpu(2), gpu(2)]), "cuda:0 and cpu"),
    (lambda: nn.init.normal_(gpu(2), generator=torch.Generator()), "'cuda' device type for gen"),
    (lambda: gpu(2).to_sparse() + cpu(2).to_sparse(), SAME),
    (lambda: torch.sparse.mm(cpu(2, 2).to_sparse(), gpu(2, 2)), SAME),
    (lambda: gpu(2).quantile(cpu()), "q tensor must be on the same device"),
    (lambda: torch.ones(2, device="cuda", pin_memory=True), "Only dense CPU tensors"),
    (lambda: torch.set_rng_state(torch.get_rng_state().cuda()), "must be a torch.ByteTensor"),
    (lambda: torch.cuda.set_rng_state(gpu(16, dtype=torch.uint8)), "must be a torch.ByteTensor"),
    (lambda: gpu(2).apply_(abs), "only implemented on CPU tensors"),
]
ACCEPTED = [
    lambda: cpu() - gpu(2),
    lambda: gpu(2).mul_(cpu()),
    lambda: torch.where(gpu(2) > 0, cpu(), cpu()),
    lambda: gpu(2, 2).view(cpu(dtype=torch.long), 4),
    lambda: gpu(3)[: cpu(dtype=torch.long)],
    lambda: gpu(3, 3)[[0, 1], cpu(2, dtype=torch.long)],
    lambda: torch._foreach_mul([cpu(2), gpu(2)], [cpu(2), gpu(2)])[1],
    lambda: torch._foreach_addcdiv([gpu(2)], [gpu(2)], [gpu(2)], cpu(1))[0],
    lambda: functional.ctc_loss(
        gpu(3, 1, 3), cpu(1, 1, dtype=torch.long), torch.tensor([3]), torch.tensor([1])
    ),
    lambda: nn.GRU(2, 2).cuda()(nn.utils.rnn.pack_sequence([gpu(3, 2), gpu(1, 2)]))[1],
    lambda: torch.randperm(0, device="cuda", generator=torch.Generator()),
]
CONTEXTS = [torch.enable_grad, torch.inference_mode, lambda: torch.device("cpu")]


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_refused(call, message, context):
    with context(), pytest.raises((RuntimeError, TypeError), match=message):
        call()


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("call", ACCEPTED)
def test_accepted(call, context):
    with context():
        assert call().device == torch.device("cuda:0")


def test_a_refused_call_changes_nothing():
    target = cpu(2)
    with pytest.raises(RuntimeError, match=SAME):
        target += gpu(2)
    assert target.is_cpu and target.tolist() == [1, 1]
