"""Walking a batch: tuples, lists and dicts, with tensors or plain values as leaves."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Leaf(NamedTuple):
    value: Any
    key: Any = None
    siblings: Mapping[Any, Any] = {}  # the dict that holds it, if one does


def is_values(node: Any) -> bool:
    """Tell whether this is a list of plain values, as a collated column of strings is."""
    return type(node) in (list, tuple) and all(isinstance(item, str | bytes | int | float) for item in node)


def children(node: Any) -> list[Leaf] | None:
    if isinstance(node, Mapping):
        return [Leaf(child, key, node) for key, child in node.items()]
    if isinstance(node, list | tuple) and not is_values(node):
        return [Leaf(child, key) for key, child in enumerate(node)]
    return None


def leaves(node: Leaf) -> Iterator[Leaf]:
    below = children(node.value)
    if below is None:
        yield node
        return
    for child in below:
        yield from leaves(child)


def map_leaves(node: Leaf, change: Callable[[Leaf], Any]) -> Any:
    """A batch of the same types, with each leaf changed."""
    branch = node.value
    below = children(branch)
    if below is None:
        return change(node)
    changed = {child.key: map_leaves(child, change) for child in below}
    if isinstance(branch, Mapping):
        result: Any = copy.copy(branch) if hasattr(branch, "update") else {}
        result.update(changed)
        return result
    if hasattr(branch, "_fields"):  # a named tuple
        return type(branch)(*changed.values())
    return type(branch)(changed.values())
