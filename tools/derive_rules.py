"""Derive the table of per-operator device checks from the torchgen of the installed torch.

Usage: derive_rules.py > src/placewise/_sim/rules/operators.tsv

A row is an aten overload, how CUDA judges its devices, and for `same` the name of the generated
wrapper that does it. See `placewise._sim.rules.table` for the kinds.
"""

from pathlib import Path

import torch
import torchgen
from torchgen.api import cpp
from torchgen.gen import parse_native_yaml
from torchgen.model import DeviceCheckType, DispatchKey

NATIVE = Path(torchgen.__file__).parent / "packaged/ATen/native"
DESCENDED = (
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeImplicitAutograd,
)


def rows():
    parsed = parse_native_yaml(str(NATIVE / "native_functions.yaml"), str(NATIVE / "tags.yaml"))
    by_name = {function.func.name: function for function in parsed.native_functions}
    for function in parsed.native_functions:
        name = function.func.name
        owner = by_name[function.structured_delegate or name]
        keys = {key for key, index in parsed.backend_indices.items() if index.has_kernel(owner)}
        if DispatchKey.CUDA in keys:
            structured = parsed.backend_indices[DispatchKey.CUDA].get_kernel(owner).structured
            if function.device_check == DeviceCheckType.ExactSame:
                yield str(name), "same", wrapper_name(function, structured)
            elif structured and owner.structured_inherits == "TensorIteratorBase":
                yield str(name), "iterator"
            else:
                yield str(name), "structured" if structured else "unchecked"
        elif keys.intersection(DESCENDED):
            yield str(name), "composite"
        elif DispatchKey.CPU in keys:
            yield str(name), "cpu"


def wrapper_name(function, structured):
    """As torchgen/dest/register_dispatch_key.py names it."""
    name = function.func.name
    if not structured:
        return f"wrapper_CUDA_{name.overload_name}_{cpp.name(function.func)}"
    suffix = f"_{name.overload_name}" if name.overload_name else ""
    return f"wrapper_CUDA_{cpp.name(function.func)}{suffix}"


if __name__ == "__main__":
    print(f"# Written by tools/derive_rules.py from torch {torch.__version__.partition('+')[0]}.")
    for row in sorted(rows()):
        print(*row, sep="\t")
