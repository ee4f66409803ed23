"""MPS's answers to the engine's questions."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from placewise._options import Options
from placewise._sim.aten import rules, syncs
from placewise._sim.aten.sizes import AtenMemory
from placewise._sim.core.backend import Backend, Cast, Fault, Needs, Row
from placewise._sim.core.call import Call, Refusal
from placewise._sim.core.events import Copy, Watcher
from placewise._sim.core.machine import current
from placewise._sim.core.schema import VIEWS, Signature
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C
from placewise._sim.dispatch.rng import GpuGenerator

from . import fallback, limits, same_device
from .copies import PendingCopies
from .limits import Allocator
from .table import entries, overloads

# Composites that reach kernels which MPS may lack. The rest run as one operator.
_LOOKED_INTO = ("linalg_", "_linalg_", "logspace", "frexp", "put", "special_")
# MPS's autocast policies, by aten overload: `KERNEL_MPS` in ATen/autocast_mode.cpp.
CASTS = {
    Cast.LOWER_PRECISION: """
        _convolution.deprecated _convolution _mps_convolution conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d.input convolution prelu addmm addmv addr matmul einsum mm
        mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell
        scaled_dot_product_attention
    """.split(),
    # Unlike CUDA, MPS casts the inputs of reductions, and leaves their `dtype` alone.
    Cast.FLOAT32: """
        conv_transpose3d.input acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt
        sinh tan pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm
        native_layer_norm group_norm batch_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim
        cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp prod prod.dim_int
        softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord sum sum.dim_IntList
    """.split(),
    Cast.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add
    """.split(),
}


class Mps(Backend):
    device_type = "mps"
    dispatch_key = "MPS"
    kernel_memory = AtenMemory()
    autocast = CASTS
    autocast_bans = {}  # noqa: RUF012
    ignores_index = checks_backward = checks_results = True

    def visible(self, options: Options) -> list[int]:
        return [0]

    def start(self) -> None:
        """A Mac would have spawned the process that was forked here, and so may start again."""
        current().forked = False
        current().boot()
        _follow_default_dtype()

    def show_started(self, started: bool) -> None:
        pass

    def device_error(self, fault: Fault, index: int, count: int) -> Exception:
        """Only a fork can be at fault. A Mac spawns its workers, and fails to pickle the tensor."""
        error = RuntimeError("_share_filename_: only available on CPU")
        error.add_note(
            "placewise: a worker cannot use its parent's MPS tensors. Keep them on the CPU."
        )
        return error

    def needs(self, function: str) -> Needs:
        return Needs(
            rule=same_device.FUNCTIONS.get(function),
            exact=not _is_plain(function),
            follows_first=function.removeprefix("aten::") in rules.FOLLOW_FIRST,
        )

    def is_composite(self, signature: Signature) -> bool:
        row = entries().get(signature.overload) if signature.namespace == "aten" else None
        return bool(row and row.composite and signature.composite and "MPS" not in row.keys)

    def is_run_by_parts(self, signature: Signature) -> bool:
        opened = signature.implicit or signature.name.startswith(_LOOKED_INTO)
        return opened and self.is_composite(signature)

    def check_devices(self, call: Call) -> Refusal | None:
        return same_device.check_devices(call)

    def is_checked_by_parts(self, call: Call) -> bool:
        signature = call.signature
        return self.is_composite(signature) and not same_device.has_own_rule(signature.stem)

    def rows(self, signature: Signature) -> Iterator[Row]:
        if signature.namespace == "aten":
            yield from limits.ROWS.get(signature.stem, ())
        # An operator with a dense kernel may lack a sparse one.
        plain = signature.namespace == "aten" and _is_plain(signature.name)
        when = fallback.is_sparse if plain else None
        yield Row(None, when, check=fallback.missing_kernel, compute=fallback.compute, plain=False)

    def check_result(self, result: torch.Tensor, given: list[torch.Tensor]) -> Refusal | None:
        return limits.check_result(result, given)

    def explain_failure(
        self, error: Exception, operators: set[str], repeat: Callable[[], Any]
    ) -> None:
        limits.explain_failure(error)

    def generator(self, device: torch.device) -> GpuGenerator:
        return GpuGenerator(device)

    def waits(self, call: Call) -> Iterable[Copy | str]:
        return syncs.events_of(call)

    def copy_queued(self, copy: Copy) -> None:
        current().part(PendingCopies).queued(copy)

    def allocator(self, capacity: int) -> Allocator:
        return Allocator(capacity)


def _is_plain(function: str) -> bool:
    """Whether all its overloads have MPS kernels, and none can be given a dtype."""
    if function in VIEWS:
        return True
    names = overloads().get(function)
    if not names or function == "copy_":
        return False
    schemas = C._jit_get_schemas_for_operator(f"aten::{function}")
    if any("dtype" in argument.name for schema in schemas for argument in schema.arguments):
        return False
    found = [entries()[name] for name in names]
    # A composite overload beside a kernel only wraps a number, or names a dimension.
    return any("MPS" in row.keys for row in found) and all(
        "MPS" in row.keys or row.composite for row in found
    )


# With float64 as the default dtype, any function may give it: an integer's sine, say. The fast path
# checks no result. A watcher turns that path off, and this one does nothing else.
_WATCHER = Watcher()


def _follow_default_dtype() -> None:
    current().watch(_WATCHER, on=torch.get_default_dtype() == torch.float64)


def _set_default(original: Any, default: Any) -> None:
    original(default)
    _follow_default_dtype()


def install(patches: TorchPatches) -> None:
    patches.wrap(C, "_set_default_dtype", _set_default)
    patches.extend(C, "_set_default_tensor_type", _set_default)
