"""A NumPy array over memory that a copy is still to fill. Taking one is sound, and reading is not.

Import this only where there is an array, since NumPy is optional.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only

_READERS = """
    tolist item copy astype flatten tobytes tofile argmax argmin argsort nonzero take __repr__
    __str__ __format__ __bool__ __int__ __float__ __index__ __iter__ __reduce_ex__ __deepcopy__
""".split()


class Awaited(np.ndarray[Any, Any]):
    """It calls `check` before a read. Views and conversions are plain arrays, and unchecked."""

    check: Callable[[], None] | None = None

    def read(self) -> Any:
        if self.check is not None:
            self.check()
        return self.view(np.ndarray)

    def __getitem__(self, index: Any) -> Any:
        plain = self.view(np.ndarray)
        item = plain[index]
        if not np.may_share_memory(item, plain):
            self.read()
        return item

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Awaited, Awaited.read, (args, kwargs))
        return getattr(ufunc, method)(*args, **kwargs)


def _reader(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.read(), name)(*args, **kwargs)


for _name in _READERS:
    setattr(Awaited, _name, _reader(_name))


def awaited(array: Any, check: Callable[[], None]) -> Any:
    result = array.view(Awaited)
    result.check = check
    return result
