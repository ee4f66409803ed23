"""Running a graph's node as if from the line of the program that it was made from."""

import ast
import functools
from collections.abc import Callable
from typing import Any


@functools.lru_cache(maxsize=4096)
def caller_at(file: str, line: int, name: str) -> Callable[..., Any]:
    """A function that calls another from that line, so that notes and tracebacks name it."""
    tree = ast.parse("lambda function, /, *args, **kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    caller: Callable[..., Any] = eval(compile(tree, file, "eval"), {})
    caller.__code__ = caller.__code__.replace(co_name=name, co_qualname=name)
    return caller
