"""bitsandbytes, whose CUDA kernels are replaced by its own kernels for the CPU.

A CUDA kernel allocates only its results, so the CPU's runs on copies that no GPU holds. The
operators that it builds from these, such as `gemm_4bit`, run as they are.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from placewise._sim.core.machine import current
from placewise._sim.core.placement import guessing, home_of, tensors_in
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import undispatched, unseen

_KERNELS = """
    quantize_4bit dequantize_4bit gemv_4bit quantize_blockwise dequantize_blockwise
    int8_linear_matmul int8_mm_dequant int8_vectorwise_quant
    optimizer_update_32bit optimizer_update_8bit_blockwise
""".split()


def install(patches: TorchPatches) -> None:
    def replace(module: str, name: str, value: object) -> None:
        patches.on_import(module, lambda: patches.set(sys.modules[module], name, value))

    replace("bitsandbytes.cuda_specs", "get_cuda_specs", lambda: None)
    replace("bitsandbytes.backends.cuda", "ops", ModuleType("ops"))
    # It would download a faster kernel for such a CPU.
    replace("bitsandbytes.functional", "has_avx512bf16", lambda: False)
    patches.on_import("bitsandbytes", functools.partial(_stand_in, patches))


def _stand_in(patches: TorchPatches) -> None:
    library = torch.library.Library("bitsandbytes", "IMPL")
    patches.on_undo(library._destroy)
    for name in _KERNELS:
        packet: Any = getattr(torch.ops.bitsandbytes, name, None)
        for overload in packet.overloads() if packet else ():
            kernel = functools.partial(_with_out if overload == "out" else _kernel, packet.default)
            library.impl(getattr(packet, overload), kernel, "CUDA", allow_override=True)
    functional = sys.modules["bitsandbytes.functional"]
    patches.wrap(functional, "get_paged", _paged)
    patches.wrap(functional, "prefetch_tensor", lambda *_, **__: None)
    patches.wrap(functional, "fill", lambda _, tensor, value, **__: tensor.fill_(value))


def _kernel(operator: Any, *args: Any) -> Any:
    if not current().options.values and (result := _left_out(operator, args)) is not NotImplemented:
        return result
    with unseen(), undispatched(), guessing(None):
        copies = [it.clone() if isinstance(it, torch.Tensor) else it for it in args]
        result = operator(*copies)
        for argument, given, used in zip(operator._schema.arguments, args, copies, strict=False):
            if given is not None and argument.alias_info and argument.alias_info.is_write:
                given.copy_(used)
        return tree_map_only(torch.Tensor, torch.clone, result)  # These have no device yet.


def _with_out(operator: Any, *args: Any) -> None:
    *inputs, out = args
    out.copy_(_kernel(operator, *inputs).view(out.shape))


def _left_out(operator: Any, args: tuple[Any, ...]) -> Any:
    """The results of its fake kernel. No column of an 8-bit layer's input counts as an outlier."""
    from placewise._sim.no_values import memory, operators

    quantizes = operator is torch.ops.bitsandbytes.int8_vectorwise_quant.default
    finds_outliers = quantizes and any(args[1:])
    with unseen():
        tensors = tensors_in(args)
        if not any(it.numel() >= memory.LARGE or memory.mark_of(home_of(it)) for it in tensors):
            return NotImplemented
        result = operators.left_out(operator, args[:1] if finds_outliers else args)
    return (*result[:2], args[0].new_empty(0, dtype=torch.int64)) if finds_outliers else result


def _paged(_: Any, *shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> Any:
    """To torch, managed memory is the CPU's."""
    current().stand_ins.add(
        "the state of a paged optimizer is not counted, since CUDA moves it to the host when a GPU "
        "is full"
    )
    tensor = torch.zeros(shape, dtype=dtype, device="cpu")
    vars(tensor).update(is_paged=True, page_deviceid=getattr(device, "index", 0))
    return tensor
