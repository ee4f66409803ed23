"""Copying the containers of a batch around new tensors, with its sharing and cycles intact."""

from collections.abc import Callable, Iterator
from typing import Any

from .classify import Category
from .containers import Entries
from .walk import Node, leading_to

# A batch's own dicts and lists are copied even if nothing in them moves: otherwise an edit of the
# result would reach the input on one machine and not on another.
_PLAIN = frozenset({dict, list, tuple, set})


class Rebuild:
    """An unfinished copy. `made` has, by the original's id, whatever is to replace it."""

    def __init__(self, nodes: dict[int, Node], made: dict[int, Any]) -> None:
        """Begin to copy the containers that lead to something that may move."""
        self.made = made
        self._root = next(iter(nodes.values()))
        self._unfinished: dict[int, Node] = {}
        needed = leading_to(nodes, (Category.TENSOR, Category.HAS_TO_METHOD))
        for identity, node in nodes.items():
            is_plain = type(node.value) in _PLAIN and (
                node.parent is None or id(node.parent.value) in self._unfinished
            )
            if is_plain or (identity in needed and (node.items or node.attributes)):
                assert node.kind.layout is not None
                self._unfinished[identity] = node
                if (blank := node.kind.layout.blank(node.value)) is not None:
                    made[identity] = blank

    def finish(self, adjust: Callable[[Node, Any], Any] = lambda node, copy: copy) -> Any:
        """Fill the containers, pass each through `adjust`, and return the root's replacement."""
        waiting = list(self._children_first())
        while waiting:
            # On a cycle, a container may have to wait for a tuple that encloses it.
            blocked = [node for node in waiting if not self._fill(node, adjust)]
            if len(blocked) == len(waiting):
                raise ValueError(
                    f"{blocked[0].path()} contains itself, and its pytree functions cannot build "
                    "such a cycle. Pass its class to placewise.register."
                )
            waiting = blocked[::-1]
        return self.made.get(id(self._root.value), self._root.value)

    def _children_first(self) -> Iterator[Node]:
        unseen = dict(self._unfinished)
        stack = [(node, False) for node in reversed(unseen.values())]
        while stack:
            node, children_done = stack.pop()
            if children_done:
                yield node
            elif unseen.pop(id(node.value), None):
                stack.append((node, True))
                children = (id(child) for _, child in node.items + node.attributes)
                stack += [(unseen[child], False) for child in children if child in unseen]

    def _fill(self, node: Node, adjust: Callable[[Node, Any], Any]) -> bool:
        made, value = self.made, node.value
        for _, child in node.items + node.attributes:
            if id(child) not in made and id(child) in self._unfinished:
                return False
        assert node.kind.layout is not None
        items, attributes = self._replaced(node.items), self._replaced(node.attributes)
        copy = node.kind.layout.fill(value, made.get(id(value)), items, attributes)
        made[id(value)] = adjust(node, copy)
        return True

    def _replaced(self, entries: Entries) -> Entries:
        return [(key, self.made.get(id(child), child)) for key, child in entries]
