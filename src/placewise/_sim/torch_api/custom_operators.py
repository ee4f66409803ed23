"""Operators that extensions and `torch.library` define. Their Python parts must be seen too."""

from typing import Any

import torch

from placewise._sim.core.placement import first_gpu, guessing, tensors_in
from placewise._sim.core.stand_ins import EXTENSION, Handlers, TorchPatches
from placewise._sim.core.torch_private import C, has_kernel, keys_kept, unseen
from placewise._sim.dispatch import autocast, mode_stack
from placewise._sim.dispatch.calls import made_on, require_present, run
from placewise._sim.dispatch.dispatch_mode import exactly

handles = Handlers()


def install(patches: TorchPatches) -> None:
    patches.handle(handles)


@handles(EXTENSION)
def _call_extension(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = first_gpu(map(require_present, tensors_in((*args, *kwargs.values()))))
    operator = func
    if source is not None and isinstance(func, torch._ops.OpOverloadPacket):
        operator = getattr(func, C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs))
    if source is None or not C._dispatch_has_kernel(operator.name()):
        return run(func, args, kwargs)
    # A rule for `vmap` is Python, under which torch lets no dispatch mode be stepped out of.
    batched = C._functorch.peek_interpreter_stack() and has_kernel(operator, "FuncTorchBatched")
    with keys_kept(), (guessing if batched else exactly)(source), mode_stack.seen():
        autocast.switch_to_gpu()
        # `register_autocast` puts a kernel there.
        if autocast.is_on() and has_kernel(operator, autocast.own_key().name):
            C._dispatch_tls_set_dispatch_key_included(autocast.own_key(), True)
        # Unlike a plain call, this one does not stop at the function mode again.
        result = C._dispatch_call_boxed(operator._handle, *args, **kwargs)
    with unseen():
        return made_on(source.derived, result)
