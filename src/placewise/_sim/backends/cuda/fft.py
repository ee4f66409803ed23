"""Half-precision FFTs, which only CUDA has, and only for sizes that are powers of two."""

from typing import Any

import torch

from placewise._sim.core.call import Refusal, operands_of
from placewise._sim.core.placement import HOST, placement_of
from placewise._sim.core.refusal import refuse
from placewise._sim.core.stand_ins import Handlers, TorchPatches
from placewise._sim.core.torch_private import C, undispatched
from placewise._sim.dispatch.calls import run
from placewise._sim.dispatch.cpu_kernels import note_half_graph

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_NARROW = (torch.float16, torch.bfloat16, torch.complex32)

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


@handles(*(f"fft_{kind}{rank}" for kind in _KINDS for rank in ("", "2", "n")))
def _transform(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signal: Any = args[0] if args else kwargs.get("input")
    narrow = isinstance(signal, torch.Tensor) and signal.dtype in _NARROW
    if not narrow or placement_of(signal).index == HOST:
        return run(func, args, kwargs)
    options = {name: value for name, value in kwargs.items() if name not in ("input", "out")}
    with undispatched():  # torch treats the meta device as it does CUDA here.
        expected = func(signal.detach().to("meta"), *args[1:], **options)
    if expected.dtype in _NARROW:
        _require_powers_of_two(
            _signal_sizes(func.__name__, signal, expected, args[1:], options), signal
        )
    wide = _widened(signal)
    result = run(C.TensorBase.to, (run(func, (wide, *args[1:]), options), expected.dtype), {})
    note_half_graph(result)
    out = kwargs.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)


@handles("stft", "istft")
def _short_time(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (
        len(args) < 2
        or args[0].dtype not in (torch.float16, torch.complex32)
        or placement_of(args[0]).index == HOST
    ):
        return run(func, args, kwargs)
    _require_powers_of_two([args[1]], args[0])
    wide = (_widened(a) if isinstance(a, torch.Tensor) else a for a in args)
    options = {k: _widened(v) if isinstance(v, torch.Tensor) else v for k, v in kwargs.items()}
    result = run(func, tuple(wide), options)
    dtype = torch.complex32 if result.is_complex() else torch.float16
    result = run(C.TensorBase.to, (result, dtype), {})
    note_half_graph(result)
    return result


def _widened(signal: torch.Tensor) -> Any:
    return run(C.TensorBase.to, (signal, torch.promote_types(signal.dtype, torch.float32)), {})


def _require_powers_of_two(sizes: list[int], signal: torch.Tensor) -> None:
    """ATen/native/cuda/CuFFTPlanCache.h."""
    if any(size & (size - 1) for size in sizes):
        message = (
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}"
        )
        fix = "cast the signal to float32 first. CUDA autocast leaves FFTs alone"
        refuse(Refusal(message, operands_of("input", signal), fix=fix, misplaced=False))


def _signal_sizes(
    name: str, signal: torch.Tensor, result: torch.Tensor, args: Any, options: dict[str, Any]
) -> list[int]:
    lengths, dims = (*args, None, None)[:2]
    lengths, dims = options.get("n", options.get("s", lengths)), options.get("dim", dims)
    lengths, dims = ([value] if isinstance(value, int) else value for value in (lengths, dims))
    if dims is None:
        rank = {"t": 1, "2": 2}.get(name[-1]) or len(lengths or signal.shape)
        dims = range(-rank, 0)
    sizes = [result.shape[dim] for dim in dims]
    if name.startswith(("fft_rfft", "fft_ihfft")):  # These return half of the last dimension.
        sizes[-1] = lengths[-1] if lengths and lengths[-1] > 0 else signal.shape[dims[-1]]
    return sizes
