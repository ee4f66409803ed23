"""Small programs that show what CUDA does, a module for each topic.

A topic has `PROBES`, a table of functions without arguments. Each returns tensors, whose devices
and dtypes are its answer, or plain values, or it raises. Values in tensors are not compared, since
rounding and random numbers differ. Records are keyed by `topic.name`: when a probe comes to ask
something else, give it a new name.

A topic with `RECORD = True` is simulated with `record=True`.
"""

import pkgutil
from collections.abc import Callable

Probes = dict[str, Callable[[], object]]


class Inapplicable(Exception):
    """This machine lacks something that the probe needs."""


def topics() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
