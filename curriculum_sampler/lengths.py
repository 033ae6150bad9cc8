"""Length curricula, as `post_process` hooks: the difficulty of a metric is the sequence length."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.errors import ConfigError, suggest


def truncate(metric: str, keys: Collection[Any] | None = None) -> Callable[[Any, Mapping[str, Any]], Any]:
    """A hook that keeps the first tokens of each row.

    The batch is a tensor, or tuples, lists and dicts of tensors, with sequences along the second axis. `keys` names
    the entries that are sequences; by default they are those as wide as `input_ids`, or else as the widest.
    """
    return _Shorten(metric, keys, keep_all_tokens=False)


def reshape(metric: str, keys: Collection[Any] | None = None) -> Callable[[Any, Mapping[str, Any]], Any]:
    """A hook that cuts each row into as many shorter rows as fit, dropping the rest.

    Entries with one value per row, such as class labels, are repeated to match. Otherwise as `truncate`.
    """
    return _Shorten(metric, keys, keep_all_tokens=True)


@dataclass(frozen=True)
class _Shorten:
    metric: str
    keys: Collection[Any] | None
    keep_all_tokens: bool

    def __call__(self, batch: Any, state: Mapping[str, Any]) -> Any:
        difficulties = state["current_difficulties"]
        if not difficulties:  # the curriculum is off
            return batch
        if self.metric not in difficulties:
            raise ConfigError(
                f"There is no metric {self.metric!r} to take a length from.", suggest(self.metric, difficulties)
            )
        length = int(difficulties[self.metric])
        if length < 1:
            raise ConfigError(
                f"Metric {self.metric!r} gives a length of {length}.", "Raise its min_difficulty to 1 or more."
            )
        tables = [(key, leaf) for key, leaf in _leaves(batch) if self._may_be_sequences(key, leaf)]
        if not tables:
            raise ConfigError(
                f"The batch has no tensor of sequences to shorten (keys={self.keys}).", "Pad it into one."
            )
        model = dict(tables).get("input_ids", max((leaf for _, leaf in tables), key=lambda leaf: leaf.shape[1]))
        rows, width = model.shape[:2]
        if length >= width:
            return batch
        parts = width // length if self.keep_all_tokens else 1

        def shorten(key: Any, leaf: Any) -> Any:
            if self._may_be_sequences(key, leaf) and leaf.shape[1] == width:
                kept = leaf[:, : parts * length].reshape(len(leaf) * parts, length, *leaf.shape[2:])
                return kept.contiguous() if hasattr(kept, "contiguous") else kept
            if parts == 1 or not (_is_values(leaf) or getattr(leaf, "ndim", 0) > 0) or len(leaf) != rows:
                return leaf
            repeated = [row for row in range(rows) for _ in range(parts)]
            return type(leaf)(leaf[row] for row in repeated) if _is_values(leaf) else leaf[repeated]

        return _map_leaves(batch, shorten)

    def _may_be_sequences(self, key: Any, leaf: Any) -> bool:
        return getattr(leaf, "ndim", 0) >= 2 and (self.keys is None or key in self.keys)


def _is_values(node: Any) -> bool:
    """Whether this is a list of plain values, as a collated column of strings is."""
    return type(node) in (list, tuple) and all(isinstance(item, str | bytes | int | float) for item in node)


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) and not _is_values(node) else None


def _leaves(node: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    children = _children(node)
    if children is None:
        yield key, node
    for child_key, child in children or ():
        yield from _leaves(child, child_key)


def _map_leaves(node: Any, change: Callable[[Any, Any], Any], key: Any = None) -> Any:
    children = _children(node)
    if children is None:
        return change(key, node)
    changed = {child_key: _map_leaves(child, change, child_key) for child_key, child in children}
    if isinstance(node, Mapping):
        result: Any = copy.copy(node) if hasattr(node, "update") else {}
        result.update(changed)
        return result
    return type(node)(*changed.values()) if hasattr(node, "_fields") else type(node)(changed.values())
