"""The functions of NVIDIA's libdevice, which Triton's interpreter lacks."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from placewise._sim.core.machine import not_simulated

# A function's symbols differ in a type's letter, in `fast_`, and in `_rn` for round to nearest.
_SYMBOL = re.compile(r"__nv_(?:fast_)?(\w+?)(?:_rn)?")
_CAST = re.compile(r"(double|u?int|u?ll)2(float|double)")
_ROUNDING_CAST = re.compile(r"(float|double)2u?(int|ll)")
_SAME_NAME = """
    abs floor ceil trunc exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh
    asin acos atan atan2 asinh acosh atanh erf erfc erfinv lgamma hypot fmod pow ldexp copysign
    nextafter isnan isinf isfinite signbit add sub mul div
""".split()


def _half_away_from_zero(x: torch.Tensor) -> torch.Tensor:
    return x.trunc() + x.sign() * (x.frac().abs() >= 0.5)


_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **dict.fromkeys(("rint", "llrint", "nearbyint"), torch.round),
    **dict.fromkeys(("round", "llround"), _half_away_from_zero),
    "llabs": torch.abs,
    "divide": torch.div,
    "rcp": torch.reciprocal,
    "finite": torch.isfinite,
    "powi": torch.pow,
    "scalbn": torch.ldexp,
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
    "exp10": lambda x: 10**x,
    "saturate": lambda x: x.nan_to_num(0).clamp(0, 1),
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "sinpi": lambda x: (x.double() * torch.pi).sin(),
    "cospi": lambda x: (x.double() * torch.pi).cos(),
    "fma": lambda x, y, z: x.double() * y + z,
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "popc": lambda x: ((x[..., None] >> torch.arange(x.itemsize * 8, device="cpu")) & 1).sum(-1),
    "int_as_float": lambda x: x.view(torch.float32),
    "uint_as_float": lambda x: x.view(torch.float32),
    "float_as_int": lambda x: x.view(torch.int32),
    "float_as_uint": lambda x: x.view(torch.uint32),
}


def call(symbol: str, arrays: list[Any]) -> Any:
    """The values of a call. They are yet to be cast to its result's type."""
    match = _SYMBOL.fullmatch(symbol)
    name = match[1] if match else ""
    if _CAST.fullmatch(name):
        return arrays[0]
    if _ROUNDING_CAST.fullmatch(name):
        return np.rint(arrays[0])
    bare = re.sub(r"(f|d|ll)$", "", name)
    for spelling in (name, bare, re.sub(r"^[fd]", "", name), re.sub(r"^[fd]", "", bare)):
        if spelling in _FUNCTIONS:
            return _FUNCTIONS[spelling](*(torch.from_numpy(np.array(it)) for it in arrays)).numpy()
    raise not_simulated(f"{symbol} in a Triton kernel")
