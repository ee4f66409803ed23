"""`scaled_dot_product_attention` as CUDA runs it: choosing a back end, and calling its operator.

The body follows ATen/native/transformers/attention.cpp.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from placewise._sim.aten.rules import attention_inputs
from placewise._sim.backends.cuda.driver.gpus import CUDNN
from placewise._sim.core.call import Refusal, by_name, operands_of
from placewise._sim.core.frames import user_stacklevel
from placewise._sim.core.machine import current, not_simulated
from placewise._sim.core.placement import HOST, PLAIN_TYPES, is_wrapper, placement_of, settle
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import TorchPatches
from placewise._sim.core.torch_private import C, unseen
from placewise._sim.dispatch import autocast, mode_stack
from placewise._sim.dispatch.calls import run, run_operator
from placewise._sim.torch_api.compilers import inductor

from . import attention_rules as rules
from .attention_rules import Attention
from .devices import FUNCTIONS, same_device
from .table import handles

# By `SDPBackend`: torch's switch for it, and what it would say against a call.
_BACKENDS: dict[str, tuple[str, Callable[[Attention], str]]] = {
    "FLASH_ATTENTION": ("flash", rules.against_flash),
    "EFFICIENT_ATTENTION": ("mem_efficient", rules.against_efficient),
    "CUDNN_ATTENTION": ("cudnn", rules.against_cudnn),
    "MATH": ("math", lambda call: ""),
}
# What torch's warnings call the fused back ends, in their order.
_TITLES = {
    "EFFICIENT_ATTENTION": "Memory efficient",
    "FLASH_ATTENTION": "Flash attention",
    "CUDNN_ATTENTION": "cuDNN attention",
}
_NO_KERNEL = "No available kernel. Aborting execution."
_ALL_OFF = (
    "No viable backend for scaled_dot_product_attention was found. This is likely due to turning "
    "off both the math kernel and the fused kernels."
)
_NUMBERED = {int(getattr(C._SDPBackend, name)): name for name in _BACKENDS}
_DEFAULT_ORDER = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
_PARAMETERS = Attention._fields[:6]
_ALIGNMENT = 8  # of flash attention's width, and of the rows of efficient attention's mask
_aten = torch.ops.aten
_switching = threading.RLock()


@FUNCTIONS("scaled_dot_product_attention")
def _devices(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    given, refusal = attention_inputs(query, key, value)
    mask = [o for o in operands_of("attn_bias", attn_mask) if not o.is_cpu_scalar]
    wrapper = "wrapper_CUDA___scaled_dot_product_efficient_attention"
    return refusal or same_device(given + mask, wrapper)


def _described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attention | None:
    """The call, if its inputs are tensors on a GPU."""
    try:
        call = Attention(*args, **kwargs)
    except TypeError:
        return None
    for tensor in call.inputs:
        if not isinstance(tensor, Tensor) or placement_of(tensor).index == HOST:
            return None
    return call if len(args) <= len(_PARAMETERS) else None


def _is_enabled(backend: str) -> bool:
    return bool(getattr(C, f"_get_{_BACKENDS[backend][0]}_sdp_enabled")())


def _objection(backend: str, call: Attention) -> str:
    return _BACKENDS[backend][1](call) if _is_enabled(backend) else "it has been runtime disabled"


def _warn(text: str) -> None:
    """While C++ raises an error, a filter cannot turn its warnings into another."""
    with suppress(UserWarning):
        warnings.warn(text, stacklevel=user_stacklevel())


def _priorities() -> list[int]:
    """cuDNN comes first on Hopper and Blackwell, unless the program has set an order."""
    order: list[int] = C._get_sdp_priority_order()
    is_default = [_NUMBERED.get(number) for number in order[:3]] == _DEFAULT_ORDER
    if is_default and CUDNN > (9, 15, 0) and current().model.capability[0] in (9, 10):
        return [int(C._SDPBackend.CUDNN_ATTENTION), *order]
    return order


def _chosen(call: Attention) -> str:
    """`select_sdp_backend` in transformers/cuda/sdp_utils.cpp."""
    for number in _priorities():
        if number in _NUMBERED and not _objection(_NUMBERED[number], call):
            return _NUMBERED[number]
    reasons = "; ".join(f"{name}: {_objection(name, call)}" for name in list(_BACKENDS)[:3])
    fix = f"allow SDPBackend.MATH too, or meet a back end's needs ({reasons})"
    operands = [o for name in _PARAMETERS[:4] for o in operands_of(name, getattr(call, name))]
    if any_enabled := any(map(_is_enabled, _BACKENDS)):
        for backend, title in _TITLES.items():
            _warn(f"{title} kernel not used because:")
            _warn(f"{_objection(backend, call)}.")
    refuse(Refusal(_NO_KERNEL if any_enabled else _ALL_OFF, operands, fix=fix, misplaced=False))
    raise AssertionError("only a misplaced tensor lets a refused call go on")


def _can_use(backend: str, params: Any, debug: bool = False) -> bool:
    given = params.query, params.key, params.value, params.attn_mask, params.dropout
    with unseen():
        call = _described((*given, params.is_causal), {"enable_gqa": params.enable_gqa})
        objection = _objection(backend, call) if call else "All tensors need to be on cuda device"
    if objection and debug:
        warnings.warn(f"{objection}.", stacklevel=user_stacklevel())
    return not objection


@handles("_fused_sdp_choice")
def _choice(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = _described(args, kwargs)
    return run(func, args, kwargs) if call is None else int(getattr(C._SDPBackend, _chosen(call)))


@handles("scaled_dot_product_attention", "aten::scaled_dot_product_attention")
def _attention(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_plain = args and type(args[0]) in PLAIN_TYPES
    if not is_plain and (sharded := _on_dtensors(func, args, kwargs)) is not None:
        return sharded
    call = _described(args, kwargs)
    if call is None or C._is_tracing():  # A trace records the function, and not its kernel.
        return run(func, args, kwargs)
    if not autocast.is_on():
        return _attend(func, call)
    call = Attention(*map(_autocast, call))
    with torch.autocast("cuda", enabled=False):
        return _attend(func, call)


def _autocast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    cast = autocast.cast(value, autocast.lower_precision())
    settle(cast, placement_of(value).for_result())
    return cast


def _attend(func: Any, call: Attention) -> Any:
    if _is_ordinary(call):
        return _OPERATORS[_chosen(call)](call)
    fused = all(tensor.is_nested for tensor in call.inputs) and _chosen(call) != "MATH"
    if fused and call.query.layout == torch.strided and call.attn_mask is None:
        with mode_stack.seen():
            return _by_sequence(func, call)
    # torch's own body complains, or returns early. The CPU may need a back end that is off.
    with _switching:
        enabled = C._get_math_sdp_enabled()
        try:
            C._set_sdp_use_math(True)
            return run(func, (), call._asdict())
        finally:
            C._set_sdp_use_math(enabled)


def _by_sequence(func: Any, call: Attention) -> Tensor:
    """The fused kernels take nested tensors that the CPU's math does not."""
    options = dict(list(call._asdict().items())[3:])
    sequences = zip(*(tensor.unbind() for tensor in call.inputs), strict=True)
    results = [func(*(t[None] for t in inputs), **options)[0] for inputs in sequences]
    return torch.nested.as_nested_tensor([it.transpose(0, 1) for it in results]).transpose(1, 2)


def _is_ordinary(call: Attention) -> bool:
    """Whether the call is well formed, with dense tensors on one GPU, none of them empty."""
    query, mask = call.query, call.attn_mask
    if mask is not None and getattr(mask, "dtype", None) not in (
        torch.bool,
        torch.float32,
        query.dtype,
    ):
        return False
    index = placement_of(query).index
    for tensor in call.inputs if mask is None else (*call.inputs, mask):
        if is_wrapper(tensor) or tensor.is_nested or tensor.layout != torch.strided:
            return False
        if (
            placement_of(tensor).index != index
            or tensor.dim() < 2 - (tensor is mask)
            or tensor.numel() == 0
        ):
            return False
    same_dtype = query.dtype == call.key.dtype == call.value.dtype
    return same_dtype and call.key.size(-2) == call.value.size(-2)


def _bias(call: Attention) -> Tensor | None:
    mask = call.attn_mask
    if mask is None or mask.dtype != torch.bool:
        return mask
    with mode_stack.seen():
        return torch.where(mask, 0.0, call.query.new_full((), -torch.inf))


def _padded(tensor: Tensor, extra: int) -> Tensor:
    with mode_stack.seen():
        return pad(tensor, (0, extra))


def _flash(call: Attention) -> Any:
    width = call.query.size(-1)
    extra = -width % _ALIGNMENT
    inputs = (_padded(tensor, extra) if extra else tensor for tensor in call.inputs)
    scale = width**-0.5 if call.scale is None and extra else call.scale
    operator = _aten._scaled_dot_product_flash_attention.default
    output = run_operator(operator, *inputs, call.dropout_p, call.is_causal, scale=scale)[0]
    return output[..., :width] if extra else output


def _efficient(call: Attention) -> Any:
    if (bias := _bias(call)) is not None:
        if any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
            keys = bias.size(-1)
            bias = _padded(bias, _ALIGNMENT - keys % _ALIGNMENT)[..., :keys]
        bias = bias.expand(*call.query.shape[:3], call.key.size(2))
    for_backward = call.trains or (bias is not None and bias.requires_grad)
    args = *call.inputs, bias, for_backward, call.dropout_p, call.is_causal
    operator = _aten._scaled_dot_product_efficient_attention.default
    return run_operator(operator, *args, scale=call.scale)[0]


def _cudnn(call: Attention) -> Any:
    args = *call.inputs, _bias(call), call.trains, call.dropout_p, call.is_causal
    return run_operator(_aten._scaled_dot_product_cudnn_attention.default, *args, scale=call.scale)[
        0
    ]


def _math(call: Attention) -> Any:
    args = *call.inputs, _bias(call), call.dropout_p, call.is_causal
    options = {"scale": call.scale, "enable_gqa": call.enable_gqa}
    return run(torch._scaled_dot_product_attention_math, args, options)[0]


_OPERATORS = dict(zip(_BACKENDS, (_flash, _efficient, _cudnn, _math), strict=True))


# Attention on DTensors. DTensor knows how to shard CUDA's fused kernels, but not the CPU's.


def _on_dtensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """`None`, unless the inputs are DTensors on a GPU."""
    tensor = sys.modules.get("torch.distributed.tensor")
    given = by_name(_PARAMETERS, args, kwargs)
    operands = {name: given[name] for name in _PARAMETERS[:4] if given.get(name) is not None}
    sharded = [isinstance(value, getattr(tensor, "DTensor", ())) for value in operands.values()]
    if len(sharded) < 3 or not all(sharded) or not operands["query"].is_cuda:
        return None
    with mode_stack.seen():
        return _by_shards(func, operands, given)


def _by_shards(func: Any, operands: dict[str, Any], given: dict[str, Any]) -> torch.Tensor:
    """Batches and heads are independent, so they stay sharded. Any other dimension is gathered."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    if flash in DTensor._op_dispatcher._custom_op_handlers:
        raise not_simulated("context parallelism", "It is built on CUDA's attention kernels.")

    query = operands["query"]
    kept: list[Any] = [
        p if p.is_shard() and p.dim < query.dim() - 2 else Replicate() for p in query.placements
    ]

    def local(operand: Any) -> Any:
        """An operand that is broadcast along a sharded dimension is needed whole."""
        operand = operand.view(*[1] * (query.dim() - operand.dim()), *operand.shape)
        whole = [p.is_shard() and operand.size(p.dim) == 1 < query.size(p.dim) for p in kept]
        values = [Replicate() if needed else p for p, needed in zip(kept, whole, strict=True)]
        gradients = [Partial() if needed else p for p, needed in zip(kept, whole, strict=True)]
        return operand.redistribute(placements=values).to_local(grad_placements=gradients)

    output = func(**{**given, **{name: local(operand) for name, operand in operands.items()}})
    like = torch.empty(*query.shape[:-1], output.size(-1), device="meta")
    return DTensor.from_local(
        output.contiguous(), query.device_mesh, kept, shape=like.shape, stride=like.stride()
    )


def _compile(original: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
    """`flex_attention` in torch/_inductor/kernel/flex: `tl.dot` takes no narrower heads."""
    for node in graph.graph.nodes:
        if getattr(node.target, "__name__", "") == "flex_attention":
            query, _, value = (
                it.meta.get("example_value", it.meta.get("val")) for it in node.args[:3]
            )
            if query.is_cuda and (query.size(-1) < 16 or value.size(-1) < 16):
                message = (
                    "NYI: embedding dimension of the query, key, and value must be at least 16 but "
                    f"got E={query.size(-1)} and Ev={value.size(-1)}"
                )
                fix = "give each head at least 16 channels"
                refuse(Refusal(message, error=NotImplementedError, fix=fix, misplaced=False))
    return original(graph, inputs)


def install(patches: TorchPatches) -> None:
    patches.extend(inductor, "compile_for_gpu", _compile)
    patches.provide(C, "_is_flash_attention_available", lambda: True)
    for backend, (name, _) in list(_BACKENDS.items())[:3]:
        patches.provide(C, f"_can_use_{name}_attention", functools.partial(_can_use, backend))
